"""Running figures of one tensor over many batches: moments, shape and histogram."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from pipeline.core.results import Row

_CHUNK = 1 << 18  # values at a time, so that their float64 copies stay in the cache


def own_axis(tensor: Tensor, axis: int | None) -> int | None:
    """The axis counted from the front, if the tensor has it."""
    return axis % tensor.ndim if axis is not None and -tensor.ndim <= axis < tensor.ndim else None


def by_channel(tensor: Tensor, axis: int | None) -> Tensor:
    """A row for each channel. With no axis, one row."""
    if axis is None:
        return tensor.reshape(1, -1)
    return tensor.movedim(axis, 0).reshape(tensor.shape[axis], -1)


def chunks(rows: Tensor) -> Iterator[Tensor]:
    for chunk in rows.split(max(1, _CHUNK // len(rows)), dim=1):
        yield chunk.double()


class Moments:
    """Of the finite values in each row. Batches are merged by their means and squared
    deviations, since a plain sum of squares cancels out where the mean is large."""

    def __init__(self, channels: int) -> None:
        self.count, self.nonfinite, self.mean, self._squares = torch.zeros(4, channels).double()
        self.min = torch.full_like(self.mean, math.inf)
        self.max = -self.min

    def add(self, rows: Tensor) -> None:
        for chunk in chunks(rows):
            low = high = chunk
            count, finite = torch.full_like(self.count, chunk.shape[1]), None
            if not math.isfinite(chunk.sum()):
                finite = chunk.isfinite()
                low, high = chunk.where(finite, math.inf), chunk.where(finite, -math.inf)
                chunk, count = chunk.where(finite, 0.0), finite.sum(1).double()
            mean = chunk.sum(1) / count.clamp_min(1)
            deviations = chunk - mean[:, None]
            squares = (deviations if finite is None else deviations * finite).square_().sum(1)
            share, gap = count / (self.count + count).clamp_min(1), mean - self.mean
            self._squares = self._squares + squares + gap.square() * self.count * share
            self.mean = self.mean + gap * share
            self.count = self.count + count
            self.nonfinite = self.nonfinite + chunk.shape[1] - count
            self.min, self.max = self.min.minimum(low.amin(1)), self.max.maximum(high.amax(1))

    def figures(self) -> list[Row]:
        columns = {"min": self.min, "max": self.max, "mean": self.mean}
        columns["var"] = self._squares / self.count
        table = torch.stack([self.count, self.nonfinite, *columns.values()], dim=1).tolist()
        return [
            {name: value if count else None for name, value in zip(columns, values, strict=True)}
            | {"count": int(count), "nonfinite": int(nonfinite)}
            for count, nonfinite, *values in table
        ]


class Histogram:
    """Even bins from the least value to the greatest, so it is filled in a second pass.

    Values on a grid get bins of whole steps. Otherwise some bins would hold one level more than
    their neighbours, and show a comb that is not in the data.
    """

    def __init__(self, moments: Moments, bins: int, step: Tensor | float | None) -> None:
        low, high = (end.where(moments.count > 0, 0.0) for end in (moments.min, moments.max))
        if step is None:
            self._low, self._width = low, (high - low) / bins
            self._bins = torch.where(high > low, bins, 1)
        else:
            levels = ((high - low) / step).round() + 1
            steps = (levels / bins).ceil()
            self._low, self._width = low - step / 2, steps * step
            self._bins = (levels / steps).ceil().long()
        self._high = high if step is None else self._low + self._width * self._bins
        self._counts = torch.zeros(len(low), int(self._bins.max()), dtype=torch.long)

    def add(self, rows: Tensor) -> None:
        channels, bins = self._counts.shape
        starts, last = torch.arange(channels)[:, None] * bins, self._bins[:, None] - 1
        width = self._width.where(self._width > 0, 1.0)[:, None]
        for chunk in chunks(rows):
            index = ((chunk - self._low[:, None]) / width).long().clamp_min_(0)
            index = index.minimum(last) + starts
            index = index.flatten() if math.isfinite(chunk.sum()) else index[chunk.isfinite()]
            self._counts += index.bincount(minlength=channels * bins).view(channels, bins)

    def figures(self) -> list[Row]:
        columns = (self._counts, self._bins, self._low, self._high)
        return [
            {"histogram": counts[:bins], "histogram_low": low, "histogram_high": high}
            if any(counts)
            else {}
            for counts, bins, low, high in zip(*(c.tolist() for c in columns), strict=True)
        ]


class GrowingHistogram:
    """Filled in one pass. Bins are whole steps of a grid, and merge in pairs as the values
    spread, so the counts do not depend on the order of the values or on the batch size."""

    def __init__(self, step: float, bins: int) -> None:
        self._step, self._bins = step, bins
        self._doublings = self._first = 0  # the first bin's number, where zero's is 0
        self._counts = torch.zeros(0, dtype=torch.long)

    def add(self, finite: Tensor) -> None:
        if not finite.numel():
            return
        levels = (finite.flatten() / self._step).add_(0.5).floor_()
        low, high = (int(end) for end in levels.aminmax())
        doublings, held = self._doublings, self._counts.tolist()
        starts = [(self._first + place) << doublings for place in range(len(held))]
        low, high = min([low, *starts]), max([high, *starts])
        while (high >> doublings) - (low >> doublings) >= self._bins:
            doublings += 1
        first = low >> doublings
        places = levels.mul_(0.5**doublings).floor_().sub_(float(first)).long()
        self._counts = places.bincount(minlength=(high >> doublings) - first + 1)
        for start, count in zip(starts, held, strict=True):
            self._counts[(start >> doublings) - first] += count
        self._doublings, self._first = doublings, first

    def figures(self) -> tuple[list[int], float, float]:
        """The counts, and where the first bin starts and the last one ends."""
        ends = self._first, self._first + len(self._counts)
        low, high = (((end << self._doublings) - 0.5) * self._step for end in ends)
        return self._counts.tolist(), low, high


class JoinedShape:
    """The shape that a tensor would have with all samples in one batch."""

    def __init__(self) -> None:
        self._seen: set[tuple[int | None, tuple[int, ...]]] = set()
        self.samples = 0

    def add(self, tensor: Tensor, samples: int | None) -> None:
        self._seen.add((samples, tuple(tensor.shape)))
        self.samples += samples or 0

    def lengths(self) -> list[int | None] | None:
        """None stands for an axis whose length varies, or for a rank that does."""
        if len({len(shape) for _, shape in self._seen}) != 1:
            return None
        sizes, shapes = zip(*self._seen, strict=True)
        axes = list(zip(*shapes, strict=True))
        joined = [lengths[0] if len(set(lengths)) == 1 else None for lengths in axes]
        if sizes in axes:
            joined[axes.index(sizes)] = self.samples
        return joined
