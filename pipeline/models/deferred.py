"""A tensor that is recomputed on each read, so that no model holds all its weights twice."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Deferred:
    like: Tensor  # has the same shape and type, and takes no memory
    make: Callable[[], Tensor]

    @staticmethod
    def of(shape: Sequence[int], dtype: torch.dtype, make: Callable[[], Tensor]) -> Deferred:
        return Deferred(torch.zeros((), dtype=dtype).expand(tuple(shape)), make)

    @property
    def shape(self) -> torch.Size:
        return self.like.shape

    def viewed(self, view: Callable[[Tensor], Tensor]) -> Deferred:
        return Deferred(view(self.like), lambda: view(self.make()))

    def mapped(
        self, change: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None
    ) -> Deferred:
        """Applies a function lazily. It must keep the shape. Pass `dtype` if it changes the
        type."""
        return Deferred.of(self.shape, dtype or self.like.dtype, lambda: change(self.make()))
