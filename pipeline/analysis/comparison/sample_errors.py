"""The samples on which a model's output is furthest from the reference's."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pipeline.core.errors import InputError
from pipeline.data.batch import Data
from pipeline.metrics.balance import Balance, weighted
from pipeline.metrics.error_sums import decibels, shaped_like
from pipeline.metrics.padding import Padding
from pipeline.models.base import Model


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
                parts.append(_energies(expected.reshape(count, -1), found.reshape(count, -1)))
        if parts:
            totals = torch.stack(parts).sum(0).tolist()
            self.energies.update(zip(indices, map(tuple, totals), strict=True))

    def worst(self, count: int) -> list[int]:
        """By the error itself, so outputs of several scales must be balanced first."""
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
    """All float outputs or, without any, the others."""
    return [path for path, item in outputs.items() if item.is_floating_point()] or list(outputs)


def worst_of(models: Mapping[str, Model], data: Data, count: int) -> Data:
    """Where the last model is furthest from the first, with quiet outputs, channels and samples
    scaled up to the level of the others."""
    reference, *_, candidate = models.values()
    balance, errors = _balance_of(reference, data), SampleErrors()
    for indices, batch in zip(data.batches, data.tracked("ranking samples"), strict=True):
        expected, found = reference.run(batch), candidate.run(batch)
        pairs = []
        for path in (path for path in scored_paths(expected) if path in found):
            pair = expected[path], shaped_like(found[path], expected[path])
            if path in balance.axes and pair[0].shape == pair[1].shape:
                weights = balance.weights(path, pair[0], batch)
                pairs.append((weighted(pair[0], weights), weighted(pair[1], weights)))
            else:
                pairs.append((Padding(batch).zeroed(pair[0]), Padding(batch).zeroed(pair[1])))
        errors.add(indices, pairs)
    if not errors.energies:
        raise InputError("worst_samples needs an output that both models give for each sample")
    return data.only(errors.worst(count))


def _balance_of(model: Model, data: Data) -> Balance:
    layer_graph, outputs = model.layer_graph(data.first()), model.run(data.first())
    axes = {
        p: layer_graph.output_channel_axis(p)
        for p, own in outputs.items()
        if own.is_floating_point()
    }
    absent = dict.fromkeys(axes, torch.empty(0))  # an early exit gives fewer outputs
    return Balance(axes, ((batch, absent | model.run(batch)) for batch in data.tracked("weighing")))


def _energies(expected: Tensor, found: Tensor) -> Tensor:
    if not expected.is_floating_point():
        return torch.stack([expected != 0, expected != found]).sum(2).T.double()
    expected, found = expected.double(), found.double()
    alike = (expected == found) | (expected.isnan() & found.isnan())
    error = (expected - found).square().nan_to_num(math.inf, math.inf).where(~alike, 0)
    return torch.stack([expected.nan_to_num(0, 0, 0).square().sum(1), error.sum(1)], 1)
