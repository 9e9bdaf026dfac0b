"""Measures the Fit of each of a model's quantizers."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping

from torch import Tensor

from pipeline.analysis.on_purpose import gate_bounds
from pipeline.analysis.passes import Runs
from pipeline.analysis.ranges.fit import Fit, static
from pipeline.models.base import Model
from pipeline.models.layer_graph import ACTIVATIONS, WEIGHTED, Key, Kind, LayerGraph, Step
from pipeline.models.quant_params import Quantizer, QuantParams
from pipeline.quantize.operators import GATES

_TAKES_ACTIVATION = WEIGHTED | {Kind.BATCH_NORM, Kind.ADD}
_NEVER_READ = "its values cannot be read, for example because it is inside a branch or a loop"


class Fits(dict[Quantizer, Fit]):
    """The Fit of each static quantizer. Call `add` with every batch to fill those of activations.

    A range that starts at zero may replace a ReLU that a tool dropped, or it may really clip. At a
    model output, the float model `reference` decides: its output is what has to fit the range.
    """

    def __init__(
        self,
        model: Model,
        layer_graph: LayerGraph,
        quantizers: list[Quantizer],
        channel_axis: int | None,
        reference: Model | None,
        bins: int = 0,
    ) -> None:
        self._reference, self._layer_graph = reference, layer_graph
        self._gate_bounds = {}
        gates, scaled = gate_bounds(model.provenance), model.provenance.rescalings
        self._at_outputs: dict[str, tuple[Quantizer, Fit]] = {}
        # By quantizer name, a Fit for each tensor that it quantizes. A tensor's readers share one
        # Fit.
        self.by_name: dict[str, dict[object, Fit]] = defaultdict(dict)
        grids = {q: qparams for q in quantizers if (qparams := static(q))}
        axes = layer_graph.channel_axes()
        for q, qparams in grids.items():
            if q.part == "weights":
                continue
            step = self.step_of(q)
            key = q.tap.key if q.tap and not (step and step.kind in WEIGHTED) else step and step.key
            axis = channel_axis if channel_axis is not None else axes.get(key, 1) if key else 1
            if q.tap and q.tap.key in gates:
                self._gate_bounds[q.name] = gates[q.tap.key]
            elif scaled and q.tap is None and _is_a_gates(qparams):
                self._gate_bounds[q.name] = qparams.ends[0].float(), qparams.ends[1].float()
            meant = self._meant_bounds(q, qparams, model.may_lack_relus)
            fit = Fit(qparams, axis, q.rounds_in_kernel, meant, bins)
            self[q] = self.by_name[q.name].setdefault(q.tap or (q.layer, q.call), fit)
            if reference and (path := self.output_cut_at_zero(q)) is not None:
                is_direct = q.tap and q.tap.key == layer_graph.output_writers[path]
                fit = Fit(qparams, axis if is_direct else None, False, bins=bins)
                self._at_outputs.setdefault(path, (q, fit))
        if of_weights := {q: qparams for q, qparams in grids.items() if q.weight}:
            self._add_weights(model, of_weights, bins)

    def _add_weights(self, model: Model, grids: dict[Quantizer, QuantParams], bins: int) -> None:
        """Fits the weight quantizers to the float weights, if the model still has them."""
        source = model.qat_weights() or (model if model.provenance.precision == "float" else None)
        unrounded = source.weights() if source else {}
        has_all = all(q.weight in unrounded for q in grids)
        weights = unrounded if has_all else model.weights() | unrounded
        for q, qparams in grids.items():
            if weight := weights.get(str(q.weight)):
                axis = weight_axis(self.step_of(q))
                self[q] = Fit(qparams, axis, rounded=q.weight not in unrounded, bins=bins)
                self[q].add(weight.values)

    def add(self, runs: Runs, before_rounding: Mapping[str, list[Tensor]]) -> None:
        outputs = runs.outputs(self._reference) if self._reference and self._at_outputs else {}
        for path in self._at_outputs.keys() & outputs.keys():
            q, fit = self._at_outputs[path]
            fit.add(outputs[path])
            if fit.count and fit.span[0] < 0:
                self[q] = fit
        for name, fits in self.by_name.items():
            tensors = before_rounding.get(name, [])
            if bounds := self._gate_bounds.get(name):
                tensors = [tensor.clamp(*bounds) for tensor in tensors]
            for call, fit in enumerate(fits.values()):
                for tensor in [tensors[call]] if len(tensors) == len(fits) else tensors:
                    fit.add(tensor)

    def step_of(self, q: Quantizer) -> Step | None:
        return self._layer_graph.steps.get(Key(q.layer, q.call or 0))

    def writer_of(self, q: Quantizer) -> Step | None:
        """The step that computed the quantizer's values, before any reshapes."""
        graph = self._layer_graph
        return graph.before_moves(q.tap.key) if q.tap and q.tap.key in graph.steps else None

    def output_cut_at_zero(self, q: Quantizer) -> str | None:
        """The model output that this quantizer keeps from going below zero, if there is one."""
        qparams, writer, graph = static(q), self.writer_of(q), self._layer_graph
        if qparams is None or qparams.axis is not None or qparams.span[0] != 0:
            return None
        writers = graph.output_writers.items()
        return next((path for path, key in writers if graph.before_moves(key) is writer), None)

    def _meant_bounds(
        self, q: Quantizer, qparams: QuantParams, may_lack_relus: bool
    ) -> tuple[float, float]:
        """The bounds of a ReLU or ReLU6 at this quantizer, beyond which values are not clipping.

        ONNX tools drop such an activation without a trace when the quantizer cuts at the same
        place, and one inside a kernel cannot be seen either. So there a range from zero is assumed
        to be one.
        """
        if (writer := self.writer_of(q)) is None:
            return -math.inf, math.inf
        reader = self._layer_graph.sole_reader(writer)
        kinds = {writer.members[-1].kind, reader.kind if reader else None}
        low, high = (float(end.max()) for end in qparams.ends)
        may_be_unseen = may_lack_relus or q.rounds_in_kernel
        absorbs = may_be_unseen and low == 0 and writer.kind in _TAKES_ACTIVATION
        if not absorbs and not kinds & ACTIVATIONS:
            return -math.inf, math.inf
        ends_at_six = low == 0 and abs(high - 6) <= (parameters(q)["scale"] or 0)
        return 0.0, 6.0 if Kind.RELU6 in kinds or ends_at_six else math.inf

    def unmeasured_because(self, q: Quantizer) -> str | None:
        """Why the share of clipped values is unknown for this quantizer, or None if it is known."""
        fit = self.get(q)
        if fit and fit.count:
            return "its values before quantization cannot be read" if fit.rounded else None
        reasons = {
            "its range is computed for each batch": q.dynamic,
            "it quantizes to a float type": not q.is_integer,
            "its layer does not run on this data": q.call is None,
            "it has no range yet": q.scale is None,
            "its weight is computed at run time": q.part == "weights" and q.weight is None,
            "its scales do not run along one axis": fit is None,
            "no finite value reached it": fit and len(fit.min),
        }
        return next((reason for reason, holds in reasons.items() if holds), _NEVER_READ)


def _is_a_gates(qparams: QuantParams) -> bool:
    """Whether this is the fixed range of a gate's input, after its equalisation has been undone."""
    (low, high), step = qparams.span, parameters(qparams)["scale"] or 0
    return any(max(abs(low + end), abs(high - end)) <= step for end in GATES.values())


def float_reference(name: str, models: Mapping[str, Model]) -> Model | None:
    """The first model, if it is float and not the named one."""
    first, model = next(iter(models.items()))
    return model if first != name and model.provenance.precision == "float" else None


def weight_axis(step: Step | None) -> int:
    """The axis of a weight that runs over the layer's output channels."""
    if step is not None and step.kind is Kind.LINEAR:
        return int(step.members[0].stores_inputs_first)
    return int(step is not None and step.kind is Kind.CONV_TRANSPOSE)


def parameters(q: QuantParams) -> dict[str, float | None]:
    """A row's `scale` and `zero_point`: the largest scale, and the zero point if all channels share
    it."""
    points = q.zero_point
    is_common = points is not None and points.min() == points.max()
    return {
        "scale": None if q.scale is None else float(q.scale.max()),
        "zero_point": int(points.min()) if points is not None and is_common else None,
    }
