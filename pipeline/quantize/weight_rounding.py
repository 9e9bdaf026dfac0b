"""Rounds a layer's weights so that its output changes least, given what the layer reads."""

from __future__ import annotations

import hashlib

import torch
from torch import Tensor

from pipeline.data.batch import raw_bytes
from pipeline.models.quant_params import QuantParams
from pipeline.quantize.layer_inputs import LayerInput
from pipeline.quantize.recipe import Weights

_LEAST_DAMPING = 0.01
_DAMPING_PER_SHORTAGE = 0.05  # moments from fewer patches than they have rows are mostly chance
_COLUMNS_AT_ONCE = 128


def round_weight(
    weight: Tensor,
    qparams: QuantParams,
    options: Weights,
    given: LayerInput,
    factors: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The weight on its grid, and the mean error that this leaves in each output channel.

    `factors` says how equalisation has scaled the input's channels since they were read.
    """
    product = given.product
    matrix = product.matrix(weight).float()
    assert qparams.scale is not None and qparams.zero_point is not None
    scale, zero_point = (
        part.float().flatten().expand(matrix.shape[0] * matrix.shape[1]).reshape(*matrix.shape[:2])
        for part in (qparams.scale, qparams.zero_point)
    )
    limits = qparams.low - zero_point, qparams.high - zero_point  # type: ignore[operator]
    by_patch = torch.ones_like(given.mean) if factors is None else product.by_patch(factors)
    steps = matrix * scale.reciprocal()[..., None]
    if options.rounding == "compensated":
        is_centred = options.bias_correction and product.has_bias
        digest = hashlib.blake2b(b"".join(map(raw_bytes, (steps, by_patch, *limits)))).digest()
        if (digest, is_centred) not in given.roundings:
            found = _compensated(steps, limits, given, by_patch, is_centred)
            given.roundings[digest, is_centred] = found.short()
        steps = given.roundings[digest, is_centred].float()
    rounded = steps.round().clamp(*(limit[..., None] for limit in limits)) * scale[..., None]
    return product.like(rounded, weight), mean_error((rounded - matrix) * by_patch[:, None], given)


def mean_error(weight_error: Tensor, given: LayerInput) -> Tensor:
    """In each output channel. `weight_error` is laid out by `Product.matrix`."""
    return (weight_error.float() @ given.mean[..., None]).flatten().nan_to_num(0, 0, 0)


def _compensated(
    steps: Tensor, limits: tuple[Tensor, Tensor], given: LayerInput, by_patch: Tensor, centred: bool
) -> Tensor:
    """Weights are rounded input by input, and those still to come make up for each error as far
    as their inputs go together. This is the update of GPTQ (Frantar et al., 2022)."""
    rounded = steps.round().clamp(*(limit[..., None] for limit in limits))
    for place, moments, patches in given.second_moments(centred):
        moments = moments * by_patch[:, place, None] * by_patch[:, None, place]
        diagonal = moments.diagonal(dim1=1, dim2=2)
        damping = _LEAST_DAMPING + _DAMPING_PER_SHORTAGE * moments.shape[1] / patches
        level = diagonal.mean(1, keepdim=True)
        diagonal += torch.where(level > 0, damping * level, 1.0)
        # Reversed, a Cholesky factor is the inverse of the one that the inverse matrix has.
        factor, failed = torch.linalg.cholesky_ex(moments.flip(1, 2))
        if not failed.any() and factor.isfinite().all():
            rounded[..., place] = _in_turn(steps[..., place].mT, factor.flip(1, 2), limits).mT
    return rounded


def _in_turn(steps: Tensor, upper: Tensor, limits: tuple[Tensor, Tensor]) -> Tensor:
    """`steps` is (groups, inputs, outputs), and `upper` times its transpose gives the moments."""
    carry = (upper / upper.diagonal(dim1=1, dim2=2)[:, None]).mT.contiguous()
    steps = steps.contiguous()
    errors, rounded = torch.zeros_like(steps), torch.empty_like(steps)
    for start in range(0, steps.shape[1], _COLUMNS_AT_ONCE):
        block = slice(start, start + _COLUMNS_AT_ONCE)
        wanted = steps[:, block] + carry[:, block, :start] @ errors[:, :start]
        for row in range(start, start + wanted.shape[1]):
            nearby = carry[:, row : row + 1, start:row] @ errors[:, start:row]
            rounded[:, row] = (wanted[:, row - start] + nearby[:, 0]).round_().clamp_(*limits)
            errors[:, row] = steps[:, row] - rounded[:, row]
    return rounded
