"""Weighs a model's outputs, so that errors in small values count beside those in large ones.

An output, a channel or a sample that is far quieter than the others is scaled up to their level.
Where there is none, as in most classifiers, the balanced error is the pooled one.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property

import torch
from torch import Tensor

from pipeline.data.batch import Batch
from pipeline.metrics.output_errors import (
    QUIET,
    SAMPLE_VALUES,
    Channels,
    channel_axes,
    without_masks,
)
from pipeline.metrics.padding import Padding
from pipeline.models.base import along

_SILENT = 1e-12  # of the mean energy


class Balance:
    """Computes the weights. Add every batch before reading any weight.

    `axes` has the channel axis of each output that counts.
    """

    def __init__(self, axes: Mapping[str, int | None]) -> None:
        self.axes = axes
        self._outputs = {path: _Output(axis) for path, axis in axes.items()}

    def add(self, batch: Batch, reference: Mapping[str, Tensor]) -> None:
        for path in self._outputs.keys() & reference.keys():  # an early exit gives fewer outputs
            self._outputs[path].add(reference[path], batch)

    @cached_property
    def is_pooled(self) -> bool:
        """Whether nothing needs scaling."""
        return set(self._gains.values()) <= {1} and all(o.is_even for o in self._outputs.values())

    def weights(self, path: str, reference: Tensor, batch: Batch) -> Tensor:
        """A factor for each value, which is 0 at padding and at a mask's values."""
        return self._gains[path] * self._outputs[path].weights(reference.detach(), batch)

    @cached_property
    def _gains(self) -> dict[str, float]:
        for own in self._outputs.values():
            own.settle()
        energies = [own.energy * own.carries_signal for own in self._outputs.values()]
        gains = _gains(torch.tensor(energies, dtype=torch.float64)).tolist()
        return dict(zip(self.axes, gains, strict=True))


def weighted(tensor: Tensor, weights: Tensor) -> Tensor:
    return tensor.masked_fill(weights == 0, 0) * weights


class _Output:
    def __init__(self, usual_axis: int | None) -> None:
        self._usual_axis = usual_axis
        self._channels: list[Channels] | None = None
        self._flat = Channels(1, 1)
        self._sample_levels: list[Tensor] = []
        self._has_masks, self._are_probabilities = False, True
        self._axis, self._gains = 0, torch.ones(1, dtype=torch.float64)
        self.energy, self.carries_signal, self.is_even = 0.0, False, True

    def add(self, reference: Tensor, batch: Batch) -> None:
        if not reference.numel():
            return
        padding = Padding(batch)
        values, counts = _counted(reference, padding)
        real = padding.dropped(values)
        self._has_masks |= not padding.dropped(counts).all()
        self._are_probabilities &= bool(real.min() >= 0 and real.max() <= 1)
        self._sample_levels.append(_sample_levels(values, counts, batch))
        if self._channels is None:
            axes = channel_axes(values.shape, self._usual_axis)
            self._channels = [Channels(axis, values.shape[axis]) for axis in axes]
        # An axis that holds padding, or whose length varies, counts positions.
        self._channels = [
            own
            for own in self._channels
            if values.shape[own.axis : own.axis + 1] == own.energy.shape
            and (real is values or own.axis == values.ndim - 1)
        ]
        for own in self._channels:
            own.add(real, real)
        self._flat.add(*[real.reshape(-1, 1)] * 2)

    def settle(self) -> None:
        """Picks the channel axis whose levels are most uneven, and computes its gains."""
        self.energy = float(self._flat.energy)
        self.carries_signal = self._flat.values == 1 or bool(self._flat.carries_signal)
        for own in self._channels or ():
            if (gains := _gains(own.levels)).max() > self._gains.max():
                self._axis, self._gains = own.axis, gains
                self.energy = float((own.energy * gains.square()).sum())
        found = [self._gains, *map(self._sample_gains, self._sample_levels)]
        self.is_even = not self._has_masks and all(own.max() == 1 for own in found)

    def weights(self, reference: Tensor, batch: Batch) -> Tensor:
        if not reference.numel():
            return torch.ones_like(reference)
        values, counts = _counted(reference, Padding(batch))
        weights = counts.double()
        # Otherwise the axis is the batch's.
        if values.shape[self._axis : self._axis + 1] == self._gains.shape:
            weights = weights * along(self._gains, values, self._axis)
        gains = self._sample_gains(_sample_levels(values * weights, counts, batch))
        return weights * along(gains, values, 0)

    def _sample_gains(self, levels: Tensor) -> Tensor:
        """Scales quiet samples up, except probabilities: low ones mean nothing was found."""
        mean = self.energy / max(self._flat.values, 1)
        is_quiet = (levels < QUIET * mean) & (levels > _SILENT * mean)
        return (mean / levels).sqrt().where(is_quiet & (not self._are_probabilities), 1)


def _counted(reference: Tensor, padding: Padding) -> tuple[Tensor, Tensor]:
    """The values with zeros at padding and attention masks, and a mask of all other positions."""
    values = without_masks(*[padding.zeroed(reference)] * 2)[0]
    return values, padding.zeroed(values == reference)


def _sample_levels(values: Tensor, counts: Tensor, batch: Batch) -> Tensor:
    """Each sample's mean square, or NaN if the output has too few values for each sample."""
    if values.shape[:1] != (len(batch),) or values[0].numel() < SAMPLE_VALUES:
        return torch.tensor([torch.nan], dtype=torch.float64)
    return values.flatten(1).square().sum(1) / counts.flatten(1).sum(1)


def _gains(levels: Tensor) -> Tensor:
    """The factors that raise the quiet levels to the mean of the others.

    Levels of 0 are ignored.
    """
    is_quiet = (levels > 0) & (levels < QUIET * levels[levels > 0].mean() / 2)
    return (levels[(levels > 0) & ~is_quiet].mean() / levels).sqrt().where(is_quiet, 1)
