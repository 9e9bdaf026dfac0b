"""How much the model's outputs depend on each value, from one backward pass for each sample.

The outputs are dotted with random signs, so on average a squared gradient is the sum of the squared
gradients of all outputs. Each output is normalised by its variance and not its size, so logits that
all lie near -7 do not count for more. Labels are not used.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from pipeline.data.batch import Batch
from pipeline.metrics.balance import Balance, weighted
from pipeline.metrics.padding import Padding
from pipeline.quantize.histograms import Histogram, by_channel, drawn
from pipeline.quantize.plan import QuantizedTensor
from pipeline.quantize.simulator.parts import Name, Op, QuantSim, is_float
from pipeline.quantize.simulator.runs import Run
from pipeline.tasks.base import Task

# A floor on an output's variance, since the samples may all be of one class.
_LEAST_VARIATION = 1 / 64
# These have zero gradient, which hides any error.
_STEPS = "Round", "Floor", "Ceil", "Trunc", "Sign"


class Gradients:
    """Gathers gradients at `tensors`, which are all that may be quantized. The few `batches` are
    used to normalise the outputs."""

    def __init__(
        self,
        sim: QuantSim,
        tensors: Iterable[QuantizedTensor],
        task: Task,
        batches: Sequence[Batch],
        samples: int,
    ) -> None:
        self._sim, self._task, self._samples = sim, task, samples
        self.histograms: dict[Name, Histogram] = {}
        self.energies: dict[Op, Tensor] = {}  # of the gradient at each output channel of a layer
        # For a value that is quantized only for these ops.
        self._readers: dict[Name, tuple[Op, ...]] = {}
        for tensor in tensors:
            self.histograms[tensor.name] = Histogram(tensor.axis, samples)
            if not tensor.by_writer and not tensor.switches:
                self._readers[tensor.name] = tensor.consumers
            for name in tensor.carriers:
                own = next((op.product for op in sim.readers[name] if op.product), None)
                self.histograms[name] = Histogram(own.channel_axis if own else None, samples)
        self._layers = {op.writes[0]: op for op in sim.products}
        self._generator = torch.Generator().manual_seed(0)
        self._paths = list(sim.outputs) if len(sim.outputs) == 1 else task.counted
        self._ends = self._unreached_ends(batches[0])
        self._size_up(batches)

    @cached_property
    def signal(self) -> float:
        """The outputs' normalised energy, to which noise is relative. Valid only after the pass."""
        found = [own.energy / self._energies[path] for path, own in self._seen.items()]
        return sum(found) / len(found) if any(found) else 1.0

    def run(self, batch: Batch, half: int, viewers: Mapping[Name, Callable[[Any], None]]) -> None:
        """Runs one batch forward and backward. Each viewer is called with its value on the way."""
        views: dict[Name, Tensor] = {}

        def watch(name: Name, value: Any) -> Any:
            if name in viewers:
                viewers[name](value.detach())
            value = self._tracked(name, value)
            if name in self._layers and _has_gradient(value):
                value.register_hook(partial(self._add_energy, self._layers[name]))
            if name in self.histograms and _has_gradient(value):
                own = views.setdefault(name, value.view_as(value)) if name in readers else value
                own.register_hook(partial(self.histograms[name].add, value.detach(), half=half))
            return value

        readers, changes = self._readers, dict[Name, Op]()
        for name, op in ((name, op) for name, own in readers.items() for op in own):
            changes[op.writes[0]] = changes.get(op.writes[0], op).with_input(
                name, partial(views.get, name)
            )
        with torch.inference_mode(False), torch.enable_grad():
            run = Run(self._sim, batch, changes, keep=self._ends.values(), watch=watch)
            total: Any = 0
            for path, output in self._outputs(run, batch).items():
                if path in self._energies:
                    output = weighted(output, self._balances[path].weights(path, output, batch))
                    self._seen[path].add(output, batch)
                    signs = torch.randint(2, output.shape, generator=self._generator) * 2 - 1
                    total = total + (output * signs).sum() / self._energies[path] ** 0.5
            # Values before an operator without a derivative get no gradients.
            with suppress(RuntimeError, NotImplementedError):
                torch.autograd.backward([total] if _has_gradient(total) else [])

    def _tracked(self, name: Name, value: Any) -> Any:
        is_wanted = name in self.histograms or name in self._layers
        if is_wanted and is_float(value) and not value.requires_grad:
            return value.detach().requires_grad_()
        return value

    def _add_energy(self, op: Op, gradient: Tensor) -> None:
        rows, stride = drawn(gradient, op.as_product.channel_axis, self._samples)
        energy = stride * rows.square().sum(0).nan_to_num(0, 0, 0)
        self.energies[op] = self.energies.get(op, 0) + energy

    def _outputs(self, run: Run, batch: Batch) -> dict[str, Tensor]:
        outputs = run.outputs
        if self._paths == self._task.counted:
            own = {path: it.detach() for path, it in outputs.items()}
            outputs = dict(self._task.ranked_outputs(outputs, own, batch))
        found = {path: outputs[path] for path in self._paths if path in outputs}
        found |= {path: run.values[name] for path, name in self._ends.items()}
        return {path: it for path, it in found.items() if is_float(it) and it.numel()}

    def _unreached_ends(self, batch: Batch) -> dict[str, Name]:
        """The values to treat as outputs because no gradient reaches them from the real ones. They
        lie before an argmax or an unknown operator, or are outputs that the task does not score."""
        sim, live = self._sim, set[Name]()

        def watch(name: Name, value: Any) -> Any:
            if _has_gradient(value) and value.grad_fn and value.grad_fn.name().startswith(_STEPS):
                value = value.detach()
            if _has_gradient(value := self._tracked(name, value)):
                live.add(name)
                if value.is_leaf:
                    starts.add(name)
            return value

        starts: set[Name] = set()
        with torch.inference_mode(False), torch.enable_grad():
            Run(sim, batch.resized(1), watch=watch)
        reached = {sim.outputs[path] for path in self._paths} & live
        ends = [name for name in sim.outputs.values() if name in live]
        found: list[Name] = []
        for op in reversed(sim.ops):
            for name in (n for n in op.writes if n in ends and n not in reached):
                found.append(name)
                reached.add(name)
            if (live - starts).isdisjoint(op.writes):
                ends += [] if op.reads_shape_only else [n for n in op.reads if n in live]
            elif not reached.isdisjoint(op.writes):
                reached.update(live.intersection(op.reads))
        return {f"end {number}": name for number, name in enumerate(found)}

    @torch.no_grad()
    def _size_up(self, batches: Sequence[Batch]) -> None:
        task, keep = self._task, self._ends.values()
        outputs = [self._outputs(Run(self._sim, batch, keep=keep), batch) for batch in batches]
        graph = task.evidence.model.layer_graph(task.evidence.batch)
        axes = {p: task.ranked_axis(graph, p) if p in task.counted else None for p in outputs[0]}
        self._balances = {path: Balance({path: axis}) for path, axis in axes.items()}
        self._energies = {}
        for path, balance in self._balances.items():
            seen = _Variation(axes[path])
            pairs = [(b, own[path]) for b, own in zip(batches, outputs, strict=True) if path in own]
            for batch, output in pairs:
                balance.add(batch, {path: output})
            for batch, output in pairs:
                seen.add(weighted(output, balance.weights(path, output, batch)), batch)
            if seen.energy > 0:
                self._energies[path] = seen.energy
        self._seen = {path: _Variation(axes[path]) for path in self._energies}


class _Variation:
    """The energy of an output around the mean of each channel."""

    def __init__(self, axis: int | None) -> None:
        self._axis, self._squares = axis, 0.0
        self._sums: dict[int, Any] = defaultdict(int)  # keyed by the channel count, which may vary
        self._rows: dict[int, int] = defaultdict(int)

    def add(self, output: Tensor, batch: Batch) -> None:
        output = Padding(batch).dropped(output.detach()).double()
        axis = self._axis if self._axis is None or self._axis < 0 else self._axis - output.ndim
        rows = by_channel(output, axis if output.ndim > 1 else None)
        self._squares += float(rows.square().sum())
        self._sums[rows.shape[1]] += rows.sum(0)
        self._rows[rows.shape[1]] += len(rows)

    @property
    def energy(self) -> float:
        of_means = sum(float(own.square().sum()) / self._rows[n] for n, own in self._sums.items())
        return max(self._squares - of_means, _LEAST_VARIATION * self._squares)


def _has_gradient(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and value.numel() > 0
