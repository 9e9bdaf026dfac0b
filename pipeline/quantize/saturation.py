"""Keeps int8 weights from overflowing the kernels of x86 processors without VNNI.

Those add the products of two neighbouring input channels in 16 bits. Inputs go up to 255, so the
sum fits while the two weights add up to at most 128 steps. One weight alone may use all 127.
"""

from __future__ import annotations

import torch
from torch import Tensor

from pipeline.quantize.simulator.parts import Product

_MOST_STEPS = 128


def has_pairs(product: Product, weight: Tensor) -> bool:
    """Whether the input channels pair up. Runtimes differ in how they pair an odd last channel."""
    return weight.shape[1 - product.output_axis] % 2 == 0


def least_scales(product: Product, weight: Tensor) -> Tensor:
    """For each output channel, the smallest scale at which rounding to nearest cannot overflow."""
    sums = _pairs(product, weight).sum(2).abs().flatten(1)
    return sums.amax(1).float() / (_MOST_STEPS - 1)


def within_pairs(product: Product, steps: Tensor) -> Tensor:
    """The integer weights, with any pair that could overflow reduced until it cannot."""
    pairs = _pairs(product, steps)
    sums = pairs.sum(2)
    excess = sums - sums.clamp(-_MOST_STEPS, _MOST_STEPS)
    half = (excess / 2).trunc()
    pairs = pairs - torch.stack([half, excess - half], 2)
    return product.like(pairs.reshape(product.matrix(steps).shape), steps)


def _pairs(product: Product, weight: Tensor) -> Tensor:
    """The weight as (outputs, pairs of channels, 2, taps)."""
    channels = weight.shape[1 - product.output_axis]
    return product.matrix(weight).flatten(0, 1).unflatten(1, (channels // 2, 2, -1))
