"""Keeps the samples on which a model does worst against the reference, as its task measures it."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from pipeline.analysis.comparison.sample_errors import sample_energies
from pipeline.core import plugins
from pipeline.core.results import Panel, Row, ShownSample
from pipeline.metrics.error_sums import decibels
from pipeline.metrics.output_errors import SAMPLE_VALUES
from pipeline.metrics.padding import Padding
from pipeline.tasks.base import Answer, Scorer, Task
from pipeline.tasks.evidence import Outputs
from pipeline.tasks.viewers.base import Viewer

_KEPT = 8


@dataclass(order=True)
class _Kept:
    order: tuple[float, ...]
    index: int = field(compare=False)
    figures: Row = field(compare=False)
    panels: list[Panel] = field(compare=False, default_factory=list)


class WorstSamples:
    def __init__(self, task: Task, reference: str, model: str, with_content: bool) -> None:
        self._viewer: Viewer = plugins.locate(task.viewer)(task, reference, model)
        self._task, self._with_content = task, with_content
        self._kept: list[_Kept] = []  # the worst first

    def add(self, own: Answer, reference: Answer, expected: Outputs, found: Outputs) -> None:
        """`expected` and `found` are the outputs as the task pairs them."""
        worse, new = self._viewer.degradations(own, reference), {}
        errors = self._errors(expected, found, own)
        for row, (it, (noise, error, sqnr_db)) in enumerate(zip(worse, errors, strict=True)):
            if any(order := (*it.order, noise, error)):
                index, figures = own.indices[row], (it.figures or {}) | {"sqnr_db": sqnr_db}
                new[row] = _Kept((*order, -index), index, figures)
        self._kept = heapq.nlargest(_KEPT, [*self._kept, *new.values()])
        for row, kept in new.items():
            # Drawn now, since a batch's outputs can be too large to keep.
            if self._with_content and kept >= self._kept[-1]:
                kept.panels = list(self._viewer.panels(own, reference, row))

    def rows(self) -> Iterator[Row]:
        names = {"model": self._viewer.model, "reference": self._viewer.reference}
        source = self._task.evidence.data.source
        for it in self._kept:
            yield names | {"index": it.index, "file": source.name_of(it.index), **it.figures}

    def shown(self, scorer: Scorer) -> Iterator[ShownSample]:
        for it in self._kept if self._with_content else ():
            panels = self._viewer.completed(it.panels, it.index, scorer)
            yield ShownSample(model=self._viewer.model, index=it.index, panels=panels)

    def _errors(
        self, expected: Outputs, found: Outputs, answer: Answer
    ) -> Iterator[tuple[float, float, float | None]]:
        """For each sample: the noise-to-signal ratio of its worst output, the squared error of all
        its outputs, and that ratio as an SQNR.

        An output with only a few values gets no ratio, since they can all be near zero by chance.
        """
        count, zeroed = len(answer.batch), Padding(answer.batch).zeroed
        noises, errors = torch.zeros(2, count, dtype=torch.float64)
        for path in (it for it in self._task.counted if it in expected and it in found):
            one, other = expected[path], found[path]
            if one.shape != other.shape or not (count == 1 or one.shape[:1] == (count,)):
                continue
            if not one.numel() or self._task.has_large_outputs:
                continue
            rows = (_real(zeroed(it)).reshape(count, -1).cpu() for it in (one, other))
            signal, error = sample_energies(*rows).T
            errors += error
            if one.is_floating_point() and one.numel() >= SAMPLE_VALUES * count:
                noises = noises.maximum((error / signal).nan_to_num(0, math.inf))
        for noise, total in zip(noises.tolist(), errors.tolist(), strict=True):
            yield noise, total, decibels(noise) if 0 < noise < math.inf else None


def _real(values: Tensor) -> Tensor:
    return torch.view_as_real(values) if values.is_complex() else values
