"""Computes the sums that comparing two large tensors needs, in chunks that fit the CPU's cache."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

CHUNK = 1 << 17  # elements
# Only this many values are added in float32, which keeps the relative error under 1e-6.
ROW = 1 << 10
_SAFE_ENERGIES = 1e-20, 1e30  # beyond these, a float32 square may underflow or overflow
_ONES = np.ones((ROW, 1), np.float32)


class Sums(NamedTuple):
    elements: int = 0
    reference_energy: float = 0.0
    candidate_energy: float = 0.0
    product: float = 0.0
    squared_error: float = 0.0
    absolute_error: float = 0.0
    largest_error: float = 0.0

    def joined(self, other: Sums) -> Sums:
        totals = map(operator.add, self[:-1], other[:-1])
        return Sums._make([*totals, max(self.largest_error, other.largest_error)])


def exact_sums(reference: Tensor, candidate: Tensor) -> Sums:
    """The sums of two float64 vectors."""
    error = (reference - candidate).abs_()
    pairs = (reference, reference), (candidate, candidate), (reference, candidate), (error, error)
    energy, other_energy, product, squared = (float(one @ other) for one, other in pairs)
    largest = float(error.max()) if len(error) else 0.0
    return Sums(len(error), energy, other_energy, product, squared, float(error.sum()), largest)


def quick_sums(reference: Tensor, candidate: Tensor) -> Iterator[Sums | None]:
    """The sums of each CHUNK of two float32 vectors, whose length is a multiple of ROW.

    A chunk gives None if float32 is not precise enough for it.
    """
    # Two models that compute the same thing can share a tensor.
    is_shared = reference.is_set_to(candidate)
    one, other = (side.numpy(force=True).reshape(-1, 1, ROW) for side in (reference, candidate))
    starts, (low, high) = range(0, len(one), CHUNK // ROW), _SAFE_ENERGIES
    by_row, errors = np.zeros((4, len(one), 1, 1), np.float32), np.empty_like(one[: starts.step])
    peaks = [0.0] * len(starts)
    with np.errstate(all="ignore"):
        for number, start in enumerate(starts):
            x, y, out = (it[..., start : start + starts.step, :, :] for it in (one, other, by_row))
            out[1] = np.matmul(x, x.swapaxes(1, 2), out=out[0])
            if not is_shared:
                error = np.subtract(x, y, out=errors[: len(x)])
                peaks[number] = float(np.abs(error, out=error).max())
                np.matmul(y, y.swapaxes(1, 2), out=out[1])
                np.matmul(error, error.swapaxes(1, 2), out=out[2])
                np.matmul(error, _ONES, out=out[3])
        totals = np.add.reduceat(by_row[..., 0, 0], starts, axis=1, dtype=np.float64).T.tolist()
    for start, peak, (energy, other_energy, squared, absolute) in zip(
        starts, peaks, totals, strict=True
    ):
        is_safe = all(low < each < high for each in (energy, other_energy, squared if peak else 1))
        # The product follows from the three energies, unless the error is what dominates them.
        product, size = (energy + other_energy - squared) / 2, one[start : start + starts.step].size
        sums = Sums(size, energy, other_energy, product, squared, absolute, peak)
        yield sums if is_safe and squared <= min(energy, other_energy) else None


def channel_energies(reference: Tensor, candidate: Tensor, axis: int) -> Tensor:
    """The energy of the reference and of the error at each position of the axis, in float64."""
    shape = reference.shape[: axis % reference.ndim].numel(), reference.shape[axis], -1
    kind = torch.promote_types(reference.dtype, torch.float32)  # numpy has no bfloat16
    one, other = (side.to(kind).reshape(shape).numpy(force=True) for side in (reference, candidate))
    with np.errstate(all="ignore"):
        sums = [np.einsum("ijk,ijk->j", x, x, dtype=np.float64) for x in (one, one - other)]
    return torch.from_numpy(np.stack(sums))
