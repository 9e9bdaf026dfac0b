"""Measures the Fit of each of a model's quantizers."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping

from pipeline.analysis.ranges.fit import Fit, StaticGrid
from pipeline.data.batch import Batch
from pipeline.models.base import Model
from pipeline.models.layer_graph import ACTIVATIONS, WEIGHTED, Key, Kind, LayerGraph, Step
from pipeline.models.quant_params import Quantizer

_TAKES_ACTIVATION = WEIGHTED | {Kind.BATCH_NORM, Kind.ADD}
_NEVER_READ = "its values cannot be read, as inside a branch or a loop"


class ActivationFits:
    """Streams batches past a model's static activation quantizers.

    A range that starts at zero may stand for a ReLU that a tool dropped, or may clip. At a model
    output, the float model `reference` settles that: its output is what has to fit.
    """

    def __init__(
        self,
        model: Model,
        layer_graph: LayerGraph,
        quantizers: list[Quantizer],
        channel_axis: int | None,
        bins: int = 0,
        reference: Model | None = None,
    ) -> None:
        self._model, self._reference = model, reference
        self._at_outputs: dict[str, tuple[Quantizer, Fit]] = {}
        self.fits: dict[Quantizer, Fit] = {}
        # For each name, a Fit for each tensor that it rounds. Several readers share one.
        self._by_name: dict[str, dict[object, Fit]] = defaultdict(dict)
        axes = layer_graph.channel_axes()
        for q in quantizers:
            if q.part == "weights" or not (qparams := StaticGrid.of(q)):
                continue
            axis = channel_axis if channel_axis is not None else _channel_axis(q, layer_graph, axes)
            meant = _meant_bounds(q, qparams, layer_graph, may_lack_relus=model.form == "onnx")
            fit = Fit(qparams, axis, q.rounds_in_kernel, meant, bins)
            self.fits[q] = self._by_name[q.name].setdefault(q.tap or (q.layer, q.call), fit)
            path = output_cut_at_zero(q, layer_graph) if reference else None
            if path is not None and path not in self._at_outputs:
                is_direct = q.tap and q.tap.key == layer_graph.output_writers[path]
                self._at_outputs[path] = (
                    q,
                    Fit(qparams, axis if is_direct else None, False, bins=bins),
                )

    def add(self, batch: Batch) -> None:
        outputs = self._reference.run(batch) if self._reference and self._at_outputs else {}
        for path, (q, fit) in self._at_outputs.items():
            if path in outputs:
                fit.add(outputs[path])
                if fit.count and float(fit.min.min()) < 0:
                    self.fits[q] = fit
        given = self._model.before_rounding(batch) if self.fits else {}
        for name, fits in self._by_name.items():
            tensors = given.get(name, [])
            for call, fit in enumerate(fits.values()):
                for tensor in [tensors[call]] if len(tensors) == len(fits) else tensors:
                    fit.add(tensor)


def float_reference(name: str, models: Mapping[str, Model]) -> Model | None:
    """The first model, if it is float and not the named one."""
    first, model = next(iter(models.items()))
    return model if first != name and model.provenance.precision == "float" else None


def writer_of(quantizer: Quantizer, layer_graph: LayerGraph) -> Step | None:
    """The step that computed the quantizer's values, before any reshapes."""
    return before_moves(
        layer_graph.steps.get(quantizer.tap.key) if quantizer.tap else None, layer_graph
    )


def output_cut_at_zero(quantizer: Quantizer, layer_graph: LayerGraph) -> str | None:
    """The model output that this quantizer keeps from going below zero, if there is one."""
    qparams, writer = StaticGrid.of(quantizer), writer_of(quantizer, layer_graph)
    if qparams is None or qparams.axis is not None or qparams.span[0] != 0 or writer is None:
        return None
    writers = layer_graph.output_writers.items()
    paths = [
        path for path, key in writers if before_moves(layer_graph.steps[key], layer_graph) is writer
    ]
    return paths[0] if paths else None


def before_moves(step: Step | None, layer_graph: LayerGraph) -> Step | None:
    while step and step.kind in (Kind.MOVE, Kind.IDENTITY) and step.inputs:
        step = layer_graph.steps[step.inputs[0]]
    return step


def _channel_axis(quantizer: Quantizer, layer_graph: LayerGraph, axes: dict[Key, int]) -> int:
    own = Key(quantizer.layer, quantizer.call or 0)
    knows_its_axis = own in layer_graph.steps and layer_graph.steps[own].kind in WEIGHTED
    return axes.get(own if knows_its_axis or not quantizer.tap else quantizer.tap.key, 1)


def _meant_bounds(
    quantizer: Quantizer, qparams: StaticGrid, layer_graph: LayerGraph, may_lack_relus: bool
) -> tuple[float, float]:
    """ONNX tools drop a ReLU or ReLU6 whose quantizer cuts at the same place, and leave no trace.
    Nor can one be seen inside a kernel."""
    writer = writer_of(quantizer, layer_graph)
    if writer is None:
        return -math.inf, math.inf
    reader = layer_graph.sole_reader(writer)
    kinds = {writer.members[-1].kind, reader.kind if reader else None}
    low, high = (float(end.max()) for end in qparams.ends)
    may_be_unseen = may_lack_relus or quantizer.rounds_in_kernel
    absorbs = may_be_unseen and low == 0 and writer.kind in _TAKES_ACTIVATION
    if not absorbs and not kinds & ACTIVATIONS:
        return -math.inf, math.inf
    ends_at_six = low == 0 and abs(high - 6) <= float(qparams.scale.max())
    return 0.0, 6.0 if Kind.RELU6 in kinds or ends_at_six else math.inf


def weight_fits(
    model: Model, layer_graph: LayerGraph, quantizers: list[Quantizer], bins: int = 0
) -> dict[Quantizer, Fit]:
    """Against the weights from before rounding, where the model still holds them."""
    grids = {q: qparams for q in quantizers if q.weight and (qparams := StaticGrid.of(q))}
    if not grids:
        return {}
    twin, weights = model.qat_weights(), model.weights()
    unrounded = twin.weights() if twin else weights if model.provenance.precision == "float" else {}
    fits = {}
    for q, qparams in grids.items():
        if weight := unrounded.get(str(q.weight)) or weights.get(str(q.weight)):
            step = layer_graph.steps.get(Key(q.layer, q.call or 0))
            fits[q] = Fit(qparams, weight_axis(step), rounded=q.weight not in unrounded, bins=bins)
            fits[q].add(weight.values)
    return fits


def weight_axis(step: Step | None) -> int:
    """The axis of a weight that runs over the layer's output channels."""
    return int(step is not None and step.kind is Kind.CONV_TRANSPOSE)


def unmeasured_because(quantizer: Quantizer, fit: Fit | None) -> str | None:
    """Why a quantizer has no share of clipped values."""
    if fit and fit.count:
        return "its values from before rounding cannot be seen" if fit.rounded else None
    if quantizer.dynamic:
        return "its range is worked out anew for each batch"
    if quantizer.low is None:
        return "it rounds to a float type"
    if quantizer.call is None:
        return "its layer does not run on this data"
    if quantizer.scale is None:
        return "it has no range yet"
    if quantizer.part == "weights" and quantizer.weight is None:
        return "its weight is worked out at run time"
    if fit is None:
        return "its scales do not run along one axis"
    return "no finite value reached it" if len(fit.min) else _NEVER_READ


def common_zero_point(quantizer: Quantizer | None) -> int | None:
    """None where the channels differ."""
    points = quantizer.zero_point if quantizer else None
    return None if points is None or points.min() != points.max() else int(points.min())
