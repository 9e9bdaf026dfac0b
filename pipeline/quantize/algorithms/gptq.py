"""GPTQ (Frantar et al., 2022).

Weights are rounded one input at a time, and the remaining weights make up for each error as far as
their inputs are correlated. A layer is rounded to nearest if that does better on held-out samples.
"""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from pipeline.core import progress
from pipeline.data.batch import raw_bytes
from pipeline.quantize.encodings import Encodings, LayerEncoding
from pipeline.quantize.simulator.parts import Op, Product
from pipeline.quantize.statistics import PatchMoments, Statistics

_LEAST_DAMPING = 0.01
_DAMPING_PER_SHORTAGE = 0.05  # more damping when there are few patches, and the moments are noisy
_COLUMNS_AT_ONCE = 64

_Limits = tuple[Tensor, Tensor]  # in steps from zero, as (groups, outputs)


def gptq(encodings: Encodings, statistics: Statistics) -> Iterator[None]:
    calls = Counter(map(_name, encodings.sim.products))
    inputs = {
        op: statistics.request_input(op, PatchMoments)
        for op, layer in encodings.layers.items()
        if layer.options.rounding == "compensated" and layer.rounded is None and op.product
        # A shared weight would be stored for each call.
        if _name(op) is None or calls[_name(op)] == 1
    }
    yield
    for op in progress.track(inputs, "rounding weights", len(inputs)) if inputs else ():
        if (layer := encodings.layers[op]).rounded is None:  # unless a user's algorithm rounded it
            layer.rounded = _rounded(layer, op.as_product, inputs[op])


def _name(op: Op) -> str | None:
    return op.operands.names[0] if op.operands else None


def _rounded(layer: LayerEncoding, product: Product, seen: PatchMoments) -> Tensor:
    matrix = product.matrix(layer.weight).float()
    scale, zero_point = (
        product.matrix(part.float().expand_as(layer.weight))[..., 0]
        for part in layer.qparams.broadcast(layer.weight)
    )
    low, high = layer.qparams.limits
    limits = low - zero_point, high - zero_point
    steps = matrix * scale.reciprocal()[..., None]
    factors = layer.input_factors
    by_patch = torch.ones_like(matrix[:, 0]) if factors is None else product.by_patch(factors)
    is_centred = layer.options.bias_correction and layer.bias is not None  # the bias takes the mean
    digest = hashlib.blake2b(b"".join(map(raw_bytes, (steps, by_patch, *limits)))).digest()
    if (key := (digest, is_centred)) not in seen.roundings:
        nearest = steps.round().clamp(*(limit[..., None] for limit in limits))
        found = [_compensated(steps, nearest, limits, seen, by_patch, is_centred), nearest]
        if seen.held:
            patches = torch.cat(seen.held, 1) * by_patch[:, None]
            patches -= is_centred * patches.mean(1, keepdim=True)
            found.sort(key=lambda it: float(((it - steps) * scale[..., None] @ patches.mT).norm()))
        seen.roundings[key] = found[0].short()
    return product.like(seen.roundings[key] * scale[..., None], layer.weight)


def _compensated(
    steps: Tensor,
    nearest: Tensor,
    limits: _Limits,
    seen: PatchMoments,
    by_patch: Tensor,
    is_centred: bool,
) -> Tensor:
    rounded = nearest.clone()
    for place, moments in seen.blocks(is_centred):
        moments = moments * by_patch[:, place, None] * by_patch[:, None, place]
        diagonal = moments.diagonal(dim1=1, dim2=2)
        damping = _LEAST_DAMPING + _DAMPING_PER_SHORTAGE * moments.shape[1] / seen.patches
        level = diagonal.mean(1, keepdim=True)
        diagonal += torch.where(level > 0, damping * level, 1.0)
        if (upper := upper_factor(moments)) is not None:
            grid = torch.ones(()), *limits
            rounded[..., place] = in_turn(steps[..., place].mT, upper, lambda _: grid).mT  # noqa: B023
    return rounded


def upper_factor(moments: Tensor) -> Tensor | None:
    """Upper triangular U with U·Uᵀ equal to the moments, or None if they are not positive definite.

    This reversed Cholesky factor is the inverse of the factor that GPTQ takes from the inverse
    matrix.
    """
    factor, failed = torch.linalg.cholesky_ex(moments.flip(1, 2))
    return None if failed.any() or not factor.isfinite().all() else factor.flip(1, 2)


def in_turn(
    exact: Tensor,
    upper: Tensor,
    grid: Callable[[Tensor], tuple[Tensor, Tensor, Tensor]],
    at_once: int = _COLUMNS_AT_ONCE,
) -> Tensor:
    """Rounds weights of (groups, inputs, outputs) by GPTQ, and returns their steps from zero.

    `grid` is called with each run of inputs, as adjusted for the errors so far. It returns their
    scale and their lowest and highest step, each as (groups, outputs).
    """
    carry = (upper / upper.diagonal(dim1=1, dim2=2)[:, None]).mT.contiguous()
    exact = exact.contiguous()
    errors, steps = torch.zeros_like(exact), torch.empty_like(exact)
    # Single rows go through numpy, whose calls cost far less.
    carried, given, lost, found = (it.numpy() for it in (carry, exact, errors, steps))
    for start in range(0, exact.shape[1], at_once):
        run = slice(start, start + at_once)
        shift = carry[:, run, :start] @ errors[:, :start]
        moved = torch.linalg.solve_triangular(carry[:, run, run], shift, upper=False)
        scale, low, high = (it.numpy() for it in grid(exact[:, run] + moved))
        wanted = (exact[:, run] + shift).numpy()
        for row in range(start, start + wanted.shape[1]):
            nearby = carried[:, row : row + 1, start:row] @ lost[:, start:row]
            levels = np.rint((wanted[:, row - start] + nearby[:, 0]) / scale)
            found[:, row] = np.minimum(np.maximum(levels, low), high)
            lost[:, row] = given[:, row] - found[:, row] * scale
    return steps
