"""Compares one candidate model with its reference, layer by layer and batch by batch."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from pipeline.analysis.comparison.pairing import Pair, pair_layers
from pipeline.analysis.comparison.tensor_errors import TensorErrors
from pipeline.analysis.on_purpose import gate_bounds
from pipeline.analysis.passes import Runs
from pipeline.core.results import Row
from pipeline.data.batch import Data
from pipeline.metrics.error_sums import ErrorSums, ExtraMetrics, shaped_like
from pipeline.models.base import Model, Trace
from pipeline.models.layer_graph import Kind, LayerGraph, Tap
from pipeline.models.rescaling import Units
from pipeline.tasks.base import Task
from pipeline.tasks.evidence import Outputs

_ONE_STEP = 1.01  # with room for float32's own rounding
# An estimate replays one batch in `_STRIDE`, or more if that covers too few samples or values.
_STRIDE, _LEAST_SAMPLES, _LEAST_VALUES = 8, 16, 1 << 25


@dataclass(frozen=True)
class Side:
    name: str
    model: Model
    layer_graph: LayerGraph
    saturated: frozenset[str] = frozenset()  # the layers whose real kernels overflow


@dataclass(frozen=True)
class Run:
    """One model's tensors for one batch."""

    tapped: Trace
    outputs: dict[str, Tensor]  # from a run without taps


@dataclass(frozen=True)
class Method:
    extras: ExtraMetrics
    channel_axis: int | None
    local: bool
    estimates: bool  # whether the local figures come from only some of the batches
    task: Task | None = None  # decides which outputs count, and pairs their rows


