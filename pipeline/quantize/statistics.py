"""Statistics of the float model's tensors on the calibration data. All requests share one pass."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from pipeline.core import progress
from pipeline.data.batch import Data
from pipeline.profiling.memory.heap import keeping_freed_blocks
from pipeline.quantize.costs import Costs, Shapes, shapes_of
from pipeline.quantize.gradients import Gradients
from pipeline.quantize.histograms import prime_from
from pipeline.quantize.plan import QuantizedTensor, make_plan
from pipeline.quantize.recipe import Recipe
from pipeline.quantize.simulator.parts import Name, Op, Product, QuantSim
from pipeline.quantize.simulator.runs import show
from pipeline.tasks.base import Task

_BLOCK = 1152  # the most values of a patch in one block, since the cost grows with its cube
# How many patches go into the second moments: a number for each value of a patch, within bounds.
_PATCHES_EACH, _FEWEST_PATCHES, _MOST_PATCHES = 12, 512, 4096
_HELD_PATCHES = 128
_VALUES_AT_ONCE = 2**26
_FEW_GROUPS = 32
_TO_SIZE_OUTPUTS = 8  # samples


class Collector(Protocol):
    def add(self, value: Tensor, share: float) -> None:
        """Takes one batch's tensor, and must not change it. `share` is that batch's share of the
        data."""


AnyCollector = TypeVar("AnyCollector", bound=Collector)


class Statistics:
    """Gathers and caches statistics, so a repeated request costs nothing.

    The samples are split into four parts by their content, so their order does not matter. `task`
    weights the outputs. Gradients are gathered at `tensors`, or else at every tensor that a recipe
    may quantize.
    """

    def __init__(
        self,
        sim: QuantSim,
        data: Data,
        task: Callable[[], Task],
        tensors: Sequence[QuantizedTensor] = (),
    ) -> None:
        self.sim, self.data, self._task, self._tensors = sim, data, task, tensors
        self._known: dict[tuple[Hashable, ...], Any] = {}
        self._waiting: dict[tuple[Hashable, ...], Any] = {}
        self._gradients: Gradients | None = None
        self.block_roundings: dict[Any, Any] = {}  # a cache of blockwise quantization results
        self.underivable: set[str] = set()  # the operators that block those layers' gradients

    @cached_property
    def task(self) -> Task:
        return self._task()

    @cached_property
    def shapes(self) -> Shapes:
        """The shape of every value, for one sample, or for one batch if its size is fixed."""
        return shapes_of(self.sim, replace(self.data, indices=self._copies[0][:1]).first())

    @cached_property
    def costs(self) -> Costs:
        return Costs(self.sim, self.shapes)

    @cached_property
    def parts(self) -> list[Data]:
        """The four parts, in batches small enough to keep all their values for the backward
        pass."""
        size = _VALUES_AT_ONCE // max(sum(map(math.prod, self.shapes.values())), 1)
        size = self.sim.fixed_batch_size or max(min(size, self.data.batch_size), 1)
        # Samples go to the two halves in turn, so two samples are enough for both. Copies of a
        # sample stay together, so that nothing is checked on a sample that it was fitted to.
        dealt = (chain.from_iterable(self._copies[n::4]) for n in (0, 2, 1, 3))
        return [Data(self.data.source, list(indices), size) for indices in dealt]

    def gradients(self) -> Gradients:
        """The gradients. The first call makes a pass, which serves the waiting requests too."""
        if self._gradients is None:
            sim = self.sim
            # Quantizes more outputs.
            static = Recipe().edited(activations={"arithmetic": "integer"})
            recipes = [static] * sim.support.dynamic_linears + [Recipe()]
            tensors = self._tensors or [it for r in recipes for it in make_plan(sim, r).activations]
            few = replace(self.parts[0], indices=[it[0] for it in self._copies[:_TO_SIZE_OUTPUTS]])
            gradients = Gradients(sim, tensors, self.task, list(few), self.data.samples)
            self._pass(gradients)
            self._gradients = gradients
        return self._gradients

    def request(
        self, name: Name, collector: Callable[..., AnyCollector], *arguments: Hashable
    ) -> AnyCollector:
        """Returns `collector(*arguments)`, which will have seen the value `name` after the next
        `gather`."""
        key = name, collector, *arguments
        if key not in self._known and key not in self._waiting:
            self._waiting[key] = collector(*arguments)
        return self._known[key] if key in self._known else self._waiting[key]

    def request_input(self, op: Op, collector: Callable[[Product], AnyCollector]) -> AnyCollector:
        """Like `request`, for the input of a conv or a linear."""
        return self.request(self.sim.input_of(op), collector, op.as_product)

    def gather(self) -> None:
        """One pass, as far into the model as the waiting requests reach."""
        if self._waiting:
            self._pass(None)

    @cached_property
    def _copies(self) -> list[list[int]]:
        """The indices of each distinct sample, in the order of their content."""
        found = defaultdict(list)
        for digest, index in sorted(zip(self.data.digests, self.data.indices, strict=True)):
            found[digest].append(index)
        return list(found.values())

    @contextmanager
    def _leaving_nothing(self) -> Iterator[None]:
        """Turns oneDNN off, since it caches a conv kernel for every shape, which takes gigabytes
        over clips of many lengths. It stays on for depthwise convs, which are slow without it."""
        before = torch.backends.mkldnn.enabled
        groups = (op.as_product.groups for op in self.sim.products)
        torch.backends.mkldnn.enabled = before and max(groups, default=0) > _FEW_GROUPS  # type: ignore[assignment]
        try:
            with keeping_freed_blocks():  # which frees the blocks on exit
                yield
        finally:
            torch.backends.mkldnn.enabled = before

    @keeping_freed_blocks()
    def _pass(self, gradients: Gradients | None) -> None:
        waiting, self._waiting = self._waiting, {}
        by_name = defaultdict(list)
        for (name, *_), collector in waiting.items():
            by_name[name].append(collector)
        done = 0
        for number, batch in ((n, batch) for n, part in enumerate(self.parts) for batch in part):
            progress.announce("calibrating", done, self.data.samples)
            share, done = len(batch) / self.data.samples, done + len(batch)
            viewers = {n: partial(_add, own, share, number == 3) for n, own in by_name.items()}
            with self._leaving_nothing() if any(self.data.varying_axes) else nullcontext():
                if gradients:
                    gradients.run(batch, number // 2, viewers)
                else:
                    show(self.sim, batch, viewers)
        progress.announce("calibrating", done, self.data.samples)
        self._known |= waiting


def _add(collectors: Sequence[Collector], share: float, is_held: bool, value: Tensor) -> None:
    """Feeds the collectors. One with a `hold` method gets the last quarter of the samples through
    that, as held-out data."""
    for collector in collectors if value.numel() else ():
        add = getattr(collector, "hold", collector.add) if is_held else collector.add
        add(value.float(), share)


class Range:
    """The minimum and maximum of a tensor, or of each channel along `axis`, always including zero.

    Masks may hold infinities, so infinities and NaN are skipped, and are not in the `count`.
    """

    def __init__(self, axis: int | None) -> None:
        self.axis, self.count = axis, 0
        self.low = self.high = torch.zeros(())

    def add(self, value: Tensor, share: float) -> None:
        if self.axis is not None:
            value = value.reshape(-1, *value.shape[self.axis :])
            if self.low.shape not in ((), value.shape[1:2]):  # its length varies: not channels
                self.axis, self.low, self.high = None, self.low.min(), self.high.max()
        others = [] if self.axis is None else [0, *range(2, value.ndim)]
        low, high, count = value.amin(others), value.amax(others), value.numel()
        if not (high - low).isfinite().all():
            count, value = int(value.isfinite().sum()), value.nan_to_num(0, 0, 0)
            low, high = value.amin(others), value.amax(others)
        self.low, self.high = self.low.minimum(low), self.high.maximum(high)
        self.count += count


class MeanPatch:
    """The mean input patch of a conv or a linear. A patch is the values that one output reads."""

    def __init__(self, product: Product) -> None:
        self._product, self._count = product, 0
        self._sum = torch.zeros((), dtype=torch.float64)
        self._inputs, self._waiting = torch.zeros(0), 0  # the sum and count of pending inputs

    def add(self, value: Tensor, share: float) -> None:
        value = value.reshape(-1, *value.shape[self._product.channel_axis :])
        summed = value.sum(0, keepdim=True)
        if not math.isfinite(summed.sum()):
            summed = value.nan_to_num(0, 0, 0).sum(0, keepdim=True)
        if summed.shape != self._inputs.shape:
            self._cut_into_patches()
        self._inputs = summed.add_(self._inputs) if self._waiting else summed
        self._waiting += len(value)

    @property
    def mean(self) -> Tensor | None:
        """The mean as (groups, values of a patch). None for a layer that got no values."""
        self._cut_into_patches()
        if not self._count:
            return None
        return (self._sum / self._count).float().reshape(self._product.groups, -1)

    def _cut_into_patches(self) -> None:
        if self._waiting:
            windows, leading = self._product.windows(self._inputs), 1 + len(self._product.kernel)
            self._sum = self._sum + windows.sum(list(range(leading))).double()
            self._count += math.prod(windows.shape[:leading]) * self._waiting
        self._inputs, self._waiting = torch.zeros(0), 0


class PatchMoments:
    """The second moments of a layer's input patches, from an evenly spaced subset of them."""

    def __init__(self, product: Product) -> None:
        self.patches = 0
        self.roundings: dict[Hashable, Tensor] = {}  # a cache of GPTQ's results
        self.held: list[Tensor] = []  # patches that are not in the moments
        self._product, self._seen, self._strides = product, 0, dict[int, int]()
        self._sum = torch.zeros(())
        self._products: list[Tensor] = []

    def hold(self, value: Tensor, share: float) -> None:
        self.held.append(self._drawn(value, share, _HELD_PATCHES * 4))

    def _drawn(self, value: Tensor, share: float, in_all: int) -> Tensor:
        """This batch's part of the subset, as (groups, patches, values of a patch)."""
        windows, leading = self._product.windows(value), 1 + len(self._product.kernel)
        count = math.prod(windows.shape[:leading])
        stride = self._strides.setdefault(in_all, prime_from(round(count / share) // in_all))
        # The count continues across batches, so that the batch size does not change the subset.
        drawn = torch.arange(count)[-self._seen % stride :: stride]
        self._seen += count
        rows = windows[torch.unravel_index(drawn, windows.shape[:leading])].nan_to_num_(0, 0, 0)
        return rows.flatten(1).unflatten(1, (self._product.groups, -1)).transpose(0, 1)

    def add(self, value: Tensor, share: float) -> None:
        product = self._product
        size = value.shape[product.channel_axis] // product.groups * math.prod(product.kernel)
        wanted = min(max(_PATCHES_EACH * size, _FEWEST_PATCHES), _MOST_PATCHES)
        rows = self._drawn(value, share, wanted)
        if not rows.shape[1]:
            return
        for number, block in enumerate(rows.tensor_split(math.ceil(rows.shape[2] / _BLOCK), 2)):
            if number == len(self._products):
                self._products.append(block.mT @ block)
            else:
                self._products[number].baddbmm_(block.mT, block)
        self.patches, self._sum = self.patches + rows.shape[1], self._sum + rows.sum(1)

    def blocks(self, centred: bool) -> Iterator[tuple[slice, Tensor]]:
        """For each block of a patch: its slice, and its moments as (groups, n, n)."""
        start = 0
        for products in self._products:
            place = slice(start, start := start + products.shape[1])
            mean = self._sum[:, place, None] / self.patches
            yield place, products / self.patches - centred * mean * mean.mT
