"""Backpropagation through a simulator, one block of layers at a time.

A forward pass saves the values between the blocks to disk. Each block then runs again, from the
last to the first, so memory holds the activations and the statistics of only one block.
"""

from __future__ import annotations

from collections import ChainMap, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import accumulate, pairwise
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipeline.core import progress, scratch
from pipeline.data.batch import Batch
from pipeline.models.exported import Filling
from pipeline.quantize.blocks import ROWS_AT_ONCE
from pipeline.quantize.costs import Shapes
from pipeline.quantize.simulator.parts import Name, Op, QuantSim, is_float
from pipeline.quantize.simulator.runs import Run, run_ops
from pipeline.tasks.base import Task

_LAYERS_IN_A_BLOCK = 7  # of average size, as in a Llama


class Signal(NamedTuple):
    """One layer's inputs and output gradients, with a row for each token or position."""

    inputs: Tensor  # for an embedding, the indices
    gradients: Tensor  # of the task's probe, at the layer's output

    def at_weights(self, rows: int) -> Iterator[tuple[slice | Tensor, Tensor]]:
        """The gradient of a weight matrix with this many rows, a few rows at a time.

        A row's error affects every token, so its effects are summed before they are squared. Rows
        are quantized independently, so leaving out their cross terms is unbiased and less noisy.
        """
        inputs, gradients = self
        if inputs.is_floating_point():
            for part in (slice(n, n + ROWS_AT_ONCE) for n in range(0, rows, ROWS_AT_ONCE)):
                yield part, gradients[:, part].T @ inputs
        else:
            used, places = inputs.remainder(rows).unique(return_inverse=True)
            sums = gradients.new_zeros(len(used), gradients.shape[1])
            yield used, sums.index_add_(0, places, gradients)


class Block(NamedTuple):
    layers: list[Op]
    signals: Callable[[int], dict[Op, Signal]]  # for the batch with that number


