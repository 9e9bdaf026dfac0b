"""Predicts the noise that quantizing adds to the model's outputs, as a share of their signal."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from pipeline.models.quant_params import QuantParams
from pipeline.quantize.encodings import Encodings
from pipeline.quantize.gradients import Gradients
from pipeline.quantize.histograms import Limits
from pipeline.quantize.operators import is_relu6, useful_range
from pipeline.quantize.simulator.parts import Name, Op, QuantSim

_PAIRED_STEP = 1.25  # the typical widening of a scale, to keep pairs of weights from overflowing
_LEFT_BY_GPTQ = 0.5


def limits_of(sim: QuantSim, name: Name, qparams: QuantParams) -> Limits:
    """A tensor's range limits. onnxruntime fuses a ReLU6 with its conv only if the range ends by
    6."""
    return Limits(qparams, useful_range(sim, name), 6.0 if is_relu6(sim, name) else math.inf)


def weight_noise(
    encodings: Encodings, gradients: Gradients, op: Op, factors: Tensor | None = None
) -> float:
    """The noise from quantizing a layer's weights, with its input channels scaled by `factors`."""
    sim, layer, product = encodings.sim, encodings.layers[op], op.product
    seen, energies = gradients.histograms.get(sim.input_of(op)), gradients.energies.get(op)
    if product is None or seen is None or energies is None:
        return 0.0
    peaks = _peaks(op, sim.constants[sim.weight_of(op)])
    if seen.channels != len(peaks) * peaks.shape[2]:
        return 0.0
    gains = (torch.ones(seen.channels) if factors is None else factors).reshape(len(peaks), 1, -1)
    steps = (
        (peaks / gains).amax(2) / layer.qparams.limits[1] * (_PAIRED_STEP if layer.paired else 1)
    )
    steps = steps if layer.options.per_channel else steps.max()
    inputs = (seen.variances.reshape(gains.shape) * gains.square()).sum(2)
    noise = energies.reshape(len(peaks), -1) * steps.square() / 12 * inputs
    left = _LEFT_BY_GPTQ if layer.options.rounding == "compensated" else 1
    return left * math.prod(product.kernel) * float(noise.sum()) / gradients.signal


def _peaks(op: Op, weight: Tensor) -> Tensor:
    """The largest weight over each kernel's taps, as (groups, outputs, input channels)."""
    taps = math.prod(op.as_product.kernel)
    matrix = op.as_product.matrix(weight).abs().float()
    return matrix.unflatten(2, (-1, taps)).amax(3) if taps > 1 else matrix
