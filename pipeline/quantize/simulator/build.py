"""The simulator of a model, whatever its form."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pipeline.core.errors import InputError
from pipeline.models.base import Model
from pipeline.quantize.simulator.of_graph import graph_sim
from pipeline.quantize.simulator.of_onnx import onnx_sim
from pipeline.quantize.simulator.parts import FloatWeights, QuantSim

_BY_FORM: dict[str, Callable[[Any, FloatWeights], QuantSim]] = {
    "graph": graph_sim,
    "onnx": onnx_sim,
}


def simulate(model: Model, float_weights: FloatWeights = lambda name: None) -> QuantSim:
    """The model on the CPU, with a switch for each quantizer.

    `float_weights` is asked for the tensors that the model only stores rounded.
    """
    if model.form not in _BY_FORM:
        raise InputError(
            "an eager or FX model's quantizers cannot be switched off one by one. Give a PT2E "
            "graph or a QDQ ONNX file, or use featuremap_similarity for each layer's own error."
        )
    return _BY_FORM[model.form](model, float_weights)
