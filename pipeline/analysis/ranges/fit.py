"""How well a quantizer's range fits the values that reach it."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from pipeline.analysis.ranges.tallies import CHUNK, GrowingHistogram, chunks, own_axis
from pipeline.metrics.error_sums import MASK
from pipeline.models.quant_params import QuantParams

_INT32_END = 2**31 * (1 - 1e-6)  # as close to 2³¹ as a float32 bias and scale can resolve
_PLAIN_STEPS, _PLAIN_SIZE = 2**20, 1e15  # above these, the sums need float64


def static(q: QuantParams | None) -> QuantParams | None:
    """The parameters with flat vectors of scales and zero points, and no axis if per-tensor.

    None if the quantizer is dynamic, float or blockwise, or has no parameters yet.
    """
    if q is None or q.scale is None or not q.is_integer:
        return None
    scale, several = q.scale.flatten(), q.scale.numel() > 1
    if several and (q.axis is None or q.block_size or len(scale) != max(q.scale.shape)):
        return None
    points = torch.zeros(1) if q.zero_point is None else q.zero_point.flatten()
    axis, points = q.axis if several else None, points.long().expand_as(scale)
    return replace(q, scale=scale, zero_point=points, axis=axis, block_size=0)


def fits(qparams: QuantParams, tensor: Tensor) -> bool:
    """Whether static parameters have a scale for each of the tensor's channels."""
    axis = own_axis(tensor, qparams.axis)
    return qparams.axis is None or (axis is not None and tensor.shape[axis] == len(qparams.ends[0]))


def overflowed_channels(bias: Tensor, scale: Tensor) -> list[int]:
    """The channels whose bias, float or dequantized, reaches the end of int32 at that scale."""
    steps = bias.double().flatten() / scale.double().flatten()
    return (steps.abs() >= _INT32_END).nonzero().flatten().tolist()


