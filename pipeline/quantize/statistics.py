"""What the float model's tensors hold on the calibration data. All requests share one pass."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from pipeline.data.batch import Data
from pipeline.quantize.simulator.parts import Name, Op, Product, QuantSim
from pipeline.quantize.simulator.runs import show

_BLOCK = 2304  # values of a patch that are taken together; the cost grows with its cube
_PATCHES = 16384  # about as many go into the second moments


class Collector(Protocol):
    def add(self, value: Tensor, share: float) -> None:
        """Takes one batch's tensor, and must not change it. `share` is that batch's of the data."""


AnyCollector = TypeVar("AnyCollector", bound=Collector)


class Statistics:
    """They are kept, so a request that was made before costs nothing."""

    def __init__(self, sim: QuantSim, data: Data) -> None:
        self.sim, self.data = sim, data
        self._known: dict[tuple[Hashable, ...], Any] = {}
        self._waiting: dict[tuple[Hashable, ...], Any] = {}

    def request(
        self, name: Name, collector: Callable[..., AnyCollector], *arguments: Hashable
    ) -> AnyCollector:
        """`collector(*arguments)`, which has seen the value `name` after the next `gather`."""
        key = name, collector, *arguments
        if key not in self._known and key not in self._waiting:
            self._waiting[key] = collector(*arguments)
        return self._known[key] if key in self._known else self._waiting[key]

    def request_input(self, op: Op, collector: Callable[[Product], AnyCollector]) -> AnyCollector:
        """The same for what a conv or a linear reads."""
        return self.request(self.sim.input_of(op), collector, op.as_product)

    def gather(self) -> None:
        """One pass, as far into the model as the waiting requests reach."""
        waiting, self._waiting = self._waiting, {}
        by_name = defaultdict(list)
        for (name, *_), collector in waiting.items():
            by_name[name].append(collector)
        for batch in self.data.tracked("calibrating") if waiting else ():
            share = len(batch) / self.data.samples
            show(self.sim, batch, {n: partial(_add, own, share) for n, own in by_name.items()})
        self._known |= waiting


def _add(collectors: Sequence[Collector], share: float, value: Tensor) -> None:
    for collector in collectors if value.numel() else ():
        collector.add(value.float(), share)


class Range:
    """The ends of a tensor, or of each channel along `axis`. They take in zero.

    Masks may hold infinities, so those and NaN are skipped, and are not in the `count`.
    """

    def __init__(self, axis: int | None) -> None:
        self.axis, self.count = axis, 0
        self.low = self.high = torch.zeros(())

    def add(self, value: Tensor, share: float) -> None:
        if self.axis is not None:
            value = value.reshape(-1, *value.shape[self.axis :])
        others = [] if self.axis is None else [0, *range(2, value.ndim)]
        low, high, count = value.amin(others), value.amax(others), value.numel()
        if not (high - low).isfinite().all():
            count, value = int(value.isfinite().sum()), value.nan_to_num(0, 0, 0)
            low, high = value.amin(others), value.amax(others)
        self.low, self.high = self.low.minimum(low), self.high.maximum(high)
        self.count += count


class MeanPatch:
    """The mean of what each output of a conv or a linear reads."""

    def __init__(self, product: Product) -> None:
        self._product, self._count = product, 0
        self._sum = torch.zeros((), dtype=torch.float64)

    def add(self, value: Tensor, share: float) -> None:
        product = self._product
        value = value.reshape(-1, *value.shape[product.channel_axis :])
        summed = value.sum(0, keepdim=True)
        if not math.isfinite(summed.sum()):
            summed = value.nan_to_num(0, 0, 0).sum(0, keepdim=True)
        windows, leading = product.windows(summed), 1 + len(product.kernel)
        self._sum = self._sum + windows.sum(list(range(leading))).double()
        self._count += math.prod(windows.shape[:leading]) * len(value)

    @property
    def mean(self) -> Tensor | None:
        """As (groups, values of a patch). None for a layer that got no values."""
        if not self._count:
            return None
        return (self._sum / self._count).float().reshape(self._product.groups, -1)


class PatchMoments:
    """The second moments of those patches, from an even draw of them."""

    def __init__(self, product: Product) -> None:
        self.patches = 0
        self.roundings: dict[Hashable, Tensor] = {}  # a cache for whoever rounds weights by them
        self._product, self._seen, self._stride = product, 0, 0
        self._sum = torch.zeros(())
        self._products: list[Tensor] = []

    def add(self, value: Tensor, share: float) -> None:
        windows, leading = self._product.windows(value), 1 + len(self._product.kernel)
        count = math.prod(windows.shape[:leading])
        self._stride = self._stride or _prime_from(round(count / share) // _PATCHES)
        # Counted on from the batch before, so that the batch size does not change the draw.
        drawn = torch.arange(count)[-self._seen % self._stride :: self._stride]
        self._seen += count
        if not len(drawn):
            return
        rows = windows[torch.unravel_index(drawn, windows.shape[:leading])].nan_to_num_(0, 0, 0)
        rows = rows.reshape(len(drawn), self._product.groups, -1).transpose(0, 1)
        for number, block in enumerate(rows.tensor_split(math.ceil(rows.shape[2] / _BLOCK), 2)):
            if number == len(self._products):
                self._products.append(block.mT @ block)
            else:
                self._products[number].baddbmm_(block.mT, block)
        self.patches, self._sum = self.patches + len(drawn), self._sum + rows.sum(1)

    def blocks(self, centred: bool) -> Iterator[tuple[slice, Tensor]]:
        """For each block of a patch: its place, and its moments as (groups, n, n)."""
        start = 0
        for products in self._products:
            place = slice(start, start := start + products.shape[1])
            mean = self._sum[:, place, None] / self.patches
            yield place, products / self.patches - centred * mean * mean.mT


def _prime_from(least: int) -> int:
    """A stride that is prime does not keep hitting the same columns of an image."""
    numbers = itertools.count(max(least, 1))
    return next(n for n in numbers if all(n % d for d in range(2, math.isqrt(n) + 1)))
