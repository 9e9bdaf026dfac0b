"""How well a quantizer's range fits the values that reach it."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pipeline.analysis.ranges.tallies import GrowingHistogram, by_channel, chunks, own_axis
from pipeline.metrics.error_sums import MASK
from pipeline.models.base import along
from pipeline.models.quant_params import Quantizer, QuantParams

_INT32_END = 2**31 * (1 - 1e-6)  # as near as a float32 bias and scale can show it


@dataclass(frozen=True)
class StaticGrid:
    """The values that a static integer quantizer can hold."""

    scale: Tensor
    zero_point: Tensor
    low: int
    high: int
    axis: int | None

    @classmethod
    def of(cls, quantizer: Quantizer | QuantParams | None) -> StaticGrid | None:
        """None for one that is dynamic, float, in blocks, or without parameters yet."""
        q = quantizer
        if q is None or q.scale is None or q.low is None or q.high is None:
            return None
        if q.scale.numel() > 1 and (q.axis is None or q.scale.numel() != max(q.scale.shape)):
            return None
        scale = q.scale.double().flatten()
        zero_point = torch.zeros(1) if q.zero_point is None else q.zero_point.flatten()
        axis = q.axis if len(scale) > 1 else None
        return cls(scale, zero_point.double().expand_as(scale), q.low, q.high, axis)

    @property
    def ends(self) -> tuple[Tensor, Tensor]:
        return (self.low - self.zero_point) * self.scale, (self.high - self.zero_point) * self.scale

    @property
    def span(self) -> tuple[float, float]:
        """The least and the greatest value that any channel can hold."""
        low, high = self.ends
        return float(low.min()), float(high.max())

    def fits(self, tensor: Tensor) -> bool:
        axis = own_axis(tensor, self.axis)
        return self.axis is None or (axis is not None and tensor.shape[axis] == len(self.scale))

    def integers(self, tensor: Tensor) -> Tensor:
        scale, zero_point = self._against(tensor)
        steps = (tensor.float() * scale.float().reciprocal()).round()  # as torch's kernels do
        return (steps.double() + zero_point).clamp(self.low, self.high)

    def rounded(self, tensor: Tensor) -> Tensor:
        scale, zero_point = self._against(tensor)
        return ((self.integers(tensor) - zero_point) * scale).to(tensor.dtype)

    def _against(self, tensor: Tensor) -> tuple[Tensor, Tensor]:
        if self.axis is None:
            return self.scale[0], self.zero_point[0]
        return along(self.scale, tensor, self.axis), along(self.zero_point, tensor, self.axis)


def overflowed_channels(bias: Tensor, scale: Tensor) -> list[int]:
    """The channels whose bias, float or dequantized, reaches the end of int32 at that scale."""
    steps = bias.double().flatten() / scale.double().flatten()
    return (steps.abs() >= _INT32_END).nonzero().flatten().tolist()


class Fit:
    """Sums for each channel of what one quantizer gets.

    What lies outside `meant`, the bounds of a ReLU or ReLU6 at the quantizer, is not clipped.
    `rounded` says that they are on the grid already, so what was clipped cannot be seen.
    """

    def __init__(
        self,
        qparams: StaticGrid,
        axis: int | None,
        rounded: bool,
        meant: tuple[float, float] = (-math.inf, math.inf),
        bins: int = 0,
    ) -> None:
        step = float(qparams.scale.max())
        self.histogram = GrowingHistogram(step, bins) if bins and 0 < step < math.inf else None
        self.qparams, self.rounded = qparams, rounded
        self.axis = axis if qparams.axis is None else qparams.axis
        self._meant = meant
        # Rows: values, those beyond the range, at its low end and high end, Σ value², Σ excess².
        self._sums = torch.zeros(6, 0, dtype=torch.float64)
        self.min = self.max = torch.zeros(0, dtype=torch.float64)

    def add(self, tensor: Tensor) -> None:
        if not tensor.numel() or not self.qparams.fits(tensor):
            return
        if tensor.dtype == torch.float16:  # its least value is a mask too
            tensor = tensor.where(tensor > torch.finfo(tensor.dtype).min, -math.inf)
        rows = by_channel(
            tensor, own_axis(tensor, self.axis) if tensor.ndim > 1 else self.qparams.axis
        )
        if not len(self.min):
            self._sums = torch.zeros(6, len(rows), dtype=torch.float64)
            self.min = torch.full((len(rows),), math.inf, dtype=torch.float64)
            self.max = -self.min
        elif len(rows) != len(self.min):  # that axis follows the input's length: it has no channels
            self.axis, rows = None, rows.reshape(1, -1)
            self._sums = self._sums.sum(1, keepdim=True)
            self.min, self.max = self.min.amin(0, keepdim=True), self.max.amax(0, keepdim=True)
        for chunk in chunks(rows):
            self._add(chunk)

    def _add(self, values: Tensor) -> None:
        low, high, half = (item[:, None] for item in (*self.qparams.ends, self.qparams.scale / 2))
        real = values.abs() < MASK
        self.min = self.min.minimum(values.where(real, math.inf).amin(1))
        self.max = self.max.maximum(values.where(real, -math.inf).amax(1))
        values = values.clamp(*self._meant).where(real, 0.0)
        if self.histogram:
            self.histogram.add(values if real.all() else values[real])
        excess = (values - values.clamp(low, high)).abs_()
        # Zeros pile up at an end that is zero, and a ReLU6's sixes at six, with nothing clipped.
        at_low = (values < low + half) & (low < -half)
        at_high = (values > high - half) & (high < self._meant[1] - half) & (high > half)
        beyond = excess > half * 1.001  # a symmetric range ends half a step short of the peak
        parts = real, beyond, at_low, at_high, values.square(), excess.square_() * beyond
        self._sums += torch.stack([part.sum(1).double() for part in parts])

    @property
    def count(self) -> int:
        return int(self._sums[0].sum())

    @property
    def clipped(self) -> float | None:
        return float(self._sums[1].sum()) / self.count if self.count and not self.rounded else None

    @property
    def saturated(self) -> float | None:
        return float(self._sums[2:4].sum()) / self.count if self.count else None

    @property
    def piled_up(self) -> int:
        """The saturated values that point to clipping. Those of a channel that hardly varies do
        not, and neither do those of the one channel that set that end: a flat background can
        put much of it exactly there."""
        low, high = self.qparams.ends
        at_ends = self._sums[2:4] * (self.max - self.min > (high - low) / 4)
        explained = at_ends.amax(1).sum() if len(self.min) > 1 else 0
        return int(at_ends.sum() - explained)

    @property
    def clipping_sqnr_db(self) -> float | None:
        signal, error = self._sums[4:].sum(1).tolist()
        return 10 * math.log10(signal / error) if error and self.clipped else None

    @property
    def range_used(self) -> float | None:
        """The share of the range that the values and zero span, in the channel that uses most."""
        if not self.count:
            return None
        low, high = self.qparams.ends
        least, most = self.min, self.max
        if self.qparams.axis is None:
            least, most = least.min(), most.max()
        spans = most.clamp_min(0).minimum(high) - least.clamp_max(0).maximum(low)
        return float((spans / (high - low)).max())

    def channel_ranges(self) -> tuple[Tensor, Tensor]:
        """Without what a ReLU cuts anyway. A channel that had no finite value has NaN."""
        has_values = self._sums[0] > 0
        low, high = (
            end.clamp(*self._meant).where(has_values, math.nan) for end in (self.min, self.max)
        )
        return low, high

    def channel_shares(self) -> list[dict[str, float | None]]:
        shares = (self._sums[1:4] / self._sums[0]).T.tolist()
        return [{"clipped": None if self.rounded else a, "saturated": b + c} for a, b, c in shares]
