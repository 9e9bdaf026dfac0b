"""How the values that reach a quantizer lie in its range, and the faults that this shows."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from pipeline.models.quant_params import QuantParams

FAR_APART = 8.0  # three of the eight bits
_LARGE = 1 / 16  # a share of the range. Values below it get 16 steps or fewer
_NEAR_THE_PEAK = 0.95
_RARE, _FEW_CHANNELS, _OFTEN_CLIPPED = 0.001, 0.1, 0.05


class TensorFacts:
    """Statistics of the values at one quantizer.

    Each check returns the evidence of its fault as text, or None. `name` is the tensor in words.
    """

    def __init__(self, qparams: QuantParams, axis: int) -> None:
        assert qparams.scale is not None
        self._axis, self._ends, self.step = axis, qparams.span, float(qparams.scale)
        self.reach = max(-self._ends[0], self._ends[1])
        self._peaks = self._large = torch.zeros(())  # for each channel
        self._least_sample_peak = math.inf  # along the first axis, and above 0
        self._count = self._nonzero = self._at_the_end = self._clipped = 0.0
        self._clipping_error = 0.0
        self._low, self._high = math.inf, -math.inf

    def add(self, x: Tensor, weight: float) -> None:
        """Each value counts `weight` times."""
        if not x.numel():
            return
        x = x.float().nan_to_num(0)
        sizes = x.abs()
        has_channels = x.ndim > 1 and -x.ndim <= self._axis < x.ndim
        columns = sizes.movedim(self._axis, -1) if has_channels else sizes[..., None]
        columns = columns.reshape(-1, columns.shape[-1])
        # This axis is positions, not channels.
        if self._peaks.ndim and columns.shape[1] != len(self._peaks):
            columns = columns.reshape(-1, 1)
            self._peaks, self._large = self._peaks.amax(0, True), self._large.sum(0, True)
        self._peaks = self._peaks.maximum(columns.amax(0))
        self._large = self._large + weight * (columns > _LARGE * self.reach).sum(0).double()
        by_sample = sizes.amax(list(range(1, x.ndim)))
        least = by_sample.masked_fill(by_sample == 0, math.inf).min()
        self._least_sample_peak = min(self._least_sample_peak, float(least))
        self._low, self._high = min(self._low, float(x.amin())), max(self._high, float(x.amax()))
        self._count += weight * x.numel()
        self._nonzero += weight * int(columns.count_nonzero())
        self._at_the_end += weight * int((columns > _NEAR_THE_PEAK * self.reach).count_nonzero())
        excess = (x - x.clamp(*self._ends)).abs_()
        excess = excess[excess > self.step / 2].double()
        self._clipped += weight * len(excess)
        self._clipping_error += weight * float(excess.square().sum())

    @property
    def peak(self) -> float:
        return float(self._peaks.max())

    @property
    def is_range_unreached(self) -> bool:
        """Whether these samples stay far inside the range, which other samples must then have
        set."""
        return not self._large.any()

    def clipping(self, name: str) -> str | None:
        if self._clipping_error <= self._nonzero * self.step**2 / 12:  # the rounding error
            return None
        return (
            f"{100 * self._clipped / self._count:.2g}% of {name} is clipped: values span "
            f"{_span(self._low, self._high)}, but the range is {_span(*self._ends)}"
        )

    def outlier_channel(self, name: str) -> str | None:
        peaks = self._peaks.clamp_max(self.reach)
        if not len(others := peaks[peaks > 0].sort().values[:-1]):
            return None
        channel = int(self._peaks.argmax())
        ratio = float(peaks[channel] / others.quantile(1 - _FEW_CHANNELS, interpolation="lower"))
        is_often = float(self._large[channel]) > max(1, _RARE * self._count / len(peaks))
        if ratio < FAR_APART or not is_often:
            return None
        return (
            f"channel {channel} of {name} peaks {ratio:.0f}× above most others, and sets the "
            "range for all channels"
        )

    def wasted_range(self, name: str) -> str | None:
        large = float(self._large.sum())
        rest = f"within {_LARGE * self.reach:.3g}, in a range that reaches {self.reach:.3g}"
        if math.isclose(large, self._nonzero):
            return None
        if large <= max(_RARE * self._nonzero, 1):
            return f"{f'all but {large:.0f} value(s)' if large else 'all'} of {name} stays {rest}"
        if math.isclose(large, self._at_the_end):
            return (
                f"{large / self._count:.0%} of {name} is at the end of the range, like a mask, and "
                f"the rest stays {rest}"
            )
        return None

    def mixed_scales(self, name: str) -> str | None:
        if not self._nonzero:
            return None
        of_channels = float(self._peaks[self._peaks > 0].min())
        least, kind = min((of_channels, "channels"), (self._least_sample_peak, "samples"))
        if self.peak < FAR_APART * least:
            return None
        return (
            f"{name} has one scale for {kind} of different sizes, whose peaks run from {least:.3g} "
            f"to {self.peak:.3g}. One quantization step is {self.step:.3g}"
        )

    def other_preprocessing(self, may_clip: bool) -> str | None:
        """Evidence that the model's input does not fit its range, which would affect every later
        range."""
        is_clipped = self._clipped > _OFTEN_CLIPPED * self._count and not may_clip
        if not self._nonzero or not (is_clipped or self.is_range_unreached):
            return None
        return (
            f"The model's input spans {_span(self._low, self._high)} but its range is "
            f"{_span(*self._ends)}, so the model was calibrated on different data or with "
            "different preprocessing"
        )


def _span(low: float, high: float) -> str:
    return f"[{low:.3g}, {high:.3g}]"
