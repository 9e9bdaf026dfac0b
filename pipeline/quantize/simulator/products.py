"""A conv or a linear as a matrix product, whatever the form and layout of its weight."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class Operands:
    """Where a conv or a linear with stored weights has its operands, among those that it reads."""

    input: int
    weight: int
    bias: int | None
    output_axis: int | None  # of the weight; a grouped transposed conv has none
    # The model's names for the weight and any bias. None for one that is worked out from others.
    names: tuple[str | None, ...]


@dataclass(frozen=True)
class Product:
    """A linear has no kernel."""

    kernel: tuple[int, ...] = ()
    stride: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    padding: tuple[tuple[int, int], ...] = ()
    groups: int = 1
    inputs_first: bool = False  # the weight is stored as (inputs, outputs)

    @property
    def channel_axis(self) -> int:
        """Of its input and its output. Counted from the end, since a batch axis is optional."""
        return -1 - len(self.kernel)

    @property
    def output_axis(self) -> int:
        return int(self.inputs_first)

    def matrix(self, weight: Tensor) -> Tensor:
        """The weight as (groups, outputs of a group, values of a patch)."""
        rows = weight.T if self.inputs_first else weight
        return rows.reshape(self.groups, len(rows) // self.groups, -1)

    def like(self, matrix: Tensor, weight: Tensor) -> Tensor:
        """The reverse of `matrix`."""
        values = matrix[0].T if self.inputs_first else matrix.reshape(weight.shape)
        return torch.empty_like(weight).copy_(values)

    def scaled(
        self, weight: Tensor, inputs: Tensor | None = None, outputs: Tensor | None = None
    ) -> Tensor:
        """The weight, times a factor for each input channel and for each output channel."""
        matrix = self.matrix(weight)
        if inputs is not None:
            matrix = matrix * self.by_patch(inputs)[:, None]
        if outputs is not None:
            matrix = matrix * outputs.reshape(self.groups, -1, 1)
        return self.like(matrix, weight)

    def by_patch(self, per_channel: Tensor) -> Tensor:
        """A value for each input channel, as (groups, values of a patch)."""
        taps = per_channel.reshape(self.groups, -1, *[1] * len(self.kernel))
        return taps.expand(-1, -1, *self.kernel).flatten(1)

    def windows(self, x: Tensor) -> Tensor:
        """A view of what each output position reads: (samples, *positions, channels, *kernel)."""
        rank = len(self.kernel)
        if not rank:
            return x.reshape(-1, x.shape[-1])
        x = x.reshape(-1, *x.shape[self.channel_axis :])
        x = functional.pad(x, [side for pair in reversed(self.padding) for side in pair])
        for axis in range(rank):
            span = self.dilation[axis] * (self.kernel[axis] - 1) + 1
            x = x.unfold(2 + axis, span, self.stride[axis])[..., :: self.dilation[axis]]
        return x.movedim(1, 1 + rank)
