"""A tensor's values, weighted by their squared gradients, and the range with the least error.

To first order, an error e in a value with gradient g adds (g·e)² to the output's squared error. The
sum of those terms is a range's *noise*.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipeline.models.quant_params import QuantParams

# Bins come from the leading bits of a float: 8 for each power of two, on each side of zero.
_SHIFT, _BINS, _ABOVE_FIRST_PEAK = 20, 136, 24
_FINE_SHIFT, _FEWEST_BINS = 18, 8
# The least drawn from feature maps. Every token is used, since one may hold the outliers.
_POSITIONS = 4096
_VALUES = 2**21  # how many are drawn from a tensor without channels
# A value without a gradient, such as a ReLU's negative input, may get one once it is clipped.
_LEAST_WEIGHT = 0.1  # of its channel's mean
# Rounding errors tend to cancel. The errors of values that are clipped, or rounded to zero, have
# one sign and come in patches, so they add up and get more weight.
_CLIPPING_WEIGHT, _VANISHING_WEIGHT = 4.0, 16.0
_SHARES_OF_THE_PEAK = 2.0 ** -np.linspace(0, 6, 37)
_HEADROOMS = np.array([1.0, 1.2, 1.5])


class Limits(NamedTuple):
    """The constraints on a range."""

    qparams: QuantParams
    useful: tuple[float, float] = (-math.inf, math.inf)  # values beyond these act like these
    highest: float = math.inf


def prime_from(least: int) -> int:
    """The first prime from `least` on. A prime stride does not keep hitting the same image
    columns."""
    numbers = itertools.count(max(least, 1))
    return next(n for n in numbers if all(n % d for d in range(2, math.isqrt(n) + 1)))


def by_channel(value: Tensor, axis: int | None) -> Tensor:
    """The values as (positions, channels)."""
    if axis is None or value.ndim < -axis:
        return value.reshape(-1, 1)
    return value.movedim(axis, -1).reshape(-1, value.shape[axis])


def drawn(value: Tensor, axis: int | None, samples: int) -> tuple[Tensor, int]:
    """Evenly spaced rows of `by_channel`, and their stride. `samples` is the size of the whole
    data."""
    if axis is None:
        stride = prime_from(math.prod(value.shape[1:]) * samples // _VALUES)
    else:
        stride = prime_from(math.prod(value.shape[axis:][1:]) * (axis < -1) * samples // _POSITIONS)
    rows = by_channel(value, axis)
    return rows[min(stride, len(rows)) // 2 :: stride].float(), stride


class Histogram:
    """A histogram for each channel and each half of the samples, so that a range fitted to one half
    can be checked on the other."""

    def __init__(self, axis: int | None, samples: int) -> None:
        self.axis, self._samples, self._first_bin, self._rows = axis, samples, 0, 0
        self._weights = torch.zeros(2, 0, 2, _BINS)  # half, channel, sign, bin
        self._peaks = torch.zeros(2, 0, 2)
        self._sums = torch.zeros(2, 0, dtype=torch.float64)
        self.is_reached = False  # whether any finite gradient, even zero, has reached it
        self._judged: dict[tuple[object, ...], tuple[float, int]] = {}

    @property
    def channels(self) -> int:
        return self._peaks.shape[1]

    @property
    def has_gradients(self) -> bool:
        return any(len(weights) for *_, weights in self._filled)

    @property
    def has_both_halves(self) -> bool:
        return all(len(weights) for *_, weights in self._filled)

    @property
    def variances(self) -> Tensor:
        mean, square = self._sums / max(self._rows, 1)
        return (square - mean.square()).relu().float()

    def add(self, value: Tensor, gradient: Tensor, half: int) -> None:
        rows = by_channel(value, self.axis).float()
        if self.channels not in (0, rows.shape[1]):
            self._drop_channels()
            rows = rows.reshape(-1, 1)
        peaks = torch.stack([rows.amax(0), -rows.amin(0)], 1).relu().abs()  # not -0
        if not peaks.isfinite().all():  # a mask
            self.add(value.nan_to_num(0, 0, 0), gradient * value.isfinite(), half)
            return
        if not self.channels:
            self._start(peaks)
        self._peaks[half] = self._peaks[half].maximum(peaks)
        rows = drawn(value, self.axis, self._samples)[0].contiguous()
        weights, stride = drawn(gradient, self.axis, self._samples)
        weights = weights.square()
        self.is_reached = self.is_reached or bool(weights.isfinite().any())
        weights = weights.nan_to_num_(0, 0, 0).add_(weights.mean(0), alpha=_LEAST_WEIGHT)
        bits = rows.view(torch.int32)
        places = (bits & 0x7FFFFFFF).bitwise_right_shift_(_SHIFT).sub_(self._first_bin)
        places.clamp_(0, _BINS - 1).add_(bits >> 31, alpha=-_BINS)
        places += torch.arange(self.channels, dtype=torch.int32) * (2 * _BINS)
        found = self._weights[half].view(-1).numpy()
        np.add.at(found, places.view(-1).numpy(), weights.mul_(stride).reshape(-1).numpy())
        self._sums += torch.stack([rows.sum(0), rows.square().sum(0)])
        self._rows += len(rows)

    def peaks(self, useful: tuple[float, float], half: int | None = None) -> Tensor:
        """Each channel's largest magnitude above zero, and below zero."""
        peaks = self._peaks.amax(0) if half is None else self._peaks[half]
        return peaks.minimum(torch.tensor([useful[1], -useful[0]]))

    def noise(self, limits: Limits, factors: tuple[Tensor | None, Tensor | None]) -> float:
        """The noise on each half of the samples, with the range and the `factors` from the other
        half."""
        return self._judge(limits, factors)[0]

    def best_range(
        self, limits: Limits, factors: Tensor | None, halves: tuple[Tensor | None, Tensor | None]
    ) -> tuple[float, float]:
        """The range from all samples, with the headroom that did best on the held-out half."""
        lows, highs = self._spread(None, limits, factors).candidates(limits)
        way = self._judge(limits, halves)[1]
        return float(lows[way]), float(highs[way])

    def _judge(
        self, limits: Limits, factors: tuple[Tensor | None, Tensor | None]
    ) -> tuple[float, int]:
        given = (None if own is None else own.numpy().tobytes() for own in factors)
        key = limits.qparams.dtype, *limits[1:], *given
        if key not in self._judged:
            # With one sample there is no other half to judge by.
            halves = [n for n in (0, 1) if len(self._filled[n][2])]
            noises = np.zeros(len(_HEADROOMS) + 1)
            for fitted, judged in zip(halves, halves[::-1], strict=True):
                lows, highs = self._spread(fitted, limits, factors[fitted]).candidates(limits)
                other = self._spread(judged, limits, factors[fitted])
                noises += other.noises(lows, highs, limits.qparams).diagonal()
            way = int(noises.argmin()) if len(halves) == 2 else -1
            self._judged[key] = float(noises[way]), way
        return self._judged[key]

    def _start(self, peaks: Tensor) -> None:
        top = int((peaks.max() if peaks.any() else torch.ones(())).view(torch.int32)) >> _SHIFT
        self._first_bin = max(top + _ABOVE_FIRST_PEAK - _BINS, 0)
        self._weights = torch.zeros(2, len(peaks), 2, _BINS)
        self._peaks = torch.zeros(2, len(peaks), 2)
        self._sums = torch.zeros(2, len(peaks), dtype=torch.float64)

    def _drop_channels(self) -> None:
        """Merges the channels, since an axis whose length varies is not a channel axis."""
        self.axis, self._rows = None, self._rows * self.channels
        self._weights, self._sums = (it.sum(1, keepdim=True) for it in (self._weights, self._sums))
        self._peaks = self._peaks.amax(1, keepdim=True)

    @cached_property
    def _filled(self) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Each half's non-empty bins: their channel and sign, their value and their weight."""
        steps = (np.arange(_BINS, dtype=np.int32) + self._first_bin) << _SHIFT
        middles = (steps + (1 << (_SHIFT - 1))).view(np.float32)
        middles[0], middles[-1] = 0, np.inf
        # A very small channel has all its values in the first bin, but they are not 0.
        peaks, found = self._peaks.amax(0).numpy().ravel(), []
        least = np.where(peaks < middles[_FEWEST_BINS], peaks / 2, 0)
        for weights in self._weights.flatten(1).numpy():
            places = np.flatnonzero(weights > 0).astype(np.int32)
            sides, bins = np.divmod(places, _BINS)
            found.append((sides, np.where(bins, middles[bins], least[sides]), weights[places]))
        del self._weights  # no more batches will be added
        return found

    def _spread(self, half: int | None, limits: Limits, factors: Tensor | None) -> _Spread:
        """The distribution over all channels together, as the quantizer sees it."""
        both = map(np.concatenate, zip(*self._filled, strict=True))
        sides, sizes, weights = both if half is None else self._filled[half]
        peaks = self.peaks(limits.useful, half).numpy()
        gains = np.ones(self.channels, np.float32) if factors is None else factors.numpy()
        own = gains.take(sides >> 1)
        sizes = np.minimum(sizes, peaks.ravel().take(sides)) * own
        fine = (sizes.view(np.int32) >> _FINE_SHIFT) * 2 + (sides & 1)
        sums = np.bincount(fine, weights / (own * own))
        filled = np.flatnonzero(sums)
        sizes = ((filled >> 1).astype(np.int32) << _FINE_SHIFT).view(np.float32).astype(float)
        high, low = (peaks * gains[:, None]).max(0)
        return _Spread(sizes * (1 - 2 * (filled & 1)), sums[filled], -float(low), float(high))


