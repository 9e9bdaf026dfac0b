"""Finds the output that holds a model's embeddings, and pools it into one vector per sample."""

from __future__ import annotations

from torch import Tensor

from pipeline.core.errors import InputError
from pipeline.data.batch import Batch
from pipeline.data.embeddings.config import EmbeddingConfig
from pipeline.data.embeddings.outputs import (
    could_be_embedding,
    is_by_product,
    is_feature,
    why_embedding,
    why_like_embedding,
)
from pipeline.data.text.source import TextSource
from pipeline.models.layer_graph import LayerGraph
from pipeline.tasks.base import Scorer, Task
from pipeline.tasks.embedding.pooling import (
    POOLINGS,
    Step,
    pooled,
    real_tokens,
    steps_after_pooling,
    unit,
)
from pipeline.tasks.embedding.scorer import EmbeddingScorer
from pipeline.tasks.evidence import Evidence, UnclearError

# In these models, `pooler_output` comes from a layer that most checkpoints leave untrained.
_UNTRAINED_POOLERS = ("vit", "deit")
_CLASS_TOKENS = (*_UNTRAINED_POOLERS, "dinov2", "dinov2_with_registers", "dinov3_vit")


class Embedding(Task):
    """Scores a model that gives a vector for each text or image.

    The vector is an output with a name such as `sentence_embedding`, else the pooled hidden states
    of a text, else an image model's `pooler_output` or class token. `sqnr_db` and the user's
    metrics see the output before pooling. Layer ranking and QAT use the pooled vectors.
    """

    name = "embedding"
    agreement = None  # near ties reorder the neighbours of a healthy model too
    has_own_rules = True
    has_loss = False
    viewer = "pipeline.tasks.viewers.neighbours.Neighbours"

    def __init__(self, pooling: str | None = None) -> None:
        self._asked = pooling
        self.similarity = "cosine"
        self._pooling: list[str] = []  # empty if the output is pooled already
        self._steps: list[Step] = []
        self._prompt_tokens = 0  # how many leading tokens pooling leaves out

    @classmethod
    def guess(cls, evidence: Evidence) -> str | None:
        names, outputs, labels = evidence.names, evidence.outputs, evidence.batch.labels
        is_target = labels is not None and labels.shape == evidence.output.shape
        if evidence.class_axis is not None or is_target:
            return None
        paths = [evidence.path, *(outputs if evidence.asked is None else ())]
        if not could_be_embedding({names[path]: outputs[path] for path in paths}):
            return None
        why = why_embedding(names[evidence.path], evidence.output, evidence.facts)
        if not why:
            if not (why := why_like_embedding(evidence.output, evidence.facts)):
                return None
            if labels is not None:
                raise UnclearError(
                    f"{why}, which suggests an embedding, but the data has labels. Set "
                    "task=embedding or task=classification"
                )
        # The mean of a feature map says little of a model whose every position is read.
        output = outputs[_chosen_path(evidence)]
        if _is_vector(output) or _has_class_token(evidence):
            return why
        if not _holds_tokens(output, evidence.batch):
            return None
        if config := _config(evidence):
            try:
                steps_after_pooling(config.modules)
            except InputError as error:
                raise UnclearError(str(error)) from error
        return why

    def set_up(self, evidence: Evidence) -> None:
        path = _chosen_path(evidence, wants_tokens=self._asked is not None)
        output, name = evidence.outputs[path], evidence.names[path] or "the output"
        self.paths = [path]
        self.unused = {
            other
            for other, it in evidence.outputs.items()
            if other != path and is_by_product(evidence.names[other], it, output)
        }
        if not output.is_floating_point() or not (_is_vector(output) or output.ndim == 3):
            raise InputError(
                f"{name} is {output.dtype} of shape {list(output.shape)}, and embeddings are "
                "floats with a vector for each sample or token. Choose another with `output`."
            )
        if output.shape[1:].numel() < 2:
            raise InputError(
                f"{name} holds one value for each sample, which is not an embedding. Choose "
                "another output with `output`"
            )
        config, source = _config(evidence), evidence.data.source
        if output.ndim == 3:
            notes = self._set_pooling(output, config)
        elif self._asked:
            raise InputError(f"`pooling` has no effect, since {name} is pooled already")
        else:
            notes = [f"the vectors are {name}, as the model pools them"]
        if config and config.kept_dimensions:
            self._steps.append(lambda vectors: vectors[:, : config.kept_dimensions])
            notes.append(f"they are cut to {config.kept_dimensions} values, as its config says")
        if config and config.similarity != "cosine":
            self.similarity = config.similarity
            notes.append(f"similarity is {self.similarity}, as its config says")
        else:
            self._steps.append(unit)
        if isinstance(source, TextSource) and source.joins_pairs:
            wants_a_score = self.why == Task.why or evidence.data.labelled
            if wants_a_score and source.reading and source.reading.pairs is None:
                raise InputError(
                    "each pair of texts was read as one sequence, because the data was loaded "
                    "without knowing that the model gives embeddings. Set data.pairs=apart to "
                    "encode each text separately, or data.pairs=together."
                )
            notes.append("each pair of texts is one sequence, and so has one vector")
        self.notes = notes

    def _set_pooling(self, states: Tensor, config: EmbeddingConfig | None) -> list[str]:
        batch, source = self.evidence.batch, self.evidence.data.source
        is_text = _holds_tokens(states, batch)
        if self._asked:
            self._pooling, why = [self._asked], "as `pooling` says"
        elif config and is_text:
            self._pooling, self._steps = list(config.pooling), steps_after_pooling(config.modules)
            why = "as its sentence-transformers config says"
            if dense := sum(it.kind == "Dense" for it in config.modules):
                why = f"and then {dense} Dense module(s) in float, outside the model, {why}"
            if not config.pools_prompt and isinstance(source, TextSource):
                self._prompt_tokens = source.prompt_tokens
        elif _has_class_token(self.evidence):
            self._pooling, why = ["cls"], "which is the class token"
        else:
            self._pooling = ["mean"]
            why = (
                "since no config says how. To change that, set 'task={name:embedding,pooling:cls}'"
            )
        for mode in (it for it in self._pooling if it not in POOLINGS):
            raise InputError(f"the sentence-transformers config has an unknown pooling, '{mode}'")
        ways = " joined with ".join(POOLINGS[it] for it in self._pooling)
        notes = [f"each vector is {ways}, {why}"]
        if is_text and real_tokens(states, batch) is None:
            notes.append("the data has no attention mask, so any padding counts as text")
        return notes

    def _vectors(self, output: Tensor, batch: Batch) -> Tensor:
        output = output.float()
        if self._pooling:
            output = pooled(output, batch, self._pooling, self._prompt_tokens)
        vectors = output.reshape(len(batch), -1)
        for step in self._steps:
            vectors = step(vectors)
        return vectors

    def decode(self, output: Tensor, batch: Batch) -> Tensor:
        """The pooled vectors. A vector with a NaN becomes zeros, which match nothing."""
        vectors = self._vectors(output.detach(), batch).cpu()
        return vectors.where(vectors.isfinite().all(1, keepdim=True), 0)

    def ranked(self, output: Tensor, batch: Batch) -> Tensor:
        vectors = self._vectors(output, batch)
        return (
            vectors.unsqueeze(1)
            if self._pooling
            else vectors.reshape(*output.shape[:1], -1, *output.shape[2:])
        )

    def channel_axis(self, graph: LayerGraph, path: str) -> int | None:
        """None for the vectors, since error in a nearly silent feature changes no similarity."""
        return None if path in self.paths else super().channel_axis(graph, path)

    def scorer(self) -> Scorer:
        return EmbeddingScorer(self, self.similarity)


