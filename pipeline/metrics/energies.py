"""The sums over two large tensors that a comparison needs, in pieces that stay in the cache."""

from __future__ import annotations

import operator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

CHUNK = 1 << 17  # elements
ROW = 1 << 10  # so few are added in float32, which keeps a sum within 1e-6 of the exact one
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
    """Of two float64 vectors."""
    error = (reference - candidate).abs_()
    pairs = (reference, reference), (candidate, candidate), (reference, candidate), (error, error)
    energy, other_energy, product, squared = (float(one @ other) for one, other in pairs)
    largest = float(error.max()) if len(error) else 0.0
    return Sums(len(error), energy, other_energy, product, squared, float(error.sum()), largest)


def quick_sums(reference: Tensor, candidate: Tensor) -> Sums | None:
    """Of two vectors of whole rows, at a third of the cost. None where float32 would not do."""
    if any(side.dtype != torch.float32 or not side.is_cpu for side in (reference, candidate)):
        return None
    one, other = (side.detach().numpy().reshape(-1, ROW) for side in (reference, candidate))
    with np.errstate(all="ignore"):
        if reference.is_set_to(candidate):  # two models that share a run
            energy = _total(_row_energies(one))
            is_safe = _SAFE_ENERGIES[0] < energy < _SAFE_ENERGIES[1]
            return Sums(one.size, energy, energy, energy, 0.0, 0.0, 0.0) if is_safe else None
        error = one - other
        largest = float(np.abs(error, out=error).max())
        energy, other_energy, squared = (_total(_row_energies(x)) for x in (one, other, error))
        absolute = _total(error[:, None, :] @ _ONES)
    low, high = _SAFE_ENERGIES
    is_safe = all(low < each < high for each in (energy, other_energy, squared if largest else 1))
    # The product follows from the three energies, unless the error is what dominates them.
    if not (is_safe and squared <= min(energy, other_energy)):
        return None
    product = (energy + other_energy - squared) / 2
    return Sums(error.size, energy, other_energy, product, squared, absolute, largest)


def channel_energies(reference: Tensor, candidate: Tensor, axis: int) -> Tensor:
    """For each position along the axis, that of the reference and that of the error, in float64."""
    shape = reference.shape[: axis % reference.ndim].numel(), reference.shape[axis], -1
    kind = torch.promote_types(reference.dtype, torch.float32)  # numpy has no bfloat16
    one, other = (side.to(kind).reshape(shape).numpy(force=True) for side in (reference, candidate))
    with np.errstate(all="ignore"):
        sums = [np.einsum("ijk,ijk->j", x, x, dtype=np.float64) for x in (one, one - other)]
    return torch.from_numpy(np.stack(sums))


def _row_energies(values: np.ndarray) -> np.ndarray:
    return (values[..., None, :] @ values[..., :, None])[..., 0, 0]


def _total(values: np.ndarray) -> float:
    return float(values.sum(dtype=np.float64))
