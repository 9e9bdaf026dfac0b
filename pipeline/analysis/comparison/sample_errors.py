"""The samples on which a model's output is furthest from the reference's."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pipeline.analysis.passes import Pass, Passes, Runs
from pipeline.core.errors import InputError
from pipeline.data.batch import Data
from pipeline.metrics.balance import Balance, weighted
from pipeline.metrics.error_sums import ErrorSums, decibels, shaped_like
from pipeline.models.base import Model
from pipeline.tasks.base import Task
from pipeline.tasks.evidence import Outputs


@dataclass
class SampleRow:
    model: str
    reference: str
    index: int
    file: str | None
    sqnr_db: float | None
    error_share: float | None


class SampleErrors:
    """Two numbers for each sample: the energy of its output, and that of the error."""

    def __init__(self) -> None:
        self.energies: dict[int, tuple[float, float]] = {}
        self._are_integers = False

    def add(self, indices: Sequence[int], pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Outputs whose first axis does not count the samples are left out."""
        parts = []
        for expected, found in pairs:
            found, count = shaped_like(found, expected), len(indices)
            if expected.shape == found.shape and (count == 1 or expected.shape[:1] == (count,)):
                self._are_integers |= not expected.is_floating_point()
                parts.append(sample_energies(expected.reshape(count, -1), found.reshape(count, -1)))
        if parts:
            totals = torch.stack(parts).sum(0).tolist()
            self.energies.update(zip(indices, map(tuple, totals), strict=True))

    def worst(self, count: int) -> list[int]:
        """The samples with the largest absolute error. Outputs of different scales must be balanced
        first."""
        return sorted(self.energies, key=lambda index: -self.energies[index][1])[:count]

    def rows(self, model: str, reference: str, data: Data, count: int) -> list[SampleRow]:
        total = sum(error for _, error in self.energies.values())
        rows = []
        for index in self.worst(count):
            signal, error = self.energies[index]
            sqnr_db = decibels(error / signal) if signal and not self._are_integers else None
            share = error / total if 0 < total < math.inf else None
            name = data.source.name_of(index)
            rows.append(SampleRow(model, reference, index, name, sqnr_db, share))
        return rows


def scored_paths(outputs: Mapping[str, Tensor]) -> list[str]:
    """The paths of the float outputs, or of all outputs if none is float."""
    return [path for path, item in outputs.items() if item.is_floating_point()] or list(outputs)


class ModelErrors:
    """A model's output errors against the reference: `pooled` over all data, and by sample.

    The task says what counts. Without one, all float outputs do.
    """

    def __init__(self, reference: Model, model: Model, task: Task | None = None) -> None:
        self._models, self._task = (reference, model), task
        self.pooled, self.samples, self.balance = ErrorSums(), SampleErrors(), Balance({})

    def passes(self, data: Data) -> Passes[None]:
        yield Pass(data, "comparing samples", self._pool, keep=self._models)
        if not self.balance.is_pooled:
            self.samples = SampleErrors()
            yield Pass(data, "balancing samples", self._balance)

    def _pool(self, runs: Runs) -> None:
        pairs = self._pairs(runs)
        if not runs.number:
            graph = self._models[0].layer_graph(runs.batch)
            axis = (self._task or Task()).ranked_axis
            floats = (path for path, pair in pairs.items() if pair[0].is_floating_point())
            self.balance = Balance({path: axis(graph, path) for path in floats})
        self.balance.add(runs.batch, {path: pair[0] for path, pair in pairs.items()})
        self.samples.add(runs.indices, pairs.values())
        for pair in pairs.values():
            self.pooled.add(*pair)

    def _balance(self, runs: Runs) -> None:
        pairs = self._pairs(runs)
        for path in pairs.keys() & self.balance.axes.keys():
            expected, found = pairs[path]
            weights = self.balance.weights(path, expected, runs.batch)
            pairs[path] = weighted(expected, weights), weighted(found, weights)
        self.samples.add(runs.indices, pairs.values())

    def _pairs(self, runs: Runs) -> dict[str, tuple[Tensor, Tensor]]:
        expected, found = map(runs.outputs, self._models)
        batch, task, zeroed = runs.batch, self._task, runs.padding.zeroed
        found = {p: shaped_like(it, expected[p]) for p, it in found.items() if p in expected}
        sides: Sequence[Outputs] = expected, found
        if task and found.keys() >= {*task.paths}:
            sides = [task.ranked_outputs(it, expected, batch) for it in sides]
        one, other = sides
        shared = (
            p for p in (task.counted if task else scored_paths(one)) if p in one and p in other
        )
        return {
            p: (zeroed(one[p]), zeroed(other[p])) for p in shared if one[p].shape == other[p].shape
        }


def worst_of(
    models: Mapping[str, Model], data: Data, count: int, task: Task | None
) -> Passes[Data]:
    """The samples where the last model is furthest from the first."""
    reference, *_, candidate = models.values()
    errors = ModelErrors(reference, candidate, task)
    yield from errors.passes(data)
    if not errors.samples.energies:
        raise InputError("worst_samples needs an output that both models give for each sample")
    return data.only(errors.samples.worst(count))


def sample_energies(expected: Tensor, found: Tensor) -> Tensor:
    if not expected.is_floating_point():
        return torch.stack([expected != 0, expected != found]).sum(2).T.double()
    expected, found = expected.double(), found.double()
    alike = (expected == found) | (expected.isnan() & found.isnan())
    error = (expected - found).square().nan_to_num(math.inf, math.inf).where(~alike, 0)
    return torch.stack([expected.nan_to_num(0, 0, 0).square().sum(1), error.sum(1)], 1)
