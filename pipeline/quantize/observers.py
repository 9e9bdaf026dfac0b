"""Observers that choose an activation's range. Masks may hold infinities, so all skip them."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torchao.quantization.pt2e.observer import HistogramObserver, MinMaxObserver


class FiniteMinMaxObserver(MinMaxObserver):
    def forward(self, x: Tensor) -> Tensor:
        super().forward(_finite(x))
        return x


class FiniteHistogramObserver(HistogramObserver):
    """torchao's search for a narrower range that lowers the squared error."""

    def forward(self, x: Tensor) -> Tensor:
        super().forward(_finite(x))
        return x


class PercentileObserver(MinMaxObserver):
    """Clips (100 − percentile)% of the values at each end, exactly.

    It needs the data twice: once to count the values, and once to keep just the two tails.
    """

    min_val: Tensor
    max_val: Tensor

    def __init__(self, percentile: float, **options: Any) -> None:
        super().__init__(**options)
        self._clipped_share = (100 - percentile) / 100
        self._count = 0
        self._tail_size = 0
        self._lowest = self._highest = torch.empty(0)

    def start_second_pass(self) -> None:
        self._tail_size = math.floor(round(self._count * self._clipped_share, 6)) + 1

    def forward(self, x: Tensor) -> Tensor:
        values = _finite(x).flatten().float()
        if not self._tail_size:
            self._count += len(values)
        elif len(values):
            self._lowest = self._tail(self._lowest, values, largest=False)
            self._highest = self._tail(self._highest, values, largest=True)
            self.min_val.copy_(self._lowest.max())
            self.max_val.copy_(self._highest.min())
        return x

    def _tail(self, kept: Tensor, values: Tensor, largest: bool) -> Tensor:
        pool = torch.cat([kept, values])
        return pool.topk(min(self._tail_size, len(pool)), largest=largest, sorted=False).values


def _finite(x: Tensor) -> Tensor:
    x = x.detach()
    return x if math.isfinite(x.sum()) else x[x.isfinite()]
