"""Scales the channels that a layer reads, and its weights the other way. The result is the same,
but no channel sets the quantizer's range for all."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from pipeline.quantize.simulator.products import Product

# A channel that was quiet in calibration may not stay so, and must not be scaled up without end.
_QUIETEST_CHANNEL = 1 / 8
_LIGHTEST_WEIGHTS = 1 / 1024


def channel_factors(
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
    return shares.reshape(-1, torch.Size(product.kernel).numel()).mean(1).sqrt()


def _relative(values: Tensor, floor: float) -> Tensor:
    live = values[values > 0]
    if not len(live):
        return torch.ones_like(values)
    return torch.where(values > 0, values / live.median(), 1.0).clamp_min(floor)
