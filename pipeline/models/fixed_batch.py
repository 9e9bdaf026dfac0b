"""Fills a short batch up for a model that takes one size only, and cuts its results back."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pipeline.core.errors import InputError
from pipeline.data.batch import Batch

# Kernels may sum a row in another order at the edge of a tile, and so round it the other way.
_COPY_TOLERANCE = 0.02


@dataclass(frozen=True)
class Filling:
    samples: int
    size: int

    @classmethod
    def of(cls, batch: Batch, fixed_size: int | None) -> Filling:
        """One that changes nothing, unless the batch is short of a fixed size."""
        return cls(len(batch), max(len(batch), fixed_size or 0))

    def fill(self, batch: Batch) -> Batch:
        return replace(batch, inputs=tuple(t[self._order] for t in batch.inputs), labels=None)

    def cut(self, tensor: Tensor) -> Tensor | None:
        if self.samples == self.size:
            return tensor
        axis = self._batch_axis(tensor)
        if axis is None:
            return None
        return tensor.narrow(axis, 0, tensor.shape[axis] // self.size * self.samples)

    def cut_output(self, path: str, tensor: Tensor) -> Tensor:
        cut = self.cut(tensor)
        if cut is None:
            raise InputError(
                f"the model takes batches of {self.size} only, and its output {path} does not keep "
                f"the samples apart, so the last {self.samples} sample(s) cannot be run. Set the "
                f"data's limit to a multiple of {self.size}."
            )
        return cut

    def like(self, tensor: Tensor, filled: Tensor) -> Tensor | None:
        """A tensor of the real samples, with copies where `filled` has them."""
        axis, cut = self._batch_axis(filled), self.cut(filled)
        if axis is None or cut is None or cut.shape != tensor.shape:
            return None
        by_sample = tensor.unflatten(axis, (self.samples, -1))
        return by_sample.index_select(axis, self._order).flatten(axis, axis + 1)

    @property
    def _order(self) -> Tensor:
        return torch.arange(self.size).clamp(max=self.samples - 1)

    def _batch_axis(self, tensor: Tensor) -> int | None:
        """The axis that ends in the copies. Heads or positions may be folded into it."""
        axes = [axis for axis, length in enumerate(tensor.shape) if length % self.size == 0]
        for axis in sorted(axes, key=lambda axis: tensor.shape[axis] != self.size):
            by_sample = tensor.movedim(axis, 0).reshape(self.size, -1).double().nan_to_num(0, 0, 0)
            copies = by_sample[self.samples - 1 :]
            if (copies - copies[0]).norm() <= _COPY_TOLERANCE * copies.norm():
                return axis
        return None
