"""What every task gives: its predictions, its metrics, its loss and the error to rank layers by."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pipeline.core.errors import InputError
from pipeline.core.results import Finding, Row
from pipeline.data.batch import Batch
from pipeline.metrics.intervals import GROUPS, Score, jackknifed

ALLOWED_DROP = 0.01  # of the task's score, in a model that ships


def _mean(sums: Tensor) -> Tensor:
    return sums[0] / sums[1]


@dataclass(frozen=True)
class Metric:
    """A figure that streams: each sample gives a row of numbers, and the rows add up.

    `sums(predictions, targets)` gives a batch's rows, and `of_sums` turns their total into the
    figure. By default that is the first sum over the second. The targets are the labels or,
    without `needs_labels`, the reference's predictions.
    """

    name: str
    sums: Callable[[Any, Any], Tensor]
    of_sums: Callable[[Tensor], Any] = _mean
    needs_labels: bool = True
    higher_is_better: bool = True
    is_share: bool = False  # between 0 and 1, so that it shows in percent and falls in points


@dataclass(frozen=True)
class Scored:
    """What is known of the output that is scored."""

    name: str
    channel_axis: int  # as the graph implies it
    class_axis: int | None = None  # as the user gave it
    folders: int | None = None  # the `assumed_classes` of the data's source

    def axis_of(self, output: Tensor, labels: Tensor | None) -> int:
        """The axis of classes."""
        asked, usual = self.class_axis, self.channel_axis
        if asked is not None:
            if not -output.ndim <= asked < output.ndim:
                shape = list(output.shape)
                raise InputError(f"class_axis {asked} is outside the output's shape {shape}")
            return asked
        if labels is None or output.ndim <= 2:
            return usual
        fitting = (axis for axis in (usual, 1, -1) if output.select(axis, 0).shape == labels.shape)
        return next(fitting, usual)


class Task:
    """A subclass sets `metrics`. The first that needs labels is the task's score."""

    name = ""
    metrics: Sequence[Metric] = ()

    def decode(self, output: Tensor, batch: Batch) -> Any:
        """The predictions in a batch's output, as the metrics take them."""
        return output

    def loss(self, output: Tensor, labels: Tensor) -> Tensor:
        """What training and QAT minimise on labelled data."""
        raise InputError(f"the task '{self.name}' has no loss. Set `loss`.")

    def ranked(self, output: Tensor, batch: Batch) -> Tensor:
        """What counts of an output: layers are ranked by the SQNR of this. It needs gradients."""
        return output

    def scorer(self, scored: Scored) -> Scorer:
        return Scorer(self, scored)


class NoTask(Task):
    """The outputs predict nothing that can be scored, so only their error is measured."""

    name = "none"


class Scorer:
    """Streams one model's metrics, and the reference's on the same samples."""

    def __init__(self, task: Task, scored: Scored) -> None:
        self.task, self.scored = task, scored
        self.samples = 0
        self.unfit: str | None = None  # why the output is not one of this task
        # By metric: the sums of this model and of the reference, for each group of samples.
        self._sums: dict[str, Tensor] = {}

    def add(self, output: Tensor, reference: Tensor, batch: Batch, groups: Tensor) -> None:
        """`groups` has a number for each sample, by which intervals leave samples out."""
        self.samples += len(batch)
        sides = [self.task.decode(side, batch) for side in (output, reference)]
        for metric in self.task.metrics:
            targets = batch.labels if metric.needs_labels else sides[1]
            if targets is not None:
                rows = [_rows(metric, side, targets, len(batch)) for side in sides]
                empty = torch.zeros(GROUPS, 2, rows[0].shape[1], dtype=torch.float64)
                self._sums.setdefault(metric.name, empty).index_add_(
                    0, groups, torch.stack(rows, 1)
                )

    def scores(self, groups: Sequence[int]) -> list[Score]:
        """Once all batches are in. `groups` are those that hold samples."""
        scores = []
        for it in self.task.metrics:
            score = Score(it.name, it.higher_is_better, it.is_share, it.needs_labels)
            if it.name in self._sums:
                scores.append(
                    score_of(score, self._sums[it.name][list(groups)], it.of_sums, self.samples)
                )
            else:
                scores.append(replace(score, reason="the data has no labels"))
        return scores

    def columns(self) -> Row:
        """More for the model's row of `scores`."""
        return {}

    def doubts(self) -> Iterator[str]:
        """What speaks against the model, although its figures may be good."""
        return iter(())

    def findings(self, model: str, reference: str) -> Iterator[Finding]:
        return iter(())


def score_of(score: Score, sums: Tensor, of_sums: Callable[[Tensor], Any], samples: int) -> Score:
    """Fills a score in, from sums of shape (groups, this model and the reference, ...)."""
    total = sums.sum(0)

    def without(side: int, group: int | None) -> float:
        return float(of_sums(total[side] - (0 if group is None else sums[group, side])))

    return jackknifed(score, partial(without, 0), partial(without, 1), len(sums), samples)


def _rows(metric: Metric, predictions: Any, targets: Any, samples: int) -> Tensor:
    rows = torch.as_tensor(metric.sums(predictions, targets)).double().cpu()
    if rows.ndim == 1:  # one number for each sample: the figure is their mean
        rows = torch.stack([rows, torch.ones_like(rows)], 1)
    if rows.ndim != 2 or len(rows) != samples:
        raise InputError(
            f"the metric '{metric.name}' must give a number or a row for each of {samples} "
            f"samples, not shape {list(rows.shape)}"
        )
    return rows
