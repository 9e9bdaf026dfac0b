"""What the float model's tensors hold on the calibration data. All requests share one pass."""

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

_BLOCK = 1152  # values of a patch that are taken together; the cost grows with its cube
# The patches that go into the second moments: so many for each of their values, within bounds.
_PATCHES_EACH, _FEWEST_PATCHES, _MOST_PATCHES = 12, 512, 4096
_HELD_PATCHES = 128
_VALUES_AT_ONCE = 2**26
_FEW_GROUPS = 32
_TO_SIZE_OUTPUTS = 8  # samples


class Collector(Protocol):
    def add(self, value: Tensor, share: float) -> None:
        """Takes one batch's tensor, and must not change it. `share` is that batch's of the data."""


AnyCollector = TypeVar("AnyCollector", bound=Collector)


class Statistics:
    """They are kept, so a request that was made before costs nothing.

    The samples go by in four parts, chosen by their content. `task` weighs the outputs.
    Gradients are gathered at `tensors`, or else at all that a recipe may round.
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
        self.block_roundings: dict[Any, Any] = {}  # a cache for whoever rounds weights in blocks
        self.underivable: set[str] = set()  # the operators at which their gradients were lost

    @cached_property
    def task(self) -> Task:
        return self._task()

    @cached_property
    def shapes(self) -> Shapes:
        """Of every value, for one sample or for a batch whose size is fixed."""
        return shapes_of(self.sim, replace(self.data, indices=self._copies[0][:1]).first())

    @cached_property
    def costs(self) -> Costs:
        return Costs(self.sim, self.shapes)

    @cached_property
    def parts(self) -> list[Data]:
        """In batches that are small enough to keep all their values for the gradients."""
        size = _VALUES_AT_ONCE // max(sum(map(math.prod, self.shapes.values())), 1)
        size = self.sim.fixed_batch_size or max(min(size, self.data.batch_size), 1)
        # Dealt to the two halves in turn, so that two samples are enough for both. Copies of a
        # sample stay together, or it would judge what was fitted to it.
        dealt = (chain.from_iterable(self._copies[n::4]) for n in (0, 2, 1, 3))
        return [Data(self.data.source, list(indices), size) for indices in dealt]

    def gradients(self) -> Gradients:
        """The first call makes a pass, which serves the waiting requests too."""
        if self._gradients is None:
            sim = self.sim
            static = Recipe().edited(activations={"arithmetic": "integer"})  # rounds more outputs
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
        """oneDNN keeps a conv's kernel for every shape, which takes gigabytes over clips of many
        lengths. Only depthwise convs need it for their speed."""
        before = torch.backends.mkldnn.enabled
        groups = (op.as_product.groups for op in self.sim.products)
        torch.backends.mkldnn.enabled = before and max(groups, default=0) > _FEW_GROUPS  # type: ignore[assignment]
        try:
            with keeping_freed_blocks():  # which gives them back at its end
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
    """One that can `hold` gets the last quarter of the samples that way, to check itself on."""
    for collector in collectors if value.numel() else ():
        add = getattr(collector, "hold", collector.add) if is_held else collector.add
        add(value.float(), share)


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
            if self.low.shape not in ((), value.shape[1:2]):  # it varies, so it has no channels
                self.axis, self.low, self.high = None, self.low.min(), self.high.max()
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
        self._inputs, self._waiting = torch.zeros(0), 0  # the sum of the latest, and their number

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
        """As (groups, values of a patch). None for a layer that got no values."""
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
    """The second moments of those patches, from an even draw of them."""

    def __init__(self, product: Product) -> None:
        self.patches = 0
        self.roundings: dict[Hashable, Tensor] = {}  # a cache for whoever rounds weights by them
        self.held: list[Tensor] = []  # patches that are not in the moments
        self._product, self._seen, self._strides = product, 0, dict[int, int]()
        self._sum = torch.zeros(())
        self._products: list[Tensor] = []

    def hold(self, value: Tensor, share: float) -> None:
        self.held.append(self._drawn(value, share, _HELD_PATCHES * 4))

    def _drawn(self, value: Tensor, share: float, in_all: int) -> Tensor:
        """As (groups, patches, values of a patch)."""
        windows, leading = self._product.windows(value), 1 + len(self._product.kernel)
        count = math.prod(windows.shape[:leading])
        stride = self._strides.setdefault(in_all, prime_from(round(count / share) // in_all))
        # Counted on from the batch before, so that the batch size does not change the draw.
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
        """For each block of a patch: its place, and its moments as (groups, n, n)."""
        start = 0
        for products in self._products:
            place = slice(start, start := start + products.shape[1])
            mean = self._sum[:, place, None] / self.patches
            yield place, products / self.patches - centred * mean * mean.mT
