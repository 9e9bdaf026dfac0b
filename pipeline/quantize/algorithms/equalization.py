"""Scales the channels that a layer reads, and its weights the other way. The result is the same,
but no channel sets the quantizer's range for all."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from pipeline.quantize.encodings import Encodings
from pipeline.quantize.simulator.parts import Product
from pipeline.quantize.statistics import Range, Statistics

# A channel that was quiet in calibration may not stay so, and must not be scaled up without end.
_QUIETEST_CHANNEL = 1 / 8
_LIGHTEST_WEIGHTS = 1 / 1024


def equalize(encodings: Encodings, statistics: Statistics) -> Iterator[None]:
    sim = encodings.sim
    ranges = {
        tensor: statistics.request(tensor.name, Range, tensor.channel_axis)
        for tensor, own in encodings.activations.items()
        if own.options.equalize
    }
    yield
    for tensor, seen in (item for item in ranges.items() if item[1].count):
        # The model's own weights, so that a layer's factors do not depend on its neighbours'.
        readers = [(op.as_product, sim.constants[sim.weight_of(op)]) for op in tensor.consumers]
        own = encodings.activations[tensor]
        factors = _channel_factors(seen.high.maximum(-seen.low), readers, own.options.equalize)
        own.factors = factors.reshape(-1, *[1] * (-1 - tensor.channel_axis))
        for op in (op for op in tensor.consumers if op in encodings.layers):
            layer = encodings.layers[op]
            layer.input_factors = factors
            layer.weight = op.as_product.scaled(layer.weight, inputs=1 / factors)
        if tensor.writer in encodings.layers:
            layer = encodings.layers[tensor.writer]
            layer.output_factors = factors
            layer.weight = tensor.writer.as_product.scaled(layer.weight, outputs=factors)
            layer.bias = None if layer.bias is None else layer.bias * factors


def _channel_factors(
    peaks: Tensor, readers: Sequence[tuple[Product, Tensor]], strength: float
) -> Tensor:
    """What to multiply each channel by. A strength of 1 gives all channels one peak; 0.5 shares
    the unevenness between them and the readers' weights, as SmoothQuant does (Xiao et al., 2023).
    """
    loads = torch.stack([_load_by_channel(*reader) for reader in readers]).amax(0)
    peaks, loads = _relative(peaks, _QUIETEST_CHANNEL), _relative(loads, _LIGHTEST_WEIGHTS)
    return loads ** (1 - strength) / peaks**strength


def _load_by_channel(product: Product, weight: Tensor) -> Tensor:
    """How much of their outputs' ranges the weights of each input channel use."""
    matrix = product.matrix(weight).float()
    shares = (matrix / matrix.abs().amax(2, keepdim=True)).nan_to_num(0).square().mean(1)
    return shares.reshape(-1, math.prod(product.kernel)).mean(1).sqrt()


def _relative(values: Tensor, floor: float) -> Tensor:
    live = values[values > 0]
    if not len(live):
        return torch.ones_like(values)
    return torch.where(values > 0, values / live.median(), 1.0).clamp_min(floor)