def _chosen_path(evidence: Evidence, wants_tokens: bool = False) -> str:
    """The output to use: the model's own vector if it has one, and otherwise its hidden states.

    BERT's `pooler_output` is passed over, since it was trained for another purpose.
    """
    if evidence.asked is not None:
        return evidence.asked
    outputs, names = evidence.outputs, evidence.names
    features = [path for path in outputs if is_feature(names[path])]
    states = next((path for path in features if outputs[path].ndim == 3), None)
    vectors = [path for path in features if _is_vector(outputs[path])]
    if states is not None:
        is_text = _holds_tokens(outputs[states], evidence.batch)
        if is_text or _model_type(evidence) in _UNTRAINED_POOLERS:
            vectors = [path for path in vectors if not names[path].startswith("poole")]
    if evidence.path not in features and _is_vector(evidence.output) and not wants_tokens:
        vectors = vectors or [evidence.path]
    choices = [states, *vectors] if wants_tokens else [*vectors, states]
    return next(path for path in (*choices, evidence.path) if path is not None)


def _is_vector(output: Tensor) -> bool:
    """Whether there is one vector per sample. A convolutional network gives it as a 1×1 map."""
    return output.ndim == 2 or (output.ndim == 4 and output.shape[2:] == (1, 1))


def _holds_tokens(output: Tensor, batch: Batch) -> bool:
    ids = (it for it in batch.inputs if not it.is_floating_point())
    return output.ndim == 3 and any(it.shape == output.shape[:2] for it in ids)


def _model_type(evidence: Evidence) -> str | None:
    return getattr(evidence.facts.config, "model_type", None)


def _has_class_token(evidence: Evidence) -> bool:
    return _model_type(evidence) in _CLASS_TOKENS and evidence.output.ndim == 3


def _config(evidence: Evidence) -> EmbeddingConfig | None:
    """The sentence-transformers config, preferring that of the model in `data.preprocess`."""
    reading = evidence.data.source.reading
    return (reading and reading.facts.embedding_config) or evidence.facts.embedding_config
