"""An output's error, with each channel and each sample measured on its own scale.

The largest values dominate a pooled SQNR: boxes in pixels hide scores that all became zero.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from pipeline.core.results import RUINED_DB
from pipeline.metrics.error_sums import ErrorSums, decibels, is_mask
from pipeline.metrics.padding import Padding

_RUINED_NOISE = 10 ** (-RUINED_DB / 10)
_DEAD = 1e-12  # of the median channel's energy. float32 leaves this much in an unused channel
_CONSTANT = 1e-10  # variance over energy
# One of many channels can fall this far below the whole output by chance, and further if it has few
# values.
_CHANCE_DB, _CHANCE_WITH_FEW_DB, _FEW_VALUES = 10.0, 25.0, 30
_RARE_PEAK, _RARE_COUNT = 0.1, 4.0
# Mean square over squared peak. It is higher for a small quantity than for a rare event.
_STEADY = 0.2
QUIET = 1 / 16  # of the mean energy
_SAME_KIND = 1 / 100  # of the mean variation
_LONG_AXIS, _SMOOTH_STEP = 32, 100.0  # the step is between neighbours' energies
_MOSTLY_OFF = 0.25
SAMPLE_VALUES = 8  # fewer can all be near zero by chance


def without_masks(reference: Tensor, candidate: Tensor) -> tuple[Tensor, Tensor]:
    """Both tensors in float64, zeroed where either is not finite or both hold an attention mask."""
    reference, candidate = reference.double(), candidate.double()
    dropped = ~(reference.isfinite() & candidate.isfinite())
    dropped |= is_mask(reference) & is_mask(candidate)
    if not dropped.any():
        return reference, candidate
    return reference.masked_fill(dropped, 0), candidate.masked_fill(dropped, 0)


def channel_axes(shape: Sequence[int], usual: int | None) -> list[int]:
    """The axes that may hold channels: the graph's own, axis 1, the last and the shortest."""
    if usual is None:
        return []
    axes = [axis for axis in range(1, len(shape)) if shape[axis] > 1]
    shortest = min(axes, key=lambda axis: shape[axis], default=None)
    return [axis for axis in axes if axis in (usual % len(shape), shortest, 1, len(shape) - 1)]


class Channels:
    """Sums for each position along one axis. Its tensors must come from `without_masks`."""

    def __init__(self, axis: int, count: int) -> None:
        self.axis, self.values = axis, 0
        self.energy, self.error, self._total = torch.zeros(3, count, dtype=torch.float64)
        self._low, self._high, self._nonzero = torch.zeros(3, count, dtype=torch.float64)

    def add(self, reference: Tensor, candidate: Tensor) -> None:
        others = [axis for axis in range(reference.ndim) if axis != self.axis]
        self.values += reference.numel() // len(self.energy)
        self.energy += reference.square().sum(others)
        self.error += (reference - candidate).square_().sum(others)
        self._total += reference.sum(others)
        self._nonzero += reference.count_nonzero(others)
        self._low = self._low.minimum(reference.amin(others))
        self._high = self._high.maximum(reference.amax(others))

    @property
    def variation(self) -> Tensor:
        """Each channel's energy about its mean."""
        return (self.energy - self._total.square() / self.values).clamp_min(0)

    @property
    def carries_signal(self) -> Tensor:
        """False for a channel that is dead or constant."""
        is_alive = self.energy > _DEAD * self.energy.median()
        return is_alive & (self.variation > _CONSTANT * self.energy)

    @property
    def rare(self) -> Tensor:
        """A mask of the probabilities that seldom rise, or stay low and uneven.

        These are pooled.
        """
        peaks = self.energy / self._high.square()  # how many values at the peak have that energy
        is_low = (self._high < _RARE_PEAK) & (peaks < _STEADY * self.values)
        return self._probabilities & ((peaks < _RARE_COUNT) | is_low)

    @property
    def levels(self) -> Tensor:
        """The signal energy that each channel's error is compared with. It is 0 for a dead channel.

        A logit that varies as much as the others can be small by chance, and so can a ReLU that is
        mostly off. Their level is therefore at least QUIET times the mean level.
        """
        live, variation = self.carries_signal, self.variation
        levels = torch.where(self.rare, self.energy[self._probabilities & live].mean(), self.energy)
        by_chance = variation >= _SAME_KIND * variation[live].mean()
        by_chance |= self._nonzero < _MOSTLY_OFF * self.values
        return levels.maximum(QUIET * levels[live].mean() * by_chance).where(live, 0)

    @property
    def noise(self) -> Tensor:
        """Each channel's squared error over its level, and 0 where it carries no signal."""
        live = self.carries_signal
        error = torch.where(self.rare, self.error[self._probabilities & live].mean(), self.error)
        return (error / self.levels).where(live, 0)

    @property
    def ruined(self) -> list[int]:
        """The channels that are under RUINED_DB, and also far worse than the output as a whole."""
        chance = _CHANCE_DB if self.values >= _FEW_VALUES else _CHANCE_WITH_FEW_DB
        by_chance = self.error.sum() / self.energy.sum() * 10 ** (chance / 10)
        is_ruined = (self.noise > by_chance.clamp_min(_RUINED_NOISE)) & ~self._tapering
        return is_ruined.nonzero().flatten().tolist()

    @property
    def variation_noise(self) -> float:
        """The worst channel's squared error over its variation, which an offset cannot hide."""
        counts = self.carries_signal & ~self.rare & (self._nonzero >= _MOSTLY_OFF * self.values)
        return float((self.error / self.variation).where(counts, 0).max())

    @property
    def _tapering(self) -> Tensor:
        """A mask of the quiet positions on a long, smooth axis, such as the ends of a windowed
        sound.
        """
        steps = self.energy[self.carries_signal].log().diff().abs()
        is_smooth = len(steps) >= _LONG_AXIS and bool(steps.max() < math.log(_SMOOTH_STEP))
        return (self.energy < QUIET * self.energy.mean()) & is_smooth

    @property
    def _probabilities(self) -> Tensor:
        return (self._low >= 0) & (self._high <= 1)


