"""Quantizes one matrix in blocks: activation-aware scaling, a search for each scale, and GPTQ."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from pipeline.quantize.algorithms.gptq import in_turn, upper_factor
from pipeline.quantize.blocks import ROWS_AT_ONCE, SMALLEST_BLOCK, Blocks, BlockScheme, packed

# The scales to try, as multiples of the min-max scale. A negative one mirrors a symmetric block.
_SIGNED = torch.tensor([*range(80, 118, 3), *range(-100, -122, -5)]) / 100
_UNSIGNED = torch.arange(76, 108, 3) / 100
_HEADROOM = 1.25  # of a row's largest scale, since GPTQ moves the weights
_STRENGTHS = 0.0, 0.3, 0.5, 0.7, 0.9
_WIDEST_FACTOR = 100.0
# Moments are shrunk towards their diagonal, so that they generalise to other text.
_SHRINKAGE, _SHRINKAGE_PER_SHORTAGE, _DAMPING = 0.05, 0.3, 0.2


class _Order(NamedTuple):
    inputs: Tensor  # in the order of quantizing, like the other fields
    importance: Tensor  # the cost of an error in each input's weight, after any GPTQ
    upper: Tensor | None = None  # for GPTQ: the triangular factor of their moments


class Moments:
    """The second moments of one input, shared by the matrices that read it.

    `readers` has each of those matrices, with the gradient's energy at each of its outputs.
    """

    def __init__(self, sums: Tensor, rows: int, readers: Sequence[tuple[Tensor, Tensor]]) -> None:
        self._readers, self._moments = readers, sums.nan_to_num_(0, 0, 0)
        diagonal = sums.diagonal()
        level = float(diagonal.median()) or float(diagonal.mean()) or 1.0
        diagonal *= 1 + _SHRINKAGE + _SHRINKAGE_PER_SHORTAGE * len(sums) / max(rows, 1)
        diagonal += _DAMPING * level
        sums /= level
        self._factors: dict[float | str, Tensor | None] = {0.0: None}

    def factors(self, strength: float | Literal["auto"]) -> Tensor | None:
        """The factors that scale the input. A small factor enlarges that input's weights, which
        then get finer levels."""
        if strength not in self._factors:
            if strength == "auto":
                self._factors[strength] = min(map(self.factors, _STRENGTHS), key=self._error)
            else:
                found = (self._usual_weights.square() / self._importance) ** (float(strength) / 4)
                found = found / found.median()
                self._factors[strength] = found.clamp(1 / _WIDEST_FACTOR, _WIDEST_FACTOR)
        return self._factors[strength]

    def ordered(self, scheme: BlockScheme) -> _Order:
        """The order of quantizing. The strongest inputs come first, while others can still make up
        for their errors. A block's inputs stay together, so that the file needs no permutation."""
        factors = self.factors(scheme.equalize)
        factors = torch.ones(len(self._moments)) if factors is None else factors
        energies = self._moments.diagonal() * factors.square()
        by_block = energies.reshape(-1, scheme.block_size)
        order = by_block.argsort(1, descending=True)
        order += torch.arange(0, len(factors), scheme.block_size)[:, None]
        order = order[by_block.mean(1).argsort(descending=True)].flatten()
        upper = upper_factor(self._moments[order][:, order][None]) if scheme.gptq else None
        if upper is None:
            return _Order(order, energies[order])
        upper *= factors[order, None]
        return _Order(order, upper[0].diagonal().square(), upper)

    @cached_property
    def _importance(self) -> Tensor:
        order, importance, _ = self.ordered(BlockScheme(4, 1, True, gptq=True))
        return importance[order.argsort()]

    @cached_property
    def _usual_weights(self) -> Tensor:
        """The typical size of each input's weights, with every row normalised."""
        parts = (part for matrix, _ in self._readers for part in matrix.split(ROWS_AT_ONCE))
        sums = sum(torch.nn.functional.normalize(part).square().sum(0) for part in parts)
        return torch.as_tensor(sums).sqrt().clamp(min=1e-6)

    def _error(self, factors: Tensor | None) -> float:
        """The error with these factors, predicted from the range of each block."""
        factors = torch.ones(len(self._moments)) if factors is None else factors
        size = 2 * SMALLEST_BLOCK if len(factors) % (2 * SMALLEST_BLOCK) == 0 else SMALLEST_BLOCK
        costs, total = (self._importance * factors.square()).reshape(-1, size).sum(1), 0.0
        for matrix, energies in self._readers:
            for rows, own in zip(
                *(it.split(ROWS_AT_ONCE) for it in (matrix, energies)), strict=True
            ):
                peaks = (rows / factors).abs_().reshape(len(rows), -1, size).amax(2)
                total += float(own @ peaks.square() @ costs)
        return total


