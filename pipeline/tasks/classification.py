"""Classification of samples, pixels or tokens: the prediction is the class that scores highest."""

from __future__ import annotations

from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from pipeline.core.errors import InputError
from pipeline.data.batch import Batch
from pipeline.data.labels.classes import UNSCORED
from pipeline.metrics.padding import Padding
from pipeline.tasks.base import Answer, Scorer, Task
from pipeline.tasks.class_scores import sign_of_classes
from pipeline.tasks.endings import FLOOR, ending
from pipeline.tasks.evidence import Evidence, Outputs, UnclearError
from pipeline.tasks.label_kinds import are_distributions, are_levels, as_indices, is_whole
from pipeline.tasks.matches import NAN_CLASS
from pipeline.tasks.predictions import Predictions

_ENOUGH_LABELS = 30


class Classification(Task):
    name = "classification"
    loss_name = "cross_entropy"
    viewer = "pipeline.tasks.viewers.classes.Classes"

    @classmethod
    def guess(cls, evidence: Evidence) -> str | None:
        output, labels = evidence.output, evidence.batch.labels
        if evidence.class_axis is None and evidence.path in evidence.features:
            raise UnclearError(f"{evidence.names[evidence.path]} is an embedding, not class scores")
        if are_levels(output):
            raise UnclearError("the output's integers are too varied to be classes")
        axis = evidence.axis_of(output, labels)
        if why := _why_no_classes(output, labels, axis):
            raise UnclearError(why)
        if labels is None:
            return sign_of_classes(evidence)
        misfit = _misfit(evidence, labels, axis)
        if why := sign_of_classes(evidence) if misfit else "the labels are classes":
            return why
        raise UnclearError(f"{misfit}. Check data.label, or set `output` or task=...")

    def decode(self, output: Tensor, batch: Batch) -> Tensor:
        return likeliest(output, self.axis(output, batch))

    def targets(self, batch: Batch) -> Tensor | None:
        """The labels as class indices. A soft label counts as its likeliest class."""
        if (labels := self._labels(batch)) is None:
            return None
        output = self.evidence.outputs[self.paths[0]]
        axis = self.axis(output, self.evidence.batch)
        return (
            labels.double().argmax(axis)
            if are_distributions(labels, output, axis)
            else as_indices(labels)
        )

    def _labels(self, batch: Batch) -> Tensor | None:
        """The labels, shifted to the next token if they are a causal model's own input ids.

        transformers takes such labels unshifted, and shifts them itself.
        """
        labels, ids = batch.labels, batch.inputs[0]
        if labels is None or labels.ndim != 2 or labels.shape != ids.shape:
            return labels
        is_own = bool(((labels == ids) | (labels < 0)).all())
        if not (is_own and self.evidence.has_head("ForCausalLM", "LMHeadModel")):
            return labels
        mask = batch.named.get("attention_mask")
        labels = labels if mask is None else labels.masked_fill(mask == 0, UNSCORED)
        return functional.pad(labels[:, 1:], (0, 1), value=UNSCORED)

    def axis(self, output: Tensor, batch: Batch) -> int:
        return self.evidence.axis_of(output, batch.labels)

    def class_count(self, output: Tensor, batch: Batch) -> int | None:
        return output.shape[self.axis(output, batch)] if output.is_floating_point() else None

    def why_no_classes(self, output: Tensor, batch: Batch) -> str | None:
        return _why_no_classes(output, batch.labels, self.axis(output, batch))

    def counted_places(self, answer: Answer) -> Tensor:
        """A mask of the predictions that count, which are those that are not at padding."""
        real, output = Padding(answer.batch).real_positions(answer.output), answer.output
        is_last = real is not None and not (self.axis(output, answer.batch) + 1) % output.ndim
        if real is not None and is_last and real.shape == answer.predictions.shape:
            return real
        return torch.ones_like(answer.predictions, dtype=torch.bool)

    def batch_loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        labels = self._labels(batch)
        assert labels is not None
        return self.loss(outputs[self.paths[0]], labels)

    def loss(self, output: Tensor, labels: Tensor) -> Tensor:
        if output.ndim > 1 and output.shape[1] == 1 and output.numel() == labels.numel():
            raise InputError(
                "the model gives one value per sample, not class scores. Set task=binary or "
                "task=regression, or set `loss`."
            )
        if labels.is_floating_point() and labels.shape == output.shape:
            axis = self.evidence.axis_of(output, None)
            return self.cross_entropy(output.movedim(axis, 1), labels.movedim(axis, 1))
        is_row = sum(n > 1 for n in output.shape[1:]) == 1  # it may have been pooled to 1×1
        if is_row and labels.numel() == len(output):
            return self.cross_entropy(output.flatten(1), labels.flatten())
        if (
            output.ndim > 1
            and output.select(axis := self.evidence.axis_of(output, labels), 0).shape
            == labels.shape
        ):
            return self.cross_entropy(output.movedim(axis, 1), labels)
        raise InputError(
            f"labels of shape {list(labels.shape)} do not fit an output of shape "
            f"{list(output.shape)}. Set `loss`."
        )

    def cross_entropy(self, scores: Tensor, labels: Tensor) -> Tensor:
        """The mean loss of scores that have their classes on axis 1."""
        if self._are_probabilities:
            scores = (scores + FLOOR / scores.shape[1]).log()
        if labels.shape == scores.shape:
            return functional.cross_entropy(scores, labels.to(scores.dtype))
        labels = as_indices(labels).clamp_min(-1)
        if (label := int(labels.max())) >= scores.shape[1]:
            raise InputError(f"a label is {label}, but the model has {scores.shape[1]} classes")
        total = functional.cross_entropy(scores, labels, ignore_index=-1, reduction="sum")
        return total / (labels >= 0).sum().clamp_min(1)

    @cached_property
    def _are_probabilities(self) -> bool:
        return ending(self.evidence, self.paths[0]) == "softmax"

    def scorer(self) -> Scorer:
        return Predictions(self)


