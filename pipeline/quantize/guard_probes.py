"""Finds which of an export's guards matter, by running both models on shapes that break them.

A guard is a condition on the input's shape that the export relies on. Most come from torch's choice
of a memory layout, and keeping those would refuse valid inputs.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from pipeline.data.batch import Batch
from pipeline.models.base import Model
from pipeline.models.binding import assign_specs
from pipeline.models.export_check import ExportCheck, Outputs, seeded_run
from pipeline.models.guards import holds

_Resize = tuple[tuple[int, ...], int, int]  # the graph's inputs, their axis, and its new length

_LONGEST = 2**20
_MOST_GROWTH = 4  # how much larger a probe may be than the batch, which fits in memory
_ALWAYS_AFFORDABLE = 2**13  # input values


def guards_that_matter(noted: Sequence[str], check: ExportCheck) -> tuple[str, ...]:
    """The guards whose breaking changes the results, and those too costly to test. The export in
    `check` must not enforce them yet."""
    return tuple(filter(_Prober(check).matters, noted)) if noted else ()


def guards_against_one(check: ExportCheck) -> tuple[str, ...]:
    """Guards for the dynamic axes on which the export is wrong at length 1. torch.export assumes
    that they never have that length, and records no guard when the code tests for it."""
    prober = _Prober(check)
    return tuple(
        f"inputs[{inputs[0]}].shape[{axis}] > 1"
        for inputs, axis in prober.together
        if prober.differs((inputs, axis, 1), or_one_fails=False)
    )


class _Prober:
    def __init__(self, check: ExportCheck) -> None:
        self._check, self._batch, specs = check, check.data.first(), check.export.inputs
        places = assign_specs(self._batch, specs)
        self._positions = [places[spec.name] for spec in specs]
        self._shapes = [self._batch.inputs[position].shape for position in self._positions]
        self._outputs = cache(self._run_both)
        open_in: dict[int, list[int]] = {}
        for index, spec in enumerate(specs):
            for axis in (n for n, length in enumerate(spec.shape or ()) if length is None):
                open_in.setdefault(axis, []).append(index)
        self.together = [(tuple(inputs), axis) for axis, inputs in open_in.items()]
        self._alone = [((n,), axis) for ns, axis in self.together if axis and ns[1:] for n in ns]

    def matters(self, guard: str) -> bool:
        for inputs, axis in (*self.together, *self._alone):
            together = (inputs, axis) in self.together
            own = self._shapes[inputs[0]][axis]
            resizes = ((inputs, axis, n) for n in _lengths(guard, own) if together or n > 1)
            breaking = [
                resize for resize in resizes if not holds(guard, self._shapes_after(resize))
            ]
            affordable = list(filter(self._is_affordable, breaking))
            if breaking and not affordable:
                return True
            # Two branches may agree at the length where they part, so try several lengths.
            chosen = affordable[:1] + affordable[1:][len(affordable) // 2 :][:1] + affordable[-1:]
            if any(self.differs(resize, together) for resize in chosen):
                return True
        return False

    def differs(self, resize: _Resize, or_one_fails: bool) -> bool:
        probe, expected, found = self._outputs(resize)
        if expected is None or found is None:
            return or_one_fails and expected is not found
        integers = (path for path, tensor in expected.items() if not tensor.is_floating_point())
        return bool(self._check.fault(probe, expected, found)) or any(
            not expected[path].flatten().equal(found[path].flatten()) for path in integers
        )

    def _shapes_after(self, resize: _Resize) -> list[list[int]]:
        inputs, axis, length = resize
        return [
            [length if index in inputs and n == axis else own for n, own in enumerate(shape)]
            for index, shape in enumerate(self._shapes)
        ]

    def _is_affordable(self, resize: _Resize) -> bool:
        inputs, axis, length = resize
        shape = self._shapes[inputs[0]]
        if axis == 0:
            return length <= _MOST_GROWTH * max(shape[0], 8)
        values = shape.numel() // shape[axis] * length // shape[0] * self._rows(resize)
        is_few = values <= _ALWAYS_AFFORDABLE
        return length <= _MOST_GROWTH * shape[axis] or (is_few and length < 2**10)

    def _rows(self, resize: _Resize) -> int:
        return resize[2] if resize[1] == 0 else self._check.export.fixed_batch_size or 2

    def _run_both(self, resize: _Resize) -> tuple[Batch, Outputs | None, Outputs | None]:
        inputs, axis, length = resize
        batch = self._batch.resized(self._rows(resize))
        tensors = list(batch.inputs)
        for position in (self._positions[index] for index in inputs if axis):
            tensors[position] = _resized(tensors[position], axis, length)
        probe = replace(batch, inputs=tuple(tensors), labels=None)
        return probe, _attempt(self._check.source, probe), _attempt(self._check.export, probe)


def _lengths(guard: str, own: int) -> Iterator[int]:
    """The lengths at which a guard may start to fail, nearest to `own` first."""
    marks = [own, *map(int, re.findall(r"(?<![\[\d.])\d+", guard))]
    near = {mark + step for mark in marks for step in range(-8, 9)}
    far = {2**power + 1 for power in range(20)} | {2 * mark + 1 for mark in marks}
    lengths = (n for n in {*range(1, 17), *near, *far} if 0 < n <= _LONGEST)
    yield from sorted(lengths, key=lambda n: (abs(n - own), n))


def _resized(tensor: Tensor, axis: int, length: int) -> Tensor:
    """Cuts or extends an axis. New positions get random values: with repeated ones, a model that
    drops them and takes a maximum would seem to have read them."""
    extra = list(tensor.shape)
    extra[axis] = max(length - tensor.shape[axis], 0)
    draws = torch.rand(extra, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    low, high = tensor.double().min(), tensor.double().max() + (not tensor.is_floating_point())
    values = low + draws * (high - low)
    values = values if tensor.is_floating_point() else values.floor()
    return torch.cat([tensor, values.to(tensor.dtype)], axis).narrow(axis, 0, length).contiguous()


def _attempt(model: Model, batch: Batch) -> Outputs | None:
    try:
        return seeded_run(model, batch)
    except Exception:  # a model may raise any error for a bad shape
        return None