def round_matrix(matrix: Tensor, scheme: BlockScheme, moments: Moments | None) -> Blocks:
    """Quantizes a matrix of (outputs, inputs). `moments` is None for an embedding table."""
    if moments is None or scheme == scheme.plain:
        scheme, factors = scheme._replace(gptq=False, equalize=0.0), None
        order = _Order(torch.arange(matrix.shape[1]), torch.ones(matrix.shape[1]))
    else:
        factors, order = moments.factors(scheme.equalize), moments.ordered(scheme)
    parts = [
        _rounded(rows if factors is None else rows / factors, scheme, order)
        for rows in matrix.split(ROWS_AT_ONCE)
    ]
    levels, codes, units, zero_points = map(torch.cat, zip(*parts, strict=True))
    found = Blocks(scheme, levels, codes, units, zero_points, factors)
    return replace(found, zero_points=None) if scheme.symmetric else found


def _rounded(rows: Tensor, scheme: BlockScheme, ordered: _Order) -> tuple[Tensor, ...]:
    """The parts of `Blocks`, for some rows."""
    size, top = scheme.block_size, 2**scheme.bits - 1
    order, importance, upper = ordered
    exact = rows.T[order]
    blocks, importance = exact.unflatten(0, (-1, size)), importance.reshape(-1, size)
    largest = _min_max(blocks, scheme).abs().amax(0).clamp(min=1e-20)
    units = largest * (_HEADROOM if scheme.gptq or scheme.scale_search else 1) / _most(scheme)
    chosen: list[tuple[Tensor, Tensor]] = []

    def grid(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        code, zero = _fitted(values[0], importance[len(chosen)], units, scheme)
        chosen.append((code, zero))
        return (code * units)[None], -zero[None], top - zero[None]

    if upper is not None:
        steps = in_turn(exact[None], upper, grid, size)[0]
    else:
        grids = ((block, *grid(block[None])) for block in blocks)
        steps = torch.cat(
            [(it / scale).round_().clamp_(low, high) for it, scale, low, high in grids]
        )
    codes, zeros = map(torch.stack, zip(*chosen, strict=True))
    levels = (steps.unflatten(0, (-1, size)) + zeros[:, None]).flatten(0, 1).byte()
    levels, places = levels[order.argsort()].T.unflatten(1, (-1, size)), order[::size].argsort()
    codes = codes[places].T.to(torch.int8 if scheme.symmetric else torch.uint8)
    return packed(levels, scheme.bits), codes, units[:, None], zeros[places].T.byte()


def _most(scheme: BlockScheme) -> int:
    return 127 if scheme.symmetric else 255


def _min_max(blocks: Tensor, scheme: BlockScheme) -> Tensor:
    """The min-max scales for (..., values of a block, outputs). A symmetric block's peak gets the
    extra negative level."""
    low, high = blocks.amin(-2).clamp(max=0), blocks.amax(-2).relu()
    if scheme.symmetric:
        return torch.where(high > -low, high, low) / -(2 ** (scheme.bits - 1))
    return (high - low) / (2**scheme.bits - 1)


def _fitted(
    values: Tensor, importance: Tensor, units: Tensor, scheme: BlockScheme
) -> tuple[Tensor, Tensor]:
    """For (values of a block, outputs): the codes and zero points with the least weighted error."""
    top, codes = 2**scheme.bits - 1, _min_max(values, scheme)[None] / units
    if scheme.scale_search:
        codes = (codes * (_SIGNED if scheme.symmetric else _UNSIGNED)[:, None]).round()
    codes = (codes.abs() - 1e-3).ceil().clamp(1, _most(scheme)).copysign(codes)
    if scheme.symmetric:
        zeros = torch.full_like(codes, (top + 1) // 2)
    else:
        middle = (values.amin(0).clamp(max=0) + values.amax(0).relu()) / 2
        zeros = top / 2 - middle / (codes * units)
        if scheme.scale_search:
            codes, zeros = codes.repeat(2, 1), torch.cat([zeros.floor(), zeros.floor() + 1])
        zeros = zeros.round().clamp(0, top)
    if not scheme.scale_search:
        return codes[0], zeros[0]
    errors = []
    for code, zero in zip(codes, zeros, strict=True):
        steps = values / (code * units)
        errors.append(importance @ steps.round().clamp_(-zero, top - zero).sub_(steps).square_())
    best = (torch.stack(errors) * codes.square()).argmin(0, keepdim=True)
    return codes.gather(0, best)[0], zeros.gather(0, best)[0]
