"""Streams one candidate model against its reference, layer by layer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from pipeline.analysis.comparison.pairing import Pair, pair_layers
from pipeline.analysis.ranges.quantizer_fits import before_moves
from pipeline.data.batch import Batch
from pipeline.metrics.error_sums import ChannelSums, ErrorSums, ExtraMetrics, ExtraSums, shaped_like
from pipeline.metrics.output_errors import OutputErrors
from pipeline.metrics.padding import Padding
from pipeline.models.base import Model
from pipeline.models.layer_graph import Kind, LayerGraph, Tap
from pipeline.models.rescaling import Units

_ONE_STEP = 1.01  # with room for float32's own rounding


@dataclass(frozen=True)
class Side:
    name: str
    model: Model
    layer_graph: LayerGraph
    saturated: frozenset[str] = frozenset()  # the layers whose real kernels overflow


@dataclass(frozen=True)
class Run:
    """One model's tensors for one batch. `outputs` come from the model as users run it."""

    layers: dict[Tap, Tensor]
    outputs: dict[str, Tensor]
    tapped_outputs: dict[str, Tensor]


class BatchSums:
    """The sums of a batch's pairs. An Identity has the very tensors of the layer before it."""

    def __init__(self, batch: Batch, indices: Sequence[int]) -> None:
        self.batch, self.indices, self.padding = batch, indices, Padding(batch)
        self._latest: tuple[Tensor, Tensor, ErrorSums] | None = None

    def of(self, reference: Tensor, candidate: Tensor) -> ErrorSums:
        if self._latest and self._latest[0] is reference and self._latest[1] is candidate:
            return self._latest[2]
        sums = ErrorSums()
        sums.add(self.padding.dropped(reference), self.padding.dropped(candidate))
        self._latest = reference, candidate, sums
        return sums


class Measurement:
    """The sums for one pair of tensors.

    Only where a tensor is a model output does each channel and sample count by itself. Inside a
    healthy network, many faint channels round to nothing.
    """

    def __init__(
        self, extras: ExtraMetrics, channel_axis: int, scale: float | None, is_output: bool
    ) -> None:
        self._is_output = is_output
        self.scale = scale
        self.obstacle: str | None = None  # why it could not be measured
        self._extras = extras
        self._channel_axis = channel_axis
        self._start_over()

    def add(self, reference: Tensor, candidate: Tensor, sums: BatchSums) -> None:
        candidate = shaped_like(candidate, reference)
        if reference.shape != candidate.shape:
            self.obstacle = (
                f"the shapes differ: {list(reference.shape)} and {list(candidate.shape)}"
            )
            self._start_over()  # figures over some of the batches would mislead
        if not self.obstacle:
            self.total.merge(sums.of(reference, candidate))
            self.extra.add(reference, candidate, sums.batch)
            self.samples += len(sums.batch)

    def add_parts(self, reference: Tensor | None, candidate: Tensor, sums: BatchSums) -> None:
        """An output is held against the reference's, and the layer that writes it against its
        replay."""
        if self._is_output and not self.obstacle and reference is not None:
            candidate = shaped_like(candidate, reference)
            if reference.shape == candidate.shape:
                self.parts.add(reference, candidate, sums.padding, sums.indices)

    def add_local(self, replayed: Tensor | None, candidate: Tensor, padding: Padding) -> None:
        replayed = None if replayed is None else shaped_like(replayed, candidate)
        if not self.obstacle and replayed is not None and replayed.shape == candidate.shape:
            replayed, candidate = map(padding.dropped, (replayed, candidate))
            self.local.add(replayed, candidate)
            if self.scale:
                self.local_channels.add(replayed, candidate)

    @property
    def reason(self) -> str | None:
        """Why there are no figures."""
        never = None if self.samples else "the two models never give it for the same batch"
        return self.obstacle or never

    @property
    def has_local(self) -> bool:
        return bool(self.local.count or self.local.nonfinite)

    def _start_over(self) -> None:
        self.total, self.local = ErrorSums(), ErrorSums()
        self.extra = ExtraSums(self._extras, self._channel_axis)
        self.local_channels = ChannelSums(self._channel_axis)
        self.parts = OutputErrors(self._channel_axis)
        self.samples = 0


