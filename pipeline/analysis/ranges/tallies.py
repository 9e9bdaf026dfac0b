"""Running figures of one tensor over many batches: moments, shape and histogram."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from pipeline.core.results import Row

CHUNK = 1 << 18  # values at a time, so that their copies stay in the cache


def own_axis(tensor: Tensor, axis: int | None) -> int | None:
    """The axis counted from the front, if the tensor has it."""
    return axis % tensor.ndim if axis is not None and -tensor.ndim <= axis < tensor.ndim else None


def chunks(rows: Tensor) -> Iterator[Tensor]:
    return (chunk.double() for chunk in rows.split(max(1, CHUNK // len(rows)), dim=1))


class Tally:
    """Statistics of the finite values, for each channel along `axis` or for the whole tensor.

    `add` sees every batch. Then `count` may see them again, to fill even bins from the least value
    to the greatest.
    """

    def __init__(self, axis: int | None = None, channels: int = 1) -> None:
        self.axis, self.channels = axis, channels
        self._count, self._nonfinite, self._mean, self._squares = torch.zeros(4, channels).double()
        self._min = torch.full_like(self._mean, math.inf)
        self._max = -self._min
        self._counts: Tensor | None = None

    def _chunks(self, tensor: Tensor) -> Iterator[Tensor]:
        moved = tensor if self.axis is None else tensor.movedim(self.axis, 0)
        return chunks(moved.reshape(self.channels, -1))

    def add(self, tensor: Tensor) -> None:
        """Adds a batch. Means and squared deviations are merged, since a plain sum of squares loses
        precision when the mean is large."""
        for chunk in self._chunks(tensor):
            low = high = chunk
            count, finite = torch.full_like(self._count, chunk.shape[1]), None
            if not math.isfinite(chunk.sum()):
                finite = chunk.isfinite()
                low, high = chunk.where(finite, math.inf), chunk.where(finite, -math.inf)
                chunk, count = chunk.where(finite, 0.0), finite.sum(1).double()
            mean = chunk.sum(1) / count.clamp_min(1)
            deviations = chunk - mean[:, None]
            squares = (deviations if finite is None else deviations * finite).square_().sum(1)
            share, gap = count / (self._count + count).clamp_min(1), mean - self._mean
            self._squares += squares + gap.square() * self._count * share
            self._mean += gap * share
            self._count += count
            self._nonfinite += chunk.shape[1] - count
            self._min, self._max = self._min.minimum(low.amin(1)), self._max.maximum(high.amax(1))

    def count(self, tensor: Tensor, bins: int, step: Tensor | float | None = None) -> None:
        """Adds a batch to the histogram. Quantized values get bins of whole steps, since otherwise
        some bins would hold one level more than others and show a false comb pattern."""
        if self._counts is None:
            low, high = (end.where(self._count > 0, 0.0) for end in (self._min, self._max))
            width, self._bins = (high - low) / bins, torch.where(high > low, bins, 1)
            if step is not None:
                levels = ((high - low) / step).round() + 1
                steps = (levels / bins).ceil()
                low, width = low - step / 2, steps * step
                self._bins = (levels / steps).ceil().long()
                high = low + width * self._bins
            self._ends, self._width = torch.stack([low, high], 1), width.where(width > 0, 1.0)
            self._counts = torch.zeros(self.channels, int(self._bins.max()), dtype=torch.long)
        starts = torch.arange(self.channels)[:, None] * self._counts.shape[1]
        for chunk in self._chunks(tensor):
            index = ((chunk - self._ends[:, :1]) / self._width[:, None]).long().clamp_min_(0)
            index = index.minimum(self._bins[:, None] - 1) + starts
            index = index.flatten() if math.isfinite(chunk.sum()) else index[chunk.isfinite()]
            self._counts += index.bincount(minlength=self._counts.numel()).view_as(self._counts)

    def figures(self) -> list[Row]:
        """A row for each channel."""
        moments = self._min, self._max, self._mean, self._squares / self._count
        table = torch.stack([self._count, self._nonfinite, *moments], dim=1).tolist()
        rows: list[Row] = []
        for channel, (count, nonfinite, *values) in enumerate(table):
            rows.append({"count": int(count), "nonfinite": int(nonfinite)})
            if count:
                rows[-1] |= zip(("min", "max", "mean", "var"), values, strict=True)
            if count and self._counts is not None:
                counts = self._counts[channel, : self._bins[channel]]
                rows[-1] |= _histogram(counts, *self._ends[channel].tolist())
        return rows


class GrowingHistogram:
    """A histogram filled in one pass. Its bins are whole quantization steps, and merge in pairs as
    the values spread, so the counts do not depend on the order or the batch size."""

    def __init__(self, step: float, bins: int) -> None:
        self._step, self._bins = step, bins
        self._doublings = self._first = 0  # the first bin's number, where zero's is 0
        self._counts = torch.zeros(0, dtype=torch.long)

    def add(self, finite: Tensor) -> None:
        if not finite.numel():
            return
        levels = (finite / self._step).add_(0.5)
        low, high = (math.floor(end.item()) for end in levels.aminmax())
        doublings, held = self._doublings, self._counts.tolist()
        starts = [(self._first + place) << doublings for place in range(len(held))]
        low, high = min([low, *starts]), max([high, *starts])
        while (high >> doublings) - (low >> doublings) >= self._bins:
            doublings += 1
        first = low >> doublings
        places = levels.mul_(0.5**doublings).floor_().sub_(float(first)).int()
        counts = places.bincount(minlength=(high >> doublings) - first + 1).tolist()
        for start, count in zip(starts, held, strict=True):
            counts[(start >> doublings) - first] += count
        self._counts, self._doublings, self._first = torch.tensor(counts), doublings, first

    def figures(self) -> Row:
        ends = self._first, self._first + len(self._counts)
        return _histogram(
            self._counts, *(((n << self._doublings) - 0.5) * self._step for n in ends)
        )


def _histogram(counts: Tensor, low: float, high: float) -> Row:
    return {"histogram": counts.tolist(), "histogram_low": low, "histogram_high": high}
