"""The options `task` and `metrics`. Config checks use this, so it imports no torch."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, Field, ValidatorFunctionWrapHandler, WrapValidator

from pipeline.core import configs, plugins
from pipeline.core.configs.fields import NameOrUserCode
from pipeline.core.configs.wording import Called
from pipeline.core.errors import InputError, did_you_mean
from pipeline.metrics.options import user_metrics
from pipeline.tasks.detection.options import DetectionOptions

# In the order in which `auto` tries them.
TASKS = {
    "speech": "pipeline.tasks.speech.task.Speech",
    "language_model": "pipeline.tasks.language_model.LanguageModel",
    "detection": "pipeline.tasks.detection.task.Detection",
    "embedding": "pipeline.tasks.embedding.task.Embedding",
    "tagging": "pipeline.tasks.tagging.Tagging",
    "segmentation": "pipeline.tasks.segmentation.Segmentation",
    "multilabel": "pipeline.tasks.multilabel.Multilabel",
    "binary": "pipeline.tasks.binary.Binary",
    "regression": "pipeline.tasks.regression.Regression",
    "classification": "pipeline.tasks.classification.Classification",
    "none": "pipeline.tasks.base.NoTask",
}


# The reference prints the docstring and the fields of each of these classes.
class _Auto(configs.Options):
    """Chooses the task from the model's config, its outputs and the labels.

    A multi-label model without labels looks like a classifier, so name its task. Only the first
    output is scored, unless `output` names another. The others are judged by their SQNR.
    """

    otherwise: Literal["classification"] | None = Field(
        None,
        description="The task to use if none is detected. A limit on `accuracy` or `agreement` "
        "sets this",
    )


class _Classes(configs.Options):
    """The prediction is the argmax over `class_axis`. A soft label counts as its likeliest class.

    Labels that are off by one are refused. The loss is cross-entropy.
    """


class _YesOrNo(configs.Options):
    """The output is one logit or probability for each sample. The loss is binary cross-entropy."""

    threshold: float = Field(
        0.5, gt=0, lt=1, description="The probability above which the answer is yes"
    )
    from_logits: bool | None = Field(
        None, description="Whether the output holds logits. Null: inferred from the last layers"
    )


class _Tags(_YesOrNo):
    """Like `binary`, for each tag. A model that predicts no tags still has a high `accuracy` and
    `agreement`, so decisions use `f1` and `tag_agreement`.
    """


class _Masks(_YesOrNo):
    """The output has a score for each class and pixel, or one channel of yes or no.

    Scores at a lower resolution than the masks are resized bilinearly. An output named `aux` is
    ignored. For masks that overlap, use `multilabel`.
    """

    reduce_labels: bool = Field(
        False, description="Whether 0 marks unlabelled pixels and the classes count from 1"
    )


class _Words(configs.Options):
    """Each word's first token carries its tag. Entities are read in the IO, IOB, BIOES or BILOU
    scheme. Other tags, such as parts of speech, are scored by accuracy.
    """


class _Values(configs.Options):
    """The labels are a number for each output value. The loss is the mean squared error.

    A model gets the decision `check` if the RMSE of any single target rises by over 10%.
    """


class _Embedding(configs.Options):
    """The output is a vector for each text or image, or hidden states to pool.

    - Pooling, Dense and Normalize modules run in float after the model, and are **not in the saved
      file**. For timm's features, set `++model.factory.num_classes=0`.
    - Neighbours are searched among at most 5,000 samples. The overlap falls as their number grows,
      so compare it only on the same data.
    - `ship` needs an overlap of 80%, a `vector_sqnr_db` of 12 dB with no sample under 6 dB, a drop
      in `spearman` of at most 1 point, and 150 samples (16 if the output is at 30 dB). `spearman`
      alone is not enough, because it can hold while half the neighbours change.
    - `reject`: `spearman` clearly falls by over 5 points or, without scores, the vectors are under
      6 dB and the overlap is under 70%.
    """

    pooling: Literal["mean", "cls", "max", "lasttoken", "weightedmean"] | None = Field(
        None,
        description="How tokens become one vector. Null: as the sentence-transformers config "
        "says, or else the mean",
    )


class _Speech(configs.Options):
    """Each model transcribes each clip greedily, with no language model or repetition penalty.

    - Text is compared in lower case without punctuation, or for English Whisper in its own normal
      form. In scripts without spaces, each character counts as a word.
    - An ONNX encoder-decoder must be one file, without a key-value cache. An encoder alone gets
      only SQNR.
    - Without labels, a `transcript_wer` that is clearly over 25% rejects a model.
    - QAT follows the float model, unless a CTC model has transcripts and `loss: task`.
    """

    language: str | None = Field(
        None, description="For a multilingual Whisper, such as `de`. Null: detected in each clip"
    )


class _NextTokens(configs.Options):
    """Each position is scored on the next token, so the text needs no labels.

    - All positions count except padding. llama.cpp counts only the second half of each window, so
      its perplexity is lower. The SQNR of the logits decides nothing.
    - `ship` needs a KL of at most 0.05 whose interval ends under 0.1, no clear rise in perplexity
      of over 5%, and 1,000 tokens in 4 windows.
    - `reject`: the KL is clearly over 0.2, or perplexity clearly rises by over 20%.
    """


class _Nothing(configs.Options):
    """Only the SQNR of the outputs is measured."""


# The settings that a task takes beside its `name`. Its class gets them as keyword arguments.
SETTINGS: dict[str, type[configs.Options]] = {
    "auto": _Auto,
    "classification": _Classes,
    "binary": _YesOrNo,
    "multilabel": _Tags,
    "segmentation": _Masks,
    "tagging": _Words,
    "regression": _Values,
    "embedding": _Embedding,
    "detection": DetectionOptions,
    "speech": _Speech,
    "language_model": _NextTokens,
    "none": _Nothing,
}


def _task(task: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    if callable(task) or hasattr(task, "scorer"):  # from Python: a task, or its class
        return task
    is_mapping = isinstance(task := validate(task), Mapping)
    if ("_target_" if is_mapping else ".") in task:
        plugins.require_module(task)
        return task
    settings = dict(task) if is_mapping else {"name": task}
    if (name := settings.pop("name", None)) not in (known := ("auto", *TASKS)):
        hint = did_you_mean(str(name), known)
        raise InputError(f"unknown task '{name}'. {hint} For your own task, give its dotted path.")
    configs.parse(SETTINGS.get(name, configs.Options), settings, f"the task {name}")
    return task


def given_limits(task: Any, limited: Iterable[str]) -> Any:
    """A limit on accuracy or agreement makes `auto` fall back to classification."""
    is_told = task == "auto" and not {"agreement", "accuracy"}.isdisjoint(limited)
    return {"name": "auto", "otherwise": "classification"} if is_told else task


class UserMetric(NamedTuple):
    name: str
    function: plugins.Reference
    higher_is_better: bool | None  # None where its entry does not say, which counts as true


def own_metrics(metrics: Sequence[plugins.Reference]) -> list[UserMetric]:
    """The entries of `metrics` that name the user's own functions."""
    found = []
    for name, entry in user_metrics(metrics).items():
        is_higher = None
        if isinstance(entry, Mapping):
            entry = dict(entry)
            is_higher = entry.pop("higher_is_better", None)
        if not isinstance(is_higher, bool | None):
            raise InputError(f"higher_is_better of {name} should be true or false: {is_higher!r}")
        found.append(UserMetric(name, entry, is_higher))
    return found


def _known(metrics: list[Any]) -> list[Any]:
    own_metrics(metrics)
    return metrics


TaskOption = Annotated[
    str | dict[str, Any],
    WrapValidator(_task),
    Called("name or code"),
    Field(description="What the outputs mean: `auto`, or a [task](#tasks)"),
]
ScoreMetrics = Annotated[
    list[NameOrUserCode],
    AfterValidator(_known),
    Field(
        description="Metrics to add to the task's: `kl`, `cosine`, `mse`, `l1`, or "
        "[your own function](extending.md#your-own-metric). One that is named like a column gets "
        "the prefix `user_`"
    ),
]