@dataclass(frozen=True)
class _Spread:
    values: np.ndarray  # in order of size
    weights: np.ndarray
    low: float
    high: float

    def candidates(self, limits: Limits) -> tuple[np.ndarray, np.ndarray]:
        """The best range with each headroom, followed by the min-max range."""
        # A saturated gate has no gradient, but clipping its input would still change it.
        shares = _SHARES_OF_THE_PEAK[: 1 if math.isfinite(limits.useful[1]) else None]
        lows, highs = self.low * shares, self.high * shares
        noises = self.noises(lows, highs, limits.qparams)
        row, column = np.unravel_index(noises.argmin(), noises.shape)
        lows = np.maximum(lows[row] * _HEADROOMS, min(self.low, limits.useful[0]))
        highs = np.minimum(highs[column] * _HEADROOMS, limits.highest)
        return np.append(lows, self.low), np.append(highs, min(self.high, limits.highest))

    def noises(self, lows: np.ndarray, highs: np.ndarray, qparams: QuantParams) -> np.ndarray:
        """The noise for every pair of a low end and a high end."""
        below, above = (
            np.square(np.maximum(side * (self.values - ends[:, None]), 0)) @ self.weights
            for side, ends in ((-1, lows), (1, highs))
        )
        lows, (least, most) = lows[:, None], qparams.limits
        widths = 2 * np.maximum(highs, -lows) if qparams.symmetric else highs - lows
        errors = np.square(widths / (most - least)) / 12
        squares = np.square(self.values)
        small = np.searchsorted(squares, 3 * errors)  # under half a step
        lost, weight = (np.append(0, (self.weights * it).cumsum()) for it in (squares, 1))
        rounding = _VANISHING_WEIGHT * lost[small] + errors * (weight[-1] - weight[small])
        return rounding + _CLIPPING_WEIGHT * (below[:, None] + above)
