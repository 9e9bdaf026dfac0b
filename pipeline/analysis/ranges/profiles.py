"""Everything that `featuremap_stats` gathers about one tensor."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from pipeline.analysis.ranges.fit import fits, static
from pipeline.analysis.ranges.options import FeaturemapStatsOptions
from pipeline.analysis.ranges.subjects import Subject
from pipeline.analysis.ranges.tallies import Tally, own_axis
from pipeline.core.errors import InputError, describe
from pipeline.core.results import Row
from pipeline.metrics.error_sums import as_number

Statistics = Mapping[str, Callable[[Tensor], Any]]


class Profile:
    """`add` sees every batch, and then `count` sees them again to fill the histograms."""

    def __init__(
        self, subject: Subject, options: FeaturemapStatsOptions, statistics: Statistics
    ) -> None:
        self._subject, self._options, self._statistics = subject, options, statistics
        self.qparams = static(subject.quantizer)
        self.axis = subject.axis if options.per_channel else None
        self.obstacle: str | None = "it could not be read in this form of the model"
        self.dtype: str | None = None
        self._shapes: set[tuple[int | None, torch.Size]] = set()  # each with its batch's size
        self._samples = 0
        self._whole: Tally | None = None
        self._channels: Tally | None = None
        self._totals, self._calls = dict.fromkeys(statistics, 0.0), 0

    def shown(self, tensor: Tensor) -> Tensor:
        """The values that the figures describe."""
        if not (self.qparams and tensor.is_floating_point() and fits(self.qparams, tensor)):
            self.qparams = None
            return tensor
        if not self._options.keep_integers:
            return self.qparams.fake_quantize(tensor) if self._subject.needs_rounding else tensor
        low, high = self.qparams.limits
        kinds = map(torch.iinfo, (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64))
        kind = next(kind.dtype for kind in kinds if kind.min <= low and high <= kind.max)
        return self.qparams.quantize(tensor).nan_to_num_(0).to(getattr(torch, kind))

    def add(self, tensor: Tensor, samples: int | None) -> None:
        """`samples` is None for a stored tensor."""
        self.dtype = str(tensor.dtype).removeprefix("torch.")
        self._shapes.add((samples, tensor.shape))
        self._samples += samples or 0
        if tensor.is_complex() or not tensor.numel():
            problem = "its values are complex" if tensor.numel() else "it is empty"
            self.obstacle = None if self._whole else problem
            return
        self.obstacle, tensor = None, self.shown(tensor)
        axis = own_axis(tensor, self.axis) if tensor.ndim > 1 or samples is None else None
        if axis is None or (self._channels and self._channels.channels != tensor.shape[axis]):
            self.axis = self._channels = None  # an axis that varies with the input is not channels
        else:
            self._channels = self._channels or Tally(self.axis, tensor.shape[axis])
            self._channels.add(tensor)
        self._whole = self._whole or Tally()
        self._whole.add(tensor)
        by_sample = self._statistics and tensor.ndim > 0 and len(tensor) == samples
        for piece in tensor.split(1) if by_sample else [tensor]:
            self._calls += 1
            for name in self._statistics:
                self._totals[name] += self._statistic(name, piece)

    def count(self, tensor: Tensor) -> None:
        if not self._whole or not self._options.bins or not tensor.numel():
            return
        tensor, qparams = self.shown(tensor), self.qparams
        for tally in filter(None, (self._whole, self._channels)):
            step: Tensor | float | None = None if tensor.is_floating_point() else 1.0
            if not step and qparams and qparams.scale is not None:
                axes = None, own_axis(tensor, tally.axis)
                step = qparams.scale.double() if own_axis(tensor, qparams.axis) in axes else None
            tally.count(tensor, self._options.bins, step)

    def figures(self) -> Row:
        row = self._whole.figures()[0] if self._whole else {}
        row |= {
            name: it / self._calls if self._calls else None for name, it in self._totals.items()
        }
        if qparams := self.qparams:  # in the units of the other figures
            ends = qparams.limits if self._options.keep_integers else qparams.span
            row["range_min"], row["range_max"] = ends
        is_stored = self._subject.part == "weights"
        return row | {
            "shape": self._joined_shape(),
            "samples": None if is_stored else self._samples,
        }

    def channel_figures(self) -> list[Row]:
        return self._channels.figures() if self._channels else []

    def _joined_shape(self) -> list[int | None] | None:
        """The shape with all samples in one batch. None marks a length, or a rank, that varies."""
        if len({len(shape) for _, shape in self._shapes}) != 1:
            return None
        sizes, shapes = zip(*self._shapes, strict=True)
        axes = list(zip(*shapes, strict=True))
        joined = [lengths[0] if len(set(lengths)) == 1 else None for lengths in axes]
        if sizes in axes:
            joined[axes.index(sizes)] = self._samples
        return joined

    def _statistic(self, name: str, tensor: Tensor) -> float:
        try:
            value = self._statistics[name](tensor.clone())
        except Exception as error:
            given = f"a {tensor.dtype} tensor of shape {list(tensor.shape)}"
            cause = f"the statistic '{name}' failed on {given}: {describe(error)}"
            raise InputError(cause) from error
        return as_number(value, name)
