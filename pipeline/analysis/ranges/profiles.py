"""Everything that `featuremap_stats` gathers about one tensor."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pipeline.analysis.ranges.fit import StaticGrid
from pipeline.analysis.ranges.tallies import Histogram, JoinedShape, Moments, by_channel, own_axis
from pipeline.core.errors import InputError, describe
from pipeline.core.results import Row
from pipeline.metrics.error_sums import as_number


@dataclass(frozen=True)
class Wanted:
    keep_integers: bool
    per_channel: bool
    bins: int
    statistics: Mapping[str, Callable[[Tensor], Any]]


class Profile:
    """`add` sees every batch, and then `count` sees them again to fill the histograms."""

    def __init__(
        self, wanted: Wanted, qparams: StaticGrid | None, needs_rounding: bool, axis: int
    ) -> None:
        self._wanted, self._qparams, self._needs_rounding = wanted, qparams, needs_rounding
        self.axis = axis if wanted.per_channel else None
        self.shape = JoinedShape()
        self.dtype: torch.dtype | None = None
        self.obstacle: str | None = "it could not be read in this form of the model"
        self.in_integers = False
        self._moments: dict[bool, Moments] = {}  # by whether it is split into channels
        self._histograms: dict[bool, Histogram] = {}
        self._results: dict[str, list[float]] = {name: [0.0, 0] for name in wanted.statistics}

    def shown(self, tensor: Tensor) -> Tensor:
        """The values that the figures describe."""
        if (
            self._qparams is None
            or not tensor.is_floating_point()
            or not self._qparams.fits(tensor)
        ):
            self._qparams = None
            return tensor
        if self._wanted.keep_integers:
            self.in_integers = True
            return self._qparams.integers(tensor).nan_to_num(0).to(_integer_type(self._qparams))
        return self._qparams.rounded(tensor) if self._needs_rounding else tensor

    def add(self, tensor: Tensor, samples: int | None) -> None:
        """`samples` is None for a stored tensor."""
        self.dtype = tensor.dtype
        self.shape.add(tensor, samples)
        if tensor.is_complex() or not tensor.numel():
            problem = "its values are complex" if tensor.numel() else "it is empty"
            self.obstacle = None if self._moments else problem
            return
        self.obstacle, tensor = None, self.shown(tensor)
        axis = own_axis(tensor, self.axis) if tensor.ndim > 1 or samples is None else None
        known = self._moments.get(True)
        if axis is None or (known and len(known.count) != tensor.shape[axis]):
            self.axis = None  # an axis that follows the input's length has no channels
            self._moments.pop(True, None)
        for split, rows in self._views(tensor).items():
            if split not in self._moments:
                self._moments[split] = Moments(len(rows))
            self._moments[split].add(rows)
        by_sample = tensor.ndim > 0 and len(tensor) == samples
        for name in self._results:
            for piece in tensor.split(1) if by_sample else [tensor]:
                self._results[name][0] += self._statistic(name, piece)
                self._results[name][1] += 1

    def count(self, tensor: Tensor) -> None:
        if not self._moments or not self._wanted.bins or not tensor.numel():
            return
        tensor = self.shown(tensor)
        for split, rows in self._views(tensor).items():
            if split not in self._histograms:
                step = self._step(tensor, split)
                self._histograms[split] = Histogram(self._moments[split], self._wanted.bins, step)
            self._histograms[split].add(rows)

    def figures(self) -> Row:
        own = {name: total / n if n else None for name, (total, n) in self._results.items()}
        return next(iter(self._figures(False)), {}) | own

    def qparams_ends(self) -> Row:
        """What the quantizer can hold, in the units of the other figures."""
        if (qparams := self._qparams) is None:
            return {}
        low, high = (qparams.low, qparams.high) if self.in_integers else qparams.span
        return {"range_min": low, "range_max": high}

    def channel_figures(self) -> list[Row]:
        return self._figures(True)

    def _figures(self, split: bool) -> list[Row]:
        rows = self._moments[split].figures() if split in self._moments else []
        if split not in self._histograms:
            return rows
        return [a | b for a, b in zip(rows, self._histograms[split].figures(), strict=True)]

    def _views(self, tensor: Tensor) -> dict[bool, Tensor]:
        whole = {False: by_channel(tensor, None)}
        return whole if self.axis is None else whole | {True: by_channel(tensor, self.axis)}

    def _step(self, tensor: Tensor, split: bool) -> Tensor | float | None:
        if not tensor.is_floating_point():
            return 1.0
        qparams = self._qparams
        if qparams is None or qparams.axis is None:
            return None if qparams is None else qparams.scale
        is_along_scales = split and own_axis(tensor, qparams.axis) == own_axis(tensor, self.axis)
        return qparams.scale if is_along_scales else None

    def _statistic(self, name: str, tensor: Tensor) -> float:
        try:
            value = self._wanted.statistics[name](tensor.clone())
        except Exception as error:
            given = f"a {tensor.dtype} tensor of shape {list(tensor.shape)}"
            cause = f"the statistic '{name}' failed on {given}: {describe(error)}"
            raise InputError(cause) from error
        return as_number(value, name)


def _integer_type(qparams: StaticGrid) -> torch.dtype:
    for dtype in (torch.uint8, torch.int8, torch.int16, torch.int32):
        if torch.iinfo(dtype).min <= qparams.low and qparams.high <= torch.iinfo(dtype).max:
            return dtype
    return torch.int64
