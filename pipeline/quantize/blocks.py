"""The stored form of a matrix whose rows are quantized in blocks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from pipeline.quantize.recipe import LayerRecipe
from pipeline.quantize.simulator.parts import Op, QuantSim

SMALLEST_BLOCK = 16  # the smallest that onnxruntime supports
ROWS_AT_ONCE = 2048  # keeps the work on a large output layer in the processor's cache


class BlockScheme(NamedTuple):
    """The format and the methods with which one matrix is quantized."""

    bits: int
    block_size: int
    symmetric: bool
    gptq: bool = False
    scale_search: bool = False
    equalize: float | Literal["auto"] = 0.0

    @classmethod
    def of(cls, recipe: LayerRecipe, inputs: int) -> BlockScheme:
        """The scheme for rows of `inputs` weights. The block size is halved until it divides a
        row."""
        own = recipe.weights
        size = min(own.block_size or 0, inputs & -inputs)
        methods = own.rounding == "compensated", own.scale_search and own.bits < 8
        return cls(own.bits, size, own.symmetric, *methods, recipe.activations.equalize)

    @property
    def plain(self) -> BlockScheme:
        """The same format, with min-max scales and the nearest levels."""
        return BlockScheme(self.bits, self.block_size, self.symmetric)

    def stored_bytes(self, outputs: int, inputs: int) -> int:
        blocks = inputs // self.block_size
        zero_points = 0 if self.symmetric else -(-blocks * self.bits // 8)
        return outputs * (inputs * self.bits // 8 + blocks + zero_points + 4)


@dataclass(frozen=True)
class Blocks:
    """A quantized matrix. Each weight is `(level - zero point) * code * unit * factor`.

    A block's scale is stored as one byte, its code, which multiplies a float unit for the row.
    """

    scheme: BlockScheme
    levels: Tensor  # (outputs, blocks, bytes of a block), packed with the low bits first
    codes: Tensor  # (outputs, blocks). A negative code lets a symmetric block use its extra level
    units: Tensor  # (outputs, 1)
    zero_points: Tensor | None  # (outputs, blocks). None: the middle level
    factors: Tensor | None = None  # for each input, from activation-aware scaling

    def matrix(self, rows: slice | Tensor = slice(None)) -> Tensor:
        """The dequantized weights, as (outputs, inputs)."""
        levels, bits = self.levels[rows], self.scheme.bits
        if bits == 4:
            levels = torch.stack([levels & 15, levels >> 4], -1).flatten(-2)
        zeros = 2 ** (bits - 1) if self.zero_points is None else self.zero_points[rows][..., None]
        scales = self.codes[rows] * self.units[rows]
        values = levels.float().sub_(zeros).mul_(scales[..., None]).flatten(-2)
        return values if self.factors is None else values.mul_(self.factors)

    def input_error(self, inputs: Tensor) -> Tensor:
        """The error that the kernel adds to its (rows, inputs), by quantizing each block to
        int8."""
        factors = 1 if self.factors is None else self.factors
        blocks = (inputs * factors).unflatten(1, (-1, self.scheme.block_size))
        steps = blocks.abs().amax(2, keepdim=True).clamp_(min=1e-30) / 127
        return (blocks / steps).round_().mul_(steps).sub_(blocks).flatten(1).div_(factors)


def packed(levels: Tensor, bits: int) -> Tensor:
    """Packs 4-bit levels two to a byte, along the last axis."""
    if bits == 8:
        return levels
    levels = torch.nn.functional.pad(levels, (0, levels.shape[-1] % 2))
    return levels[..., ::2] | levels[..., 1::2] << 4


def matrix_of(sim: QuantSim, op: Op) -> Tensor:
    """A linear layer's weight as (outputs, inputs), or an embedding table."""
    weight = sim.constants[sim.weight_of(op)]
    return weight.T if op.product and op.product.inputs_first else weight