class Sweep:
    """Yields the blocks, last first, and only once. `layers` are the linears and embeddings whose
    signals are wanted."""

    def __init__(
        self,
        sim: QuantSim,
        layers: Collection[Op],
        batches: Sequence[Batch],
        task: Task,
        shapes: Shapes,
        activity: str,
    ) -> None:
        self._sim, self._layers, self._batches, self._task = sim, set(layers), batches, task
        self._parts, self._activity = _cut(sim, shapes), activity
        # Each batch's probe total, set by the first block yielded.
        self.totals: dict[int, float] = {}
        self.underivable: set[str] = set()  # operators that block the gradient
        counted = {name for path, name in sim.outputs.items() if path in task.counted}
        self._counted = counted or set(sim.outputs.values())
        self._moved = {op.writes[0] for op in layers}  # the values that their errors reach
        for op in (op for op in sim.ops if not op.reads_shape_only):
            self._moved.update(() if self._moved.isdisjoint(op.reads) else op.writes)
        # For each batch and value, the gradient from each later block that reads it.
        self._gradients: dict[tuple[int, Name], dict[int, Tensor]] = defaultdict(dict)
        self._reads = [self._given_to(ops) for ops in self._parts]
        self._files: dict[tuple[int, Name], Path] = {}

    def __iter__(self) -> Iterator[Block]:
        with scratch.folder() as folder:
            self._forward(Path(folder))
            backwards = range(len(self._parts))[::-1]
            for part in progress.track(backwards, self._activity, len(backwards)):
                ops, left = self._parts[part], set(range(len(self._batches)))

                def signals(
                    number: int, part: int = part, left: set[int] = left
                ) -> dict[Op, Signal]:
                    left.discard(number)
                    return self._backward(part, number)

                if layers := [op for op in ops if op in self._layers]:
                    yield Block(layers, signals)
                for number in sorted(left):
                    self._backward(part, number)
                for key in ((n, it) for n in self.totals for op in ops for it in op.writes):
                    self._gradients.pop(key, None)

    def _given_to(self, ops: Sequence[Op]) -> list[Name]:
        """The values that a block reads from earlier ones. The last block gets the model's outputs
        too."""
        ends = self._sim.outputs.values() if ops[-1] is self._sim.ops[-1] else ()
        made = {name for op in ops for name in op.writes}
        reads = dict.fromkeys([*(name for op in ops for name in op.reads), *ends])
        return [name for name in reads if name not in made and name not in self._sim.constants]

    @torch.no_grad()
    def _forward(self, folder: Path) -> None:
        sim, wanted = self._sim, {name for names in self._reads for name in names}
        last = [name for op in sim.ops for name in op.writes if name in wanted][-1:]
        count = len(self._batches)
        for number in progress.track(range(count), "running the float model", count):

            def watch(name: Name, value: Any, number: int = number) -> Any:
                if name in wanted:
                    self._files[number, name] = folder / str(len(self._files))
                    torch.save(value, self._files[number, name])
                return value

            Run(sim, self._batches[number], keep=last, watch=watch, partial=True)

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _backward(self, part: int, number: int) -> dict[Op, Signal]:
        sim, ops = self._sim, self._parts[part]
        layers = [op for op in ops if op in self._layers]
        given = {  # safe to unpickle: `_forward` wrote these files
            name: torch.load(self._files[number, name], weights_only=False)
            for name in self._reads[part]
        }
        starts = [name for name, it in given.items() if name in self._moved and is_float(it)]
        for name in starts:
            given[name].requires_grad_()
        results = [op.writes[0] for op in layers]

        def watch(name: Name, value: Any) -> Any:
            if name not in self._moved or getattr(value, "requires_grad", False):
                return value
            matters = name in self._counted or (is_float(value) and sim.readers[name])
            if matters and name not in results:
                self.underivable.add(sim.writers[name].node_name or sim.writers[name].type)
            return value.detach().requires_grad_() if is_float(value) else value

        ends = [name for op in ops for name in op.writes if self._gradients.get((number, name))]
        sources = [sim.input_of(op) if op.operands else op.reads[1] for op in layers]
        values = ChainMap(given, sim.constants)
        run_ops(ops, values, {}, {*ends, *sources, *results, *sim.outputs.values()}, watch)
        seeds: list[Any] = [sum(self._gradients[number, name].values()) for name in ends]
        roots = [values[name] for name in ends]
        if part == len(self._parts) - 1:
            batch, draw = self._batches[number], torch.Generator().manual_seed(number)
            cut = Filling.of(batch, sim.fixed_batch_size).cut_output
            outputs = {path: cut(path, values[name]) for path, name in sim.outputs.items()}
            root, self.totals[number] = self._task.probe(outputs, batch, draw)
            roots, seeds = [root] * root.requires_grad, [None] * root.requires_grad
        wanted = [values[name] for name in (*starts, *results)]
        found: Any = [None] * len(wanted)
        if roots and wanted:
            found = torch.autograd.grad(roots, wanted, seeds, allow_unused=True)
        found = [
            torch.zeros_like(v) if g is None else g for v, g in zip(wanted, found, strict=True)
        ]
        for name, gradient in zip(starts, found, strict=False):
            self._gradients[number, name][part] = gradient
        signals = {}
        for op, source, gradient in zip(layers, sources, found[len(starts) :], strict=True):
            inputs = values[source].detach()
            inputs = inputs.reshape(-1, inputs.shape[-1]) if op.operands else inputs.flatten()
            signals[op] = Signal(inputs, gradient.reshape(-1, gradient.shape[-1]))
        return signals


def _cut(sim: QuantSim, shapes: Shapes) -> list[list[Op]]:
    """Cuts the ops into blocks where the fewest values cross, as between a transformer's blocks."""
    last_read = {name: at for at, op in enumerate(sim.ops) for name in op.reads}
    changes = [0] * (len(sim.ops) + 1)
    for at, name in ((at, name) for at, op in enumerate(sim.ops) for name in op.writes):
        size = prod(shapes.get(name, (0,)))
        changes[at + 1] += size
        changes[last_read.get(name, at) + 1] -= size
    crossing = list(accumulate(changes))
    sizes = [sim.constants[sim.weight_of(op)].numel() if op.operands else 0 for op in sim.ops]
    before, usual = [0, *accumulate(sizes)], sum(sizes) / max(sum(map(bool, sizes)), 1)
    least, cuts = usual * _LAYERS_IN_A_BLOCK / 2, [len(sim.ops)]
    while far := [at for at in range(cuts[-1] - 1, 0, -1) if before[cuts[-1]] - before[at] > least]:
        near = (at for at in far if before[far[0]] - before[at] <= least)
        cuts.append(min(near, key=crossing.__getitem__))
    return [sim.ops[start:end] for start, end in pairwise([0, *cuts[::-1]])]
