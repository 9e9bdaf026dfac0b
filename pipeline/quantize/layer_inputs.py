"""What each conv and linear reads: the ranges of its channels, and the moments of its patches."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pipeline.data.batch import Data
from pipeline.quantize.simulator.parts import Name, Op, QuantSim
from pipeline.quantize.simulator.products import Product
from pipeline.quantize.simulator.runs import show

_BLOCK = 2304  # values of a patch that are taken together; the cost grows with its cube
_PATCHES = 16384  # about as many go into the second moments


class LayerInput:
    def __init__(self, product: Product, samples: int) -> None:
        self.product = product
        self.low = self.high = torch.zeros(())  # for each channel, and taking in zero
        self.with_products = False  # whether it gathers second moments
        self.roundings: dict[Any, Tensor] = {}  # a cache for whoever rounds weights against it
        self._samples = samples
        self._sum: Any = 0.0
        self._count = 0
        self._drawn = self._drawn_sum = 0
        self._products: list[Tensor] = []
        self._stride = 0

    def add(self, x: Tensor, samples: int) -> None:
        x = x.float() if math.isfinite(x.sum()) else x.float().nan_to_num(0, 0, 0)
        if not x.numel():
            return
        axis, rank = self.product.channel_axis, len(self.product.kernel)
        x = x.reshape(-1, *x.shape[axis:])
        others = [0, *range(2, x.ndim)]
        self.low, self.high = self.low.minimum(x.amin(others)), self.high.maximum(x.amax(others))
        summed = self.product.windows(x.sum(0, keepdim=True))
        positions = math.prod(summed.shape[: 1 + rank])
        self._sum = self._sum + summed.sum(list(range(1 + rank))).double()
        if self.with_products:
            self._stride = self._stride or _prime_from(
                positions * len(x) // samples * self._samples // _PATCHES
            )
            self._add_products(self.product.windows(x), 1 + rank)
        self._count += positions * len(x)

    @property
    def peaks(self) -> Tensor:
        return self.high.maximum(-self.low)

    @property
    def mean(self) -> Tensor:
        """The mean patch, as (groups, values of a patch)."""
        return (self._sum / self._count).float().reshape(self.product.groups, -1)

    def second_moments(self, centred: bool) -> Iterable[tuple[slice, Tensor, int]]:
        """For each block of a patch: its place, its (groups, n, n) moments, and their patches."""
        start = 0
        for products in self._products:
            place = slice(start, start := start + products.shape[1])
            mean = self._drawn_sum[:, place, None] / self._drawn  # type: ignore[index]
            yield place, products / self._drawn - centred * mean * mean.mT, self._drawn

    def _add_products(self, windows: Tensor, leading: int) -> None:
        # Counted on from the batch before, so that the batch size does not change the draw.
        count = math.prod(windows.shape[:leading])
        drawn = torch.arange(count)[-self._count % self._stride :: self._stride]
        if not len(drawn):
            return
        rows = windows[torch.unravel_index(drawn, windows.shape[:leading])]
        rows = rows.reshape(len(drawn), self.product.groups, -1).transpose(0, 1)
        for number, block in enumerate(rows.tensor_split(math.ceil(rows.shape[2] / _BLOCK), 2)):
            if number == len(self._products):
                self._products.append(block.mT @ block)
            else:
                self._products[number].baddbmm_(block.mT, block)
        self._drawn, self._drawn_sum = self._drawn + len(drawn), self._drawn_sum + rows.sum(1)  # type: ignore[assignment]


def read_layer_inputs(
    sim: QuantSim, data: Data, wanted: Collection[Op], with_products: Collection[Op] = ()
) -> dict[Op, LayerInput]:
    """Of the float model. Layers that read one tensor in one way share a record."""
    by_tensor: dict[Name, dict[Any, LayerInput]] = {}
    found = {}
    for op in wanted:
        assert op.product is not None
        own = by_tensor.setdefault(op.reads[op.product.input], {})
        found[op] = own.setdefault(op.product, LayerInput(op.product, data.samples))
        found[op].with_products |= op in with_products
    for batch in data.tracked("reading layer inputs") if found else ():
        show(sim, batch, {n: partial(_add, own, len(batch)) for n, own in by_tensor.items()})
    return found


def _add(records: Mapping[Any, LayerInput], samples: int, value: Tensor) -> None:
    for record in records.values():
        record.add(value, samples)


def _prime_from(least: int) -> int:
    """A stride that is prime does not keep hitting the same columns of an image."""
    numbers = itertools.count(max(least, 1))
    return next(n for n in numbers if all(n % d for d in range(2, math.isqrt(n) + 1)))
