"""The outputs are the predicted values themselves: one for each sample, or many."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from pipeline.core.errors import InputError
from pipeline.core.results import Finding, Row
from pipeline.data.batch import Batch
from pipeline.metrics.intervals import Score
from pipeline.tasks.base import Answer, Metric, Scorer, Task
from pipeline.tasks.endings import gives_the_labels
from pipeline.tasks.evidence import Evidence, UnclearError
from pipeline.tasks.label_kinds import (
    are_levels,
    are_soft_labels,
    is_one_for_each,
    is_whole,
    problem_type,
)

_ARE_CLASSES = (
    "the labels from folders are classes, and there are more than two, which is all that one "
    "output channel can tell apart. Map them with data.classes"
)
_ENOUGH_LABELS = 30
_MOST_TARGETS = 256  # more values than this are a signal or an image, not separate targets
_TARGET_RISE = 0.1  # the largest relative rise in one target's RMSE that `ship` allows


def _known(predictions: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The predictions, the targets, and a mask of the known targets, each with a row per sample.

    The first two are 0 wherever a target is missing.
    """
    targets = targets.reshape(len(targets), -1)
    known = targets.isfinite()
    found = predictions.reshape(targets.shape).double()
    return found.where(known, 0), targets.where(known, 0), known.double()


def _squared_errors(predictions: Tensor, targets: Tensor) -> Tensor:
    found, wanted, known = _known(predictions, targets)
    return torch.stack([(found - wanted).square().sum(1), known.sum(1)], 1)


def _moments(predictions: Tensor, targets: Tensor) -> Tensor:
    x, y, known = _known(predictions, targets)
    return torch.cat([known, x, y, x * x, y * y, x * y], 1)


def _correlation(sums: Tensor) -> Tensor:
    x, y, xx, yy, xy = sums[1:] / sums[0]
    return (xy - x * y) / ((xx - x * x) * (yy - y * y)).sqrt()


_RMSE = Metric("rmse", _squared_errors, lambda it: (it[0] / it[1]).sqrt(), higher_is_better=False)
_PEARSON = Metric("pearson", _moments, _correlation, is_share=True, bounds=(-1.0, 1.0))


class Regression(Task):
    name = "regression"
    loss_name = "mse"
    agreement = None
    metrics: Sequence[Metric] = (_RMSE,)
    _from_logits = False

    @classmethod
    def guess(cls, evidence: Evidence) -> str | None:
        output, labels, stated = evidence.output, evidence.batch.labels, problem_type(evidence)
        is_single = output.numel() == len(evidence.batch)
        if not (output.is_floating_point() or are_levels(output)):
            return None
        if labels is None:
            if stated in ("regression", "one_score"):
                return "the model's config says that it gives scores, not classes"
            if is_single:
                raise UnclearError(
                    "one value for each sample may be a logit or a quantity. Set task=binary or "
                    "task=regression"
                )
            return None
        if not is_one_for_each(labels, output) or evidence.labels is None:
            return None
        if evidence.data.source.label_coding is None:
            raise UnclearError(_ARE_CLASSES)
        if stated != "regression":
            if are_soft_labels(evidence, evidence.axis_of(output, None)):
                return None
            _doubt_two_values(evidence, evidence.labels)
        return "the labels are a number for each of the output's values"

    def set_up(self, evidence: Evidence) -> None:
        output, targets = evidence.outputs[self.paths[0]], self.targets(evidence.batch)
        if output.is_complex():
            raise InputError(
                "task=regression needs real numbers, and the output holds complex ones"
            )
        if targets is not None and not is_one_for_each(targets, output):
            raise InputError(
                "task=regression needs a target for each of the output's values, but a batch has "
                f"labels of shape {list(targets.shape)} and an output of {list(output.shape)}."
            )
        if output.numel() == len(evidence.batch):
            self.metrics = (_RMSE, _PEARSON)
        if _gives_logits_of_shares(evidence):
            self._from_logits = True
            self.notes = ["the output holds logits, so its sigmoid is compared with the labels"]

    def decode(self, output: Tensor, batch: Batch) -> Tensor:
        return output.sigmoid() if self._from_logits else output

    def targets(self, batch: Batch) -> Tensor | None:
        """The labels as the numbers that were written, with NaN where one is missing."""
        labels, coding = batch.labels, self.evidence.data.source.label_coding
        if labels is None:
            return None
        if coding is None:
            raise InputError("task=regression needs numbers, and labels from folders are classes")
        return coding.as_numbers(labels)

    def metric_inputs(self, answer: Answer) -> tuple[Tensor, Tensor | None]:
        targets = self.targets(answer.batch)
        return answer.output, None if targets is None else targets.to(answer.output.dtype)

    def loss(self, output: Tensor, labels: Tensor) -> Tensor:
        output = self.decode(output, self.evidence.batch)
        labels = labels.reshape(output.shape).to(output.dtype)
        errors = (output - labels.nan_to_num())[~labels.isnan()]
        return errors.square().sum() / max(len(errors), 1)

    def scorer(self) -> Scorer:
        return _Errors(self)