@dataclass
class OutputFigures:
    """The error figures of one output. An SQNR is None if there is no error or no signal."""

    state: str
    sqnr_db: float | None = None
    nan_values: int = 0
    changed_share: float | None = None  # for integers, leaving out positions where both sides are 0
    variation_sqnr_db: float | None = None
    channel_axis: int | None = None
    worst_channel: int | None = None
    worst_channel_sqnr_db: float | None = None
    ruined_channels: list[int] = field(default_factory=list)
    worst_sample: int | None = None
    worst_sample_sqnr_db: float | None = None
    ruined_samples: int = 0


class OutputErrors:
    """Streams one output of a model against the reference's."""

    def __init__(self, channel_axis: int | None, only_pooled: bool = False) -> None:
        self.pooled, self._only_pooled = ErrorSums(), only_pooled
        self.is_unmatched = False  # the model lacks this output, or gives it in another shape
        self._nans = self._nonzero_integers = 0
        self._usual_axis = channel_axis
        self._channels: list[Channels] | None = None
        self._worst_sample: tuple[float, int | None] = 0.0, None  # its noise and its index
        self._ruined_samples = 0
        self._flat = Channels(1, 1)  # all values as one channel, for outputs that have none

    def add(
        self, reference: Tensor, candidate: Tensor, padding: Padding, indices: Sequence[int]
    ) -> None:
        if reference.shape != candidate.shape:
            self.is_unmatched = True
            return
        self.pooled.add(padding.dropped(reference), padding.dropped(candidate))
        if self.pooled.mismatches is not None:
            self._nonzero_integers += int(((reference != 0) | (candidate != 0)).sum())
        if not reference.is_floating_point() or not reference.numel():
            return
        if self.pooled.nonfinite:
            self._nans += int(padding.dropped(candidate).isnan().count_nonzero())
        if self._only_pooled:
            return
        pair = without_masks(padding.zeroed(reference), padding.zeroed(candidate))
        if reference.shape[:1] == (len(indices),) and reference[0].numel() >= SAMPLE_VALUES:
            self._add_samples(*pair, indices)
        real = [padding.dropped(side) for side in pair]
        shape = real[0].shape
        if self._channels is None:
            axes = channel_axes(shape, self._usual_axis)
            self._channels = [Channels(axis, shape[axis]) for axis in axes]
        # An axis whose length varies counts positions, not channels.
        self._channels = [
            own for own in self._channels if shape[own.axis : own.axis + 1] == own.energy.shape
        ]
        for own in self._channels:
            own.add(*real)
        if not self._channels:
            self._flat.add(*(side.reshape(-1, 1) for side in real))

    def _add_samples(self, reference: Tensor, candidate: Tensor, indices: Sequence[int]) -> None:
        energy = reference.flatten(1).square().sum(1)
        noise = ((reference - candidate).flatten(1).square_().sum(1) / energy).where(energy > 0, 0)
        # Probabilities that are all low mean that nothing was found.
        if reference.min() >= 0 and reference.max() <= 1:
            noise = noise.where(reference.flatten(1).amax(1) >= _RARE_PEAK, 0)
        self._ruined_samples += int((noise > _RUINED_NOISE).sum())
        if float(noise.max()) > self._worst_sample[0]:
            self._worst_sample = float(noise.max()), indices[int(noise.argmax())]

    def figures(self) -> OutputFigures:
        if self.is_unmatched:
            return OutputFigures("not_measured")
        channels, changed = self._channels or [], self.pooled.mismatches
        worst = max(channels, key=lambda own: (bool(own.ruined), own.noise.max()), default=None)
        noise = 0.0 if worst is None else float(worst.noise.max())
        return OutputFigures(
            state=self.pooled.state,
            sqnr_db=self.pooled.sqnr_db,
            nan_values=self._nans,
            changed_share=None if changed is None else changed / max(self._nonzero_integers, 1),
            variation_sqnr_db=_db(max(own.variation_noise for own in channels or [self._flat])),
            channel_axis=worst.axis if worst else None,
            worst_channel=int(worst.noise.argmax()) if worst and noise else None,
            worst_channel_sqnr_db=_db(noise),
            ruined_channels=worst.ruined if worst else [],
            worst_sample=self._worst_sample[1],
            worst_sample_sqnr_db=_db(self._worst_sample[0]),
            ruined_samples=self._ruined_samples,
        )


def _db(noise: float | Tensor) -> float | None:
    return decibels(float(noise)) if 0 < noise < math.inf else None