class Comparison:
    """A layer's own error comes from a replay: the reference runs once more, with each layer's
    output replaced by the candidate's, so that every layer gets the candidate's input."""

    def __init__(
        self,
        reference: Side,
        candidate: Side,
        extras: ExtraMetrics,
        local: bool,
        channel_axis: int | None,
        first: Batch,
    ) -> None:
        self.reference, self.candidate = reference, candidate
        names = reference.model.name_map, candidate.model.name_map
        self.pairing = pair_layers(reference.layer_graph, candidate.layer_graph, names)
        axes = reference.layer_graph.channel_axes()

        def measurement(own_axis: int, scale: float | None, is_output: bool) -> Measurement:
            axis = own_axis if channel_axis is None else channel_axis
            return Measurement(extras, axis, scale, is_output)

        layer_graph = reference.layer_graph
        writers = (
            before_moves(layer_graph.steps[key], layer_graph)
            for key in layer_graph.output_writers.values()
        )
        last = {step.key for step in writers if step}
        self.layers = {
            pair: measurement(axes[pair.reference.key], pair.scale, pair.reference.key in last)
            for pair in self.pairing.pairs
        }
        self.outputs = {
            path: measurement(reference.layer_graph.output_channel_axis(path), scale, True)
            for path, scale in candidate.layer_graph.output_scales.items()
            if path in reference.layer_graph.output_scales
        }
        ours, theirs = reference.model.provenance, candidate.model.provenance
        self.same_quantization = (
            bool(ours.quantization_id) and ours.quantization_id == theirs.quantization_id
        )
        self.weights_moved = ours.tuned_weights_id != theirs.tuned_weights_id
        units = Units(ours.rescalings, theirs.rescalings)
        scaled = ((pair, units.of_layer(pair.members[-1].key)) for pair in self.layers)
        # Equalised layers are compared at the candidate's scale, where its steps have a meaning.
        self._factors = {pair: factors for pair, factors in scaled if factors is not None}
        self._handovers = self.pairing.quantized_handovers if self.same_quantization else []
        self.replayer = self._choose_replayer() if local else None
        self._replay_taps = {pair.candidate: pair.reference for pair in self.layers}
        if self.replayer is not None and self.weights_moved:
            twin_pairs = pair_layers(
                self.replayer.layer_graph(first), candidate.layer_graph, (names[1],) * 2
            ).pairs
            self._replay_taps = {
                pair.candidate: pair.reference
                for pair in twin_pairs
                if pair.candidate in self._replay_taps
            }

    @property
    def saturated(self) -> frozenset[str]:
        return self.reference.saturated | self.candidate.saturated

    @property
    def reference_taps(self) -> set[Tap]:
        return {pair.reference for pair in (*self.layers, *self._handovers)}

    @property
    def candidate_taps(self) -> set[Tap]:
        return {pair.candidate for pair in (*self.layers, *self._handovers)}

    def add(self, sums: BatchSums, reference: Run, candidate: Run) -> dict[Tap, Tensor]:
        """Returns what `add_local` has to force, so that the reference's tensors can go first."""
        forced: dict[Tap, Tensor] = {}
        for pair, measurement in self.layers.items():
            if pair.reference in reference.layers and pair.candidate in candidate.layers:
                value = _unflattened(
                    pair, candidate.layers[pair.candidate], reference.layers[pair.reference]
                )
                if not self.weights_moved:  # otherwise it goes to the candidate's own twin
                    value = shaped_like(value, reference.layers[pair.reference])
                expected = self._rescaled(pair, reference.layers[pair.reference])
                measurement.add(expected, value, sums)
                if not measurement.obstacle and pair.candidate in self._replay_taps:
                    if pair in self._factors and not self.weights_moved:
                        value = value / self._factors[pair]
                    forced[self._replay_taps[pair.candidate]] = value
        for path, measurement in self.outputs.items():
            if path in reference.outputs and path in candidate.outputs:  # an early exit has fewer
                measurement.add(reference.outputs[path], candidate.outputs[path], sums)
                measurement.add_parts(reference.outputs[path], candidate.outputs[path], sums)
        return {} if self.replayer is None else forced | self._rounded_alike(reference, candidate)

    def add_local(self, sums: BatchSums, forced: dict[Tap, Tensor], candidate: Run) -> None:
        if self.replayer is None:
            return
        replay = self.replayer.trace(sums.batch, self._replay_taps.values(), forced)
        padding = sums.padding
        for pair, measurement in self.layers.items():
            if pair.candidate in candidate.layers and pair.candidate in self._replay_taps:
                replayed = replay.layers.get(self._replay_taps[pair.candidate])
                if replayed is not None and not self.weights_moved:
                    replayed = self._rescaled(pair, replayed)
                value = _unflattened(pair, candidate.layers[pair.candidate], replayed)
                measurement.add_local(replayed, value, padding)
                measurement.add_parts(replayed, value, sums)
        for path, measurement in self.outputs.items():
            if path in candidate.tapped_outputs:
                measurement.add_local(
                    replay.outputs.get(path), candidate.tapped_outputs[path], padding
                )

    def _rescaled(self, pair: Pair, tensor: Tensor) -> Tensor:
        return tensor * self._factors[pair] if pair in self._factors else tensor

    def _rounded_alike(self, reference: Run, candidate: Run) -> dict[Tap, Tensor]:
        """Two runtimes break ties differently when they round an input, and 8-bit images can
        consist of ties. That is not the first layer's error, so the replay gets the same input."""

        def is_within_a_step(pair: Pair) -> bool:
            if pair.reference not in reference.layers or pair.candidate not in candidate.layers:
                return False
            gap = reference.layers[pair.reference] - candidate.layers[pair.candidate]
            return float(gap.abs().max()) <= _ONE_STEP * (pair.scale or 0)

        alike = filter(is_within_a_step, self._handovers)
        return {pair.reference: candidate.layers[pair.candidate] for pair in alike}

    def _choose_replayer(self) -> Model | None:
        if not self.weights_moved:
            return self.reference.model
        is_tuned = self.candidate.model.provenance.tuned_weights_id is not None
        return self.candidate.model.qat_weights() if is_tuned else None


def _unflattened(pair: Pair, tensor: Tensor, other: Tensor | None) -> Tensor:
    """Optimisers run a linear on flattened axes, and merge the reshape after it with the next."""
    is_linear = pair.members[0].kind is Kind.LINEAR or pair.members[0].type == "Conv1D"  # GPT-2's
    if other is None or not is_linear or tensor.ndim == other.ndim:
        return tensor
    return tensor.reshape(other.shape) if tensor.numel() == other.numel() else tensor
