"""Multi-label classification: a logit or a probability for each tag, and any number of tags."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from pipeline.core.errors import InputError
from pipeline.data.batch import Batch
from pipeline.metrics.intervals import Score
from pipeline.metrics.padding import Padding
from pipeline.models.base import along
from pipeline.tasks.base import Answer, Scorer
from pipeline.tasks.binary import Binary
from pipeline.tasks.endings import ending
from pipeline.tasks.evidence import Evidence, Outputs
from pipeline.tasks.label_kinds import (
    are_distributions,
    are_yes_or_no,
    as_indices,
    is_whole,
    problem_type,
)
from pipeline.tasks.matches import Matches, macro_f1
from pipeline.tasks.predictions import Predictions


class Multilabel(Binary):
    name = "multilabel"
    viewer = "pipeline.tasks.viewers.classes.Tags"
    agreement = "tag_agreement"

    @classmethod
    def guess(cls, evidence: Evidence) -> str | None:
        output, labels = evidence.output, evidence.batch.labels
        coding = evidence.data.source.label_coding
        if output.ndim < 2 or output.numel() == len(evidence.batch):
            return None
        if (stated := problem_type(evidence)) == "multi_label_classification":
            return "the model's config says so"
        if labels is None or stated == "regression":
            return None
        if coding and coding.is_one_hot:
            fits = coding.as_numbers(labels).shape == output.shape
            if fits and ending(evidence, evidence.path) == "sigmoid":
                return "the labels mark tags, and the model ends in a sigmoid"
        elif output.shape in (labels.shape, (*labels.shape, 1)) and evidence.labels is not None:
            is_one_hot = output.ndim > 2 and are_distributions(
                evidence.labels, output, evidence.axis_of(output, None)
            )
            if not is_one_hot and are_yes_or_no(evidence, cls.name):
                return "the labels are a 0 or a 1 for each of the output's values"
        return None

    def _check(self, output: Tensor, batch: Batch) -> None:
        if output.ndim < 2:
            raise InputError(
                "task=multilabel needs a value for each tag. For one value, use task=binary."
            )
        if (tags := self._tags(batch)) is not None and tags.shape != output.shape:
            raise InputError(
                f"task=multilabel needs a 0 or a 1 for each of the output's values, of shape "
                f"{list(output.shape[1:])}, but the labels have shape {list(tags.shape[1:])}."
            )

    def _tags(self, batch: Batch) -> Tensor | None:
        """The labels as a 0 or a 1 for each tag.

        The data gives an index if samples have one tag each.
        """
        labels, output = batch.labels, self.evidence.outputs[self.paths[0]]
        if labels is not None and output.shape[-1] == 1 and labels.ndim == output.ndim - 1:
            return labels[..., None]
        if labels is None or labels.ndim != 1 or output.ndim != 2 or not is_whole(labels):
            return labels
        indices = as_indices(labels)[:, None]
        if (tag := int(indices.max())) >= output.shape[1]:
            raise InputError(f"a label is {tag}, but the model has {output.shape[1]} tags")
        return (indices == torch.arange(output.shape[1])).long().masked_fill(indices < 0, -1)

    def decode(self, output: Tensor, batch: Batch) -> Tensor:
        return self.threshold.answers(output)

    def targets(self, batch: Batch) -> Tensor | None:
        tags = super().targets(replace(batch, labels=self._tags(batch)))
        if tags is not None and tags.max() > 1:
            raise InputError(
                f"a label is {int(tags.max())}, but task=multilabel needs a 0 or a 1 for each tag"
            )
        return tags

    def metric_inputs(self, answer: Answer) -> tuple[Tensor, Tensor | None]:
        return answer.output, self._tags(answer.batch)

    def counted_places(self, answer: Answer) -> Tensor:
        real = Padding(answer.batch).real_positions(answer.output)
        every = torch.ones_like(answer.output, dtype=torch.bool)
        return every if real is None else every & real[..., None]

    def batch_loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        return super().batch_loss(outputs, replace(batch, labels=self._tags(batch)))

    def scorer(self) -> Scorer:
        return _Tags(self)


class _TagMatches(Matches):
    def _hits_by_chance(self) -> float:
        """The expected number of chance matches, with each tag as a separate yes-or-no question."""
        predicted, target, _ = self.by_class()
        return sum(
            count * target[key] / (target[key] + target[key ^ 1])
            for key, count in predicted.items()
            if target[key]
        )


class _Tags(Predictions):
    """Counts a no for tag n as class 2n, and a yes as class 2n + 1."""

    matches = _TagMatches
    unit = "tag"

    def _coded(self, classes: Tensor) -> Tensor:
        axis = self.task.evidence.axis_of(classes, None) if classes.ndim > 2 else 1
        tags = along(torch.arange(classes.shape[axis]), classes, axis)
        return torch.where(classes < 0, classes, 2 * tags + classes)

    def _is_scored(self, key: int) -> bool:
        return key >= 0 and key % 2 == 1

    def _labelled(self, accuracy: Score, groups: Sequence[int]) -> list[Score]:
        return [self._by_class("f1", macro_f1, groups), accuracy]

    def _agreements(self, groups: Sequence[int]) -> list[Score]:
        fired = self._rare_agreement("tag_agreement", self._agreement, self._is_scored, groups)
        return [fired, *super()._agreements(groups)]

    def _lost_classes(self, least: float = 0) -> list[int]:
        return [key // 2 for key in super()._lost_classes(least)]

    @property
    def _has_stray_label(self) -> bool:
        return False

    def _check_shift(self) -> None:
        """Tags cannot be off by one, so there is nothing to check."""