class Fit:
    """Running sums, by channel, of the values that reach one static quantizer.

    `meant` has the bounds of a ReLU or ReLU6 next to the quantizer. Values outside them do not
    count as clipped. `rounded` says that the values are quantized already, so clipping cannot be
    seen.
    """

    def __init__(
        self,
        qparams: QuantParams,
        axis: int | None,
        rounded: bool,
        meant: tuple[float, float] = (-math.inf, math.inf),
        bins: int = 0,
    ) -> None:
        assert qparams.scale is not None
        self.qparams, self.rounded, self._meant = qparams, rounded, meant
        self.scale, (self.low, self.high) = qparams.scale.double(), qparams.ends
        self.axis = axis if qparams.axis is None else qparams.axis
        step = float(self.scale.max())
        self.histogram = GrowingHistogram(step, bins) if bins and 0 < step < math.inf else None
        # Rows: values, those beyond the range, at its low end and at its high end, and Σ excess².
        self._sums = torch.zeros(5, 0, dtype=torch.float64)
        self._energy = 0.0
        self.min = self.max = torch.zeros(0, dtype=torch.float64)  # for each channel

    def add(self, tensor: Tensor) -> None:
        if not tensor.numel() or not fits(self.qparams, tensor):
            return
        if tensor.dtype == torch.float16:  # its least value is a mask too
            tensor = tensor.where(tensor > torch.finfo(tensor.dtype).min, -math.inf)
        axis = own_axis(tensor, self.axis) if tensor.ndim > 1 else self.qparams.axis
        channels = 1 if axis is None else tensor.shape[axis]
        if not len(self.min):
            self._sums = torch.zeros(5, channels, dtype=torch.float64)
            self.min = torch.full((channels,), math.inf, dtype=torch.float64)
            self.max = -self.min
        elif channels != len(self.min):  # this axis varies with the input, so it is not channels
            self.axis, axis, channels = None, None, 1
            self._sums = self._sums.sum(1, keepdim=True)
            self.min, self.max = self.min.amin(0, keepdim=True), self.max.amax(0, keepdim=True)
        values = tensor.reshape(tensor.shape[: axis or 0].numel(), channels, -1)
        for piece in values.split(max(CHUNK // values[0].numel(), 1)):
            self._add(piece if piece.dtype == torch.float64 else piece.float())

    def _add(self, values: Tensor) -> None:
        """`values` has the channels on the second of three axes."""
        least, most = values.amin(2).amin(0), values.amax(2).amax(0)
        count: Tensor | int = values.numel() // len(least)
        real, peak = None, float(most.maximum(-least).max())
        if not 1 / _PLAIN_SIZE < peak < min(_PLAIN_SIZE, _PLAIN_STEPS * float(self.scale.max())):
            values = values.double()
            real = values.abs() < MASK
            least, most = values.where(real, math.inf), values.where(real, -math.inf)
            least, most, count = least.amin((0, 2)), most.amax((0, 2)), real.sum((0, 2))
        self.min, self.max = self.min.minimum(least), self.max.maximum(most)
        if least.min() < self._meant[0] or most.max() > self._meant[1]:
            values = values.clamp(*self._meant)
        counted = values.flatten() if real is None else values[real]
        self._sums[0] += count
        self._energy += float(counted @ counted)
        if self.histogram:
            self.histogram.add(counted)

        low, high, half = (it.expand_as(least) for it in (self.low, self.high, self.scale / 2))
        # Zeros collect at a range end of zero, and a ReLU6's outputs at six, without any clipping.
        floor = (low + half).where(low < -half, -math.inf)
        ceiling = (high - half).where((high < self._meant[1] - half) & (high > half), math.inf)
        least, most = least.clamp(*self._meant), most.clamp(*self._meant)
        # Few channels come near an end, and only those need a closer look.
        near = ((least < floor.maximum(low)) | (most > ceiling.minimum(high))).nonzero().flatten()
        low, high, half, floor, ceiling = (
            it[near, None] for it in (low, high, half, floor, ceiling)
        )
        values = values if real is None else values.where(real, 0.0)
        for own in chunks(values[:, near].transpose(0, 1).flatten(1)) if len(near) else ():
            excess = (own - own.clamp(low, high)).abs_()
            beyond = excess > half * 1.001  # a symmetric range ends half a step short of the peak
            parts = beyond, own < floor, own > ceiling, excess.square_() * beyond
            self._sums[1:, near] += torch.stack([part.sum(1).double() for part in parts])

    @property
    def count(self) -> int:
        return int(self._sums[0].sum())

    @property
    def span(self) -> tuple[float, float]:
        """The smallest and the largest value seen."""
        return float(self.min.min()), float(self.max.max())

    @property
    def clipped(self) -> float | None:
        return float(self._sums[1].sum()) / self.count if self.count and not self.rounded else None

    @property
    def saturated(self) -> float | None:
        return float(self._sums[2:4].sum()) / self.count if self.count else None

    @property
    def piled_up(self) -> int:
        """The number of values at an end of the range that suggest clipping.

        Nearly constant channels do not count. Nor does the one channel that set each end, since a
        flat background can put many of its values exactly there.
        """
        at_ends = self._sums[2:4] * (self.max - self.min > (self.high - self.low) / 4)
        explained = at_ends.amax(1).sum() if len(self.min) > 1 else 0
        return int(at_ends.sum() - explained)

    @property
    def clipping_sqnr_db(self) -> float | None:
        error = float(self._sums[4].sum())
        return 10 * math.log10(self._energy / error) if error and self.clipped else None

    @property
    def range_used(self) -> float | None:
        """The share of the range that the values and zero span, in the channel that uses most."""
        if not self.count:
            return None
        least, most = self.min, self.max
        if self.qparams.axis is None:
            least, most = least.min(), most.max()
        spans = most.clamp_min(0).minimum(self.high) - least.clamp_max(0).maximum(self.low)
        return float((spans / (self.high - self.low)).max())

    def channel_ranges(self) -> Tensor:
        """A row of the least values and one of the greatest, without what a ReLU cuts anyway.

        A channel that had no finite value has NaN.
        """
        ends = torch.stack([self.min, self.max]).clamp(*self._meant)
        return ends.where(self._sums[0] > 0, math.nan)

    def channel_shares(self) -> list[dict[str, float | None]]:
        shares = (self._sums[1:4] / self._sums[0]).T.tolist()
        return [{"clipped": None if self.rounded else a, "saturated": b + c} for a, b, c in shares]
