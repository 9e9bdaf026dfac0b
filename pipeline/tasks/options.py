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


class _Auto(configs.Options):
    otherwise: Literal["classification"] | None = None


class _Speech(configs.Options):
    language: str | None = None


class _YesOrNo(configs.Options):
    threshold: float = Field(0.5, gt=0, lt=1)  # a probability
    from_logits: bool | None = None


class _Masks(_YesOrNo):
    reduce_labels: bool = False


class _Embedding(configs.Options):
    pooling: Literal["mean", "cls", "max", "lasttoken", "weightedmean"] | None = None


# What a task takes beside its `name`. Its class gets them as keyword arguments.
SETTINGS: dict[str, type[configs.Options]] = {
    "auto": _Auto,
    "binary": _YesOrNo,
    "multilabel": _YesOrNo,
    "segmentation": _Masks,
    "speech": _Speech,
    "detection": DetectionOptions,
    "embedding": _Embedding,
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
        raise InputError(f"unknown task '{name}'. {hint} Your own is a dotted path.")
    configs.parse(SETTINGS.get(name, configs.Options), settings, f"the task {name}")
    return task


def given_limits(task: Any, limited: Iterable[str]) -> Any:
    """A limit on their metrics says that the outputs are classes, where nothing else does."""
    is_told = task == "auto" and not {"agreement", "accuracy"}.isdisjoint(limited)
    return {"name": "auto", "otherwise": "classification"} if is_told else task


class UserMetric(NamedTuple):
    name: str
    function: plugins.Reference
    higher_is_better: bool | None  # None where its entry does not say, which counts as true


def own_metrics(metrics: Sequence[plugins.Reference]) -> list[UserMetric]:
    """The entries that are the user's code."""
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
    Field(description="What the outputs mean: `auto`, or a [task](tasks.md)"),
]
ScoreMetrics = Annotated[
    list[NameOrUserCode],
    AfterValidator(_known),
    Field(
        description="Metrics beside the task's: `kl`, `cosine`, `mse`, `l1`, or "
        "[your own](tasks.md#your-own-metric)"
    ),
]