def likeliest(output: Tensor, axis: int) -> Tensor:
    """The argmax, or NAN_CLASS where a score is NaN. A plain argmax would pick the NaN."""
    if not output.is_floating_point():
        return output
    best = output.max(axis)
    return best.indices.masked_fill(best.values.isnan(), NAN_CLASS)


def _misfit(evidence: Evidence, labels: Tensor, axis: int) -> str | None:
    """The reason why these integer labels cannot be this output's classes, or None."""
    output = evidence.output
    count = output.shape[axis] if output.is_floating_point() else 1
    if are_distributions(labels, output, axis):
        return None
    if labels.numel() * count != output.numel():
        return _other_shapes(labels, output)
    if count == 1 or evidence.labels is None or len(evidence.labels) < _ENOUGH_LABELS:
        return None
    seen = evidence.labels[evidence.labels >= 0].unique()
    # The argmax of features falls anywhere, while a classifier's stays near its labels.
    is_wider = len(seen) > 1 and output.argmax(axis).median() > 2 * (seen.max() + 1)
    if len(seen) > count or is_wider:
        return f"the labels name {len(seen)} classes, but the output has {count} values"
    return None


def _other_shapes(labels: Tensor, output: Tensor) -> str:
    one, other = (list(it.shape[1:]) for it in (labels, output))
    return f"labels of shape {one} do not fit an output of shape {other}"


def _why_no_classes(output: Tensor, labels: Tensor | None, axis: int) -> str | None:
    if output.is_complex():
        return "the output holds complex numbers, not class scores"
    if output.is_floating_point() and (output.ndim < 2 or output.shape[axis] < 2):
        if labels is not None and output.ndim and labels.numel() != output.numel():
            return _other_shapes(labels, output)
        what = "channel" if output.ndim > 2 else "value per sample"
        return f"the output holds one {what}, not class scores"
    if labels is not None and not (is_whole(labels) or are_distributions(labels, output, axis)):
        return "the labels are not whole numbers, so the outputs are not class scores"
    return None