def _gives_logits_of_shares(evidence: Evidence) -> bool:
    """Whether the labels are fractions and the output is their logit, as binary cross-entropy
    trains it.
    """
    labels = evidence.labels
    if labels is None or ((labels < 0) | (labels > 1)).any() or gives_the_labels(evidence):
        return False
    return gives_the_labels(evidence, torch.sigmoid)


def _doubt_two_values(evidence: Evidence, labels: Tensor) -> None:
    values = labels[labels == labels].unique().tolist() if is_whole(labels) else []
    is_pair = len(values) == 2 and labels.numel() >= _ENOUGH_LABELS
    if is_pair and values != [0, 1] and not gives_the_labels(evidence):
        raise UnclearError(
            "the labels have two values, which are not 0 and 1. For two classes set "
            f"'data.classes=[{values[0]:g},{values[1]:g}]', or else task=regression"
        )


class _Errors(Scorer):
    """Also tracks each target's error, since a target with a large scale dominates the RMSE."""

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        # By target: the count, sum and squares of the labels, and both models' squared errors.
        self._totals: Tensor | None = None
        self._skipped = 0

    def add(self, own: Answer, reference: Answer, groups: Tensor) -> None:
        super().add(own, reference, groups)
        if (targets := self.task.targets(own.batch)) is None:
            return
        found, wanted, known = _known(own.predictions, targets)
        errors = (found - wanted, _known(reference.predictions, targets)[0] - wanted)
        totals = torch.stack([known, wanted, wanted.square(), *map(torch.square, errors)]).sum(1)
        if totals.shape[1] > _MOST_TARGETS or (
            self._totals is not None and self._totals.shape != totals.shape
        ):
            totals = totals.sum(1, keepdim=True)
            self._totals = None if self._totals is None else self._totals.sum(1, keepdim=True)
        self._totals = totals if self._totals is None else self._totals + totals
        self._skipped += int((known == 0).sum())

    @property
    def _labels_are_unfit(self) -> bool:
        """Whether predicting the labels' mean would be at least as good as the reference."""
        if self._totals is None or self.samples < _ENOUGH_LABELS:
            return False
        count, total, squares, _, of_reference = self._totals
        spread = (squares - total.square() / count).nansum()
        return bool(0 < spread <= of_reference.sum())

    def scores(self, groups: Sequence[int]) -> list[Score]:
        rmse, *others = super().scores(groups)
        if self._totals is not None and not self._totals[0].any():
            return [replace(it, reason="every label is missing") for it in (rmse, *others)]
        if self._labels_are_unfit:
            rmse = rmse.without_drop("the reference is no nearer to the labels than their mean")
        return [rmse, *others]

    def columns(self) -> Row:
        return {"skipped_labels": self._skipped}

    def doubts(self) -> Iterator[str]:
        if self._totals is not None and self._totals.shape[1] > 1 and not self._labels_are_unfit:
            rise, target = ((self._totals[3] / self._totals[4]).sqrt().nan_to_num(1) - 1).max(0)
            if rise > _TARGET_RISE:
                yield f"the RMSE of target {int(target)} rises by {min(float(rise), 99):.0%}"

    def findings(self, model: str, reference: str) -> Iterator[Finding]:
        if model == reference and self._labels_are_unfit:
            yield Finding(
                code="labels_unfit",
                severity="warning",
                message=f"{reference} itself is no nearer to the labels than always predicting "
                "their mean, so a rise in RMSE means nothing",
                advice="Check the model's checkpoint, and that the labels have the same scale and "
                "order as in training. If it has several outputs, choose the one to score with "
                "`output`.",
            )
