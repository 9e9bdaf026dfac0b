"""Biases: making them fit int32, correcting them, and quantizing them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from pipeline.models.quant_params import QuantParams
from pipeline.quantize.encodings import Encodings, LayerEncoding
from pipeline.quantize.statistics import MeanPatch, Statistics

_MOST_STEPS = 2**20  # far inside int32, and still counted exactly in float32
_MOST_FINE_STEPS = 2**30  # a 16-bit input has such a small scale that normal biases need this many


def make_room_for_biases(encodings: Encodings, statistics: Statistics) -> None:
    """Widens the weight scales of near-dead channels, whose biases would not fit int32.

    With a 16-bit input the file holds a float bias, but onnxruntime still quantizes it as it loads.
    """
    for layer, given in _with_biases(encodings):
        assert layer.bias is not None and given.scale is not None
        assert layer.qparams.scale is not None
        steps = _MOST_STEPS if given.bits <= 8 else _MOST_FINE_STEPS
        least = layer.bias.flatten().abs().float() / (float(given.scale) * steps)
        least = least.max() if layer.qparams.axis is None else least
        if layer.rounded is None:
            layer.qparams = replace(layer.qparams, scale=layer.qparams.scale.maximum(least))


def correct_biases(encodings: Encodings, statistics: Statistics) -> Iterator[None]:
    """Subtracts the mean error of the quantized weights from the bias."""
    inputs = {
        op: statistics.request_input(op, MeanPatch)
        for op, layer in encodings.layers.items()
        if layer.options.bias_correction and layer.bias is not None and op.product
    }
    yield
    for op, seen in inputs.items():
        layer, product = encodings.layers[op], op.as_product
        if (mean := seen.mean) is not None:
            if layer.input_factors is not None:
                mean = mean * product.by_patch(layer.input_factors)
            error = product.matrix(layer.quantized_weight() - layer.weight).float()
            layer.bias_shift = -(error @ mean[..., None]).flatten().nan_to_num(0, 0, 0)


def round_biases(encodings: Encodings, statistics: Statistics) -> None:
    """Quantizes biases to int32, which onnxruntime needs for an integer Gemm. With a 16-bit input
    they stay float, since they would overflow."""
    for layer, given in _with_biases(encodings):
        assert given.scale is not None and layer.qparams.scale is not None
        if given.bits <= 8:
            scale = (given.scale.float() * layer.qparams.scale.float()).flatten()
            axis = None if layer.qparams.axis is None else 0
            layer.bias_qparams = QuantParams.of("int32", scale=scale, axis=axis, symmetric=True)


def _with_biases(encodings: Encodings) -> Iterator[tuple[LayerEncoding, QuantParams]]:
    """Each layer with a bias and a statically quantized input, and that input's parameters."""
    for op, layer in encodings.layers.items():
        if layer.bias is not None and (given := encodings.input_qparams(op)) and not given.dynamic:
            yield layer, given
