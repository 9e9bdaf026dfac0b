"""The simulator of a model, whatever its form."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pipeline.core.errors import InputError
from pipeline.models.base import Model
from pipeline.models.graph.quantizers import rounded_from
from pipeline.models.layer_graph import Kind
from pipeline.models.rescaling import Units
from pipeline.models.runtime_names import built_in
from pipeline.quantize.simulator.of_graph import graph_sim
from pipeline.quantize.simulator.of_onnx import onnx_sim
from pipeline.quantize.simulator.parts import FloatWeights, QuantSim

_BY_FORM: dict[str, Callable[[Any, FloatWeights], QuantSim]] = {
    "graph": graph_sim,
    "onnx": onnx_sim,
    "xml": onnx_sim,  # raises an error that explains why not
}


def simulate(model: Model, float_weights: FloatWeights = lambda name: None) -> QuantSim:
    """The model on the CPU, with a switch for each quantizer.

    `float_weights` is asked for the float form of tensors that the model stores only quantized.
    """
    model = model.source_graph() or model
    if model.form not in _BY_FORM:
        raise InputError(
            "an eager or FX model's quantizers cannot be switched off one by one. Give a PT2E "
            "graph or a QDQ ONNX file, or use featuremap_similarity for each layer's own error."
        )
    sim = _BY_FORM[model.form](model, float_weights)
    if made_for := model.provenance.made_for:
        sim.support = built_in(made_for).support
    sim.support = sim.support.for_recipe(model.provenance.recipe)
    if sim.support.dynamic_linears and model.form == "graph":  # a range for each row
        for switch in (it for it in sim.activations if it.qparams is None):
            switch.on.call = lambda x, *_: [rounded_from(x, -1)]
    if model.provenance.rescalings:
        _see_through_factors(sim, Units((), model.provenance.rescalings))
    return sim


def _see_through_factors(sim: QuantSim, units: Units) -> None:
    """Keeps equalisation itself from counting as error.

    The factors' reciprocals are exact in 8 bits, so they get no switch. A ReLU6 after them clips a
    scaled channel early, but only where its quantizer clips too, so that error goes to the
    quantizer.
    """
    sim.weights = [switch for switch in sim.weights if switch.reader.type != "Mul"]
    for switch in (s for s in sim.activations if s.qparams and s.qparams.span[1] < 6.001):
        op, factors = sim.writers.get(switch.source), units.of_layer(switch.members[-1].key)
        if op and op.kind is Kind.RELU6 and factors is not None:
            op.call = lambda x, *_, limit=6 * factors: [x.relu().minimum(limit)]
