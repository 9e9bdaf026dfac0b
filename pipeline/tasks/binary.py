"""One logit or one probability for each sample, which says yes or no."""

from __future__ import annotations

from torch import Tensor

from pipeline.core.errors import InputError
from pipeline.data.batch import Batch
from pipeline.tasks.classification import Classification
from pipeline.tasks.endings import Threshold, ending
from pipeline.tasks.evidence import Evidence
from pipeline.tasks.label_kinds import are_yes_or_no, as_indices, is_whole


class Binary(Classification):
    name = "binary"
    loss_name = "binary_cross_entropy"
    viewer = "pipeline.tasks.viewers.classes.YesOrNo"
    threshold: Threshold

    def __init__(self, threshold: float = 0.5, from_logits: bool | None = None) -> None:
        self._given = from_logits, threshold

    @classmethod
    def guess(cls, evidence: Evidence) -> str | None:
        output, labels, samples = evidence.output, evidence.batch.labels, len(evidence.batch)
        if not output.is_floating_point() or output.numel() != samples:
            return None
        if labels is None:
            is_probability = ending(evidence, evidence.path) in ("sigmoid", "softmax")
            return "the model gives one probability for each sample" if is_probability else None
        if labels.numel() == samples and are_yes_or_no(evidence, cls.name):
            return "there is one value for each sample, and the labels are 0 and 1"
        return None

    def set_up(self, evidence: Evidence) -> None:
        self._check(evidence.outputs[self.paths[0]], evidence.batch)
        self.threshold = Threshold.of(evidence, self.paths[0], self.name, *self._given)
        self.notes = [self.threshold.note]

    def _check(self, output: Tensor, batch: Batch) -> None:
        if output.numel() != len(batch):
            raise InputError(
                "task=binary needs one value for each sample, but the output has shape "
                f"{list(output.shape)}. Use classification for a score for each class, "
                "multilabel for tags, or segmentation for masks."
            )

    def decode(self, output: Tensor, batch: Batch) -> Tensor:
        return self.threshold.answers(output).flatten()

    def targets(self, batch: Batch) -> Tensor | None:
        """The labels as 0 or 1. A soft label counts as the likelier answer."""
        if (labels := batch.labels) is None:
            return None
        return as_indices(labels if is_whole(labels) else labels.round())

    def class_count(self, output: Tensor, batch: Batch) -> int | None:
        return 2

    def why_no_classes(self, output: Tensor, batch: Batch) -> str | None:
        return None

    def loss(self, output: Tensor, labels: Tensor) -> Tensor:
        if labels.numel() != output.numel():
            raise InputError(
                f"the labels have shape {list(labels.shape)}, but the loss needs one for each "
                f"value of the output, which has shape {list(output.shape)}"
            )
        return self.threshold.loss(output, labels.reshape(output.shape))