class Comparison:
    """The errors of one candidate against its reference.

    A layer's own error comes from a replay: the reference runs again with each layer's output
    replaced by the candidate's, so that every layer gets the candidate's input.
    """

    def __init__(self, reference: Side, candidate: Side, method: Method, data: Data) -> None:
        self.reference, self.candidate, self._data = reference, candidate, data
        self._task = method.task
        graph, names = reference.layer_graph, (reference.model.name_map, candidate.model.name_map)
        self.pairing = pair_layers(graph, candidate.layer_graph, names)

        task = method.task or Task()
        self.by_products = task.unused

        def errors(own_axis: int, scale: float | None, outputs: list[str]) -> TensorErrors:
            axis = own_axis if method.channel_axis is None else method.channel_axis
            judged = [path for path in outputs if path not in task.unused]
            has_channels = any(task.channel_axis(graph, path) is not None for path in judged)
            return TensorErrors(method.extras, axis, scale, bool(judged), has_channels)

        axes, written = graph.channel_axes(), defaultdict(list)
        for path, key in graph.output_writers.items():
            written[graph.before_moves(key).key].append(path)
        self.layers = {
            pair: errors(axes[pair.reference.key], pair.scale, written[pair.reference.key])
            for pair in self.pairing.pairs
        }
        self.outputs = {
            path: errors(graph.output_channel_axis(path), scale, [path])
            for path, scale in candidate.layer_graph.output_scales.items()
            if path in graph.output_scales
        }
        ours, theirs = reference.model.provenance, candidate.model.provenance
        self.same_quantization = (
            bool(ours.quantization_id) and ours.quantization_id == theirs.quantization_id
        )
        self._handovers = self.pairing.quantized_handovers if self.same_quantization else []
        steps = candidate.layer_graph.steps
        rounded = {
            Tap(*key, p) for key in steps for p, it in steps[key].outputs.items() if it.scale
        }
        self.reads_floats = {
            pair.members[-1].layer
            for pair in self.layers
            if (step := steps[pair.candidate.key]).parameters.weight and {*step.reads} - rounded
        }
        # An ExecuTorch program has a dynamic range for each row, and its graph has one for the
        # whole tensor, so these layers may differ by more than rounding.
        self.ranged_apart: set[str] = set()
        if (reference.model.source_graph() is None) != (candidate.model.source_graph() is None):
            for tap in (q.tap for q in reference.model.quantizers(data.first()) if q.dynamic):
                near = [graph.steps[tap.key], *graph.readers(graph.steps[tap.key])] if tap else []
                self.ranged_apart |= {step.key.layer for step in near}
        units = Units(ours.rescalings, theirs.rescalings)
        scaled = ((pair, units.of_layer(pair.members[-1].key)) for pair in self.layers)
        # Equalised layers are compared at the candidate's scale, so that errors in steps are valid.
        self._factors = {pair: factors for pair, factors in scaled if factors is not None}
        self._gate_bounds = gate_bounds(theirs)

        self.weights_moved = ours.tuned_weights_id != theirs.tuned_weights_id
        self.replayer = reference.model if method.local else None
        replayed = self.pairing.pairs
        if method.local and self.weights_moved:
            self.replayer = candidate.model.qat_weights() if theirs.tuned_weights_id else None
            if self.replayer is not None:
                own = self.replayer.layer_graph(data.first())
                replayed = pair_layers(own, candidate.layer_graph, (names[1],) * 2).pairs
        by_candidate = {pair.candidate: pair.reference for pair in replayed}
        self._replay_taps = {
            pair: by_candidate[pair.candidate]
            for pair in self.layers
            if pair.candidate in by_candidate
        }
        self._replays_itself = self.replayer is reference.model and (
            reference.model.computes_as(candidate.model) and not any(names)
        )
        self._stride = 0 if method.estimates else 1  # 0 until the first batch shows its size

    @property
    def tapped(self) -> list[Pair]:
        return [*self.layers, *self._handovers]

    @property
    def is_estimate(self) -> bool:
        return self.replayer is not None and self._stride > 1

    def add(self, runs: Runs, reference: Run, candidate: Run) -> dict[Tap, Tensor] | None:
        """Adds one batch. If it is to be replayed, returns the layer outputs that `replay` must
        force, so that the caller can free the reference's tensors first."""
        ours, theirs = reference.tapped.layers, candidate.tapped.layers
        forced: dict[Tap, Tensor] = {}
        known: dict[tuple[int, int], ErrorSums] = {}  # reused by an Identity, whose tensors repeat
        for pair, errors in self.layers.items():
            if pair.reference not in ours or pair.candidate not in theirs:
                continue
            expected = ours[pair.reference]
            value = _unflattened(pair, theirs[pair.candidate], expected)
            identity = id(expected), id(theirs[pair.candidate])
            sides = self._through_gate(pair, self._rescaled(pair, expected), value)
            errors.add(*sides, runs, known.get(identity))
            if not errors.obstacle:
                known[identity] = errors.latest
                if pair in self._replay_taps:
                    forced[self._replay_taps[pair]] = value
        wanted, found = self._paired(reference.outputs, candidate.outputs, runs)
        for path, errors in self.outputs.items():
            if path in wanted and path in found:  # a model that exits early gives fewer outputs
                errors.add(wanted[path], found[path], runs)
                errors.add_parts(wanted[path], found[path], runs)
        self._stride = self._stride or _stride(self._data, runs, theirs)
        if self.replayer is None or runs.number % self._stride:
            return None
        for pair, tap in self._replay_taps.items():
            # A QAT model's float copy needs no rescaling.
            if tap in forced and not self.weights_moved:
                value = shaped_like(forced[tap], ours[tap])
                forced[tap] = value / self._factors[pair] if pair in self._factors else value
        return forced | dict(self._rounded_alike(ours, theirs))

    def replay(self, runs: Runs, forced: dict[Tap, Tensor], candidate: Trace) -> None:
        assert self.replayer is not None
        if self._replays_itself:
            replay = candidate
        else:
            replay = self.replayer.trace(runs.batch, self._replay_taps.values(), forced)
        for pair, tap in self._replay_taps.items():
            if pair.candidate in candidate.layers and tap in replay.layers:
                replayed = replay.layers[tap]
                replayed = replayed if self.weights_moved else self._rescaled(pair, replayed)
                value = _unflattened(pair, candidate.layers[pair.candidate], replayed)
                self.layers[pair].add_local(*self._through_gate(pair, replayed, value), runs)
                self.layers[pair].add_parts(replayed, value, runs)
        wanted, found = self._paired(replay.outputs, candidate.outputs, runs)
        for path in self.outputs.keys() & wanted.keys() & found.keys():
            self.outputs[path].add_local(wanted[path], found[path], runs)

    def repeats(self, other: Comparison) -> bool:
        """Whether `other` would give identical figures, as a model and its converted form do."""
        return (
            self.reference is other.reference
            and self.candidate.model.computes_as(other.candidate.model)
            and (self.tapped, self._replay_taps) == (other.tapped, other._replay_taps)
            and (self.replayer is None) == (other.replayer is None)
        )

    def copy_figures(self, other: Comparison) -> None:
        self.layers, self.outputs, self._stride = other.layers, other.outputs, other._stride

    def rows(self) -> Iterator[tuple[TensorErrors, Row]]:
        """The rows of the layers, followed by those of the outputs."""
        names = {"model": self.candidate.name, "reference": self.reference.name}
        for pair, errors in self.layers.items():
            identity = {
                "layer": pair.members[-1].layer,
                "covers": [member.layer for member in pair.members],
                "call": pair.members[-1].call,
                "output": pair.output,
                "type": "+".join(member.type for member in pair.members),
            }
            yield errors, names | identity | errors.figures() | {"source": pair.source}
        for path, errors in self.outputs.items():
            yield errors, names | {"output": path} | errors.figures()

    def is_by_product(self, row: Row) -> bool:
        """Whether the row is an output that the task does not use. It is listed, but raises
        nothing."""
        return "layer" not in row and row["output"] in self.by_products

    def _paired(self, expected: Outputs, found: Outputs, runs: Runs) -> tuple[Outputs, Outputs]:
        if self._task is None or not expected.keys() & found.keys() >= {*self._task.paths}:
            return expected, found
        return self._task.paired(expected, found, runs.batch)

    def _rescaled(self, pair: Pair, tensor: Tensor) -> Tensor:
        return tensor * self._factors[pair] if pair in self._factors else tensor

    def _through_gate(self, pair: Pair, ours: Tensor, theirs: Tensor) -> tuple[Tensor, Tensor]:
        if (bounds := self._gate_bounds.get(pair.candidate.key)) is None:
            return ours, theirs
        return ours.clamp(*bounds), theirs.clamp(*bounds)

    def _rounded_alike(
        self, ours: dict[Tap, Tensor], theirs: dict[Tap, Tensor]
    ) -> Iterator[tuple[Tap, Tensor]]:
        """The candidate's quantized inputs, for the replay to use.

        Runtimes break ties differently when they quantize an input, and an 8-bit image can consist
        entirely of ties. That difference is not the first layer's error.
        """
        for pair in self._handovers:
            if pair.reference in ours and pair.candidate in theirs:
                gap = float((ours[pair.reference] - theirs[pair.candidate]).abs().max())
                if gap <= _ONE_STEP * (pair.scale or 0):
                    yield pair.reference, theirs[pair.candidate]


def _stride(data: Data, first: Runs, layers: dict[Tap, Tensor]) -> int:
    values = max(sum(tensor.numel() for tensor in layers.values()), 1)
    batches = math.ceil(max(_LEAST_SAMPLES / len(first.batch), _LEAST_VALUES / values, 2))
    return max(min(len(data.batches) // batches, _STRIDE), 1)


def _unflattened(pair: Pair, tensor: Tensor, other: Tensor) -> Tensor:
    """Reshapes a tensor to match the other model's, where only the layout differs.

    Graph optimisers run a linear layer on flattened axes. And one form may look up position
    embeddings for each sample, where another does so once for the batch.

    And one form may look positions up for each sample, where another does so once for all.
    """
    if tensor.ndim > 2 and tensor.shape[1:] == other.shape[1:] and len(tensor) != len(other):
        is_common = 1 in (len(tensor), len(other)) and bool((tensor == tensor[:1]).all())
        return tensor[:1].expand_as(other) if is_common else tensor
    is_linear = pair.members[0].kind is Kind.LINEAR or tensor.shape[-1:] == other.shape[-1:]
    is_flattened = is_linear and tensor.ndim != other.ndim and tensor.numel() == other.numel()
    return tensor.reshape(other.shape) if is_flattened else tensor
