"""How the values that reach a quantizer lie in its range."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from pipeline.analysis.ranges.fit import static as static_of
from pipeline.analysis.ranges.tallies import own_axis
from pipeline.data.batch import Data
from pipeline.models.quant_params import QuantParams
from pipeline.quantize.simulator.parts import Name, QuantSim
from pipeline.quantize.simulator.runs import show

LARGE = 1 / 16  # of the range: what lies below it is left with 16 steps or fewer
_NEAR_THE_PEAK = 0.95


class TensorFacts:
    """Without a grid, only the peaks are kept."""

    def __init__(self, qparams: QuantParams | None, axis: int) -> None:
        self._axis = axis
        static = static_of(qparams)
        self.ends, self.step = (static.span, float(static.scale)) if static else ((0.0, 0.0), 0.0)
        self.peaks = self.large = torch.zeros(())  # for each channel
        self.least_sample_peak = math.inf  # along the first axis, and above 0
        self.count = self.nonzero = self.at_the_end = self.clipped = 0
        self.clipping_error = 0.0
        self.low, self.high = math.inf, -math.inf

    @property
    def reach(self) -> float:
        return max(-self.ends[0], self.ends[1])

    @property
    def peak(self) -> float:
        return float(self.peaks.max())

    @property
    def rounding_error(self) -> float:
        return self.nonzero * self.step**2 / 12

    def add(self, x: Tensor) -> None:
        if not x.numel():
            return
        x = x.float().nan_to_num(0)
        axis = own_axis(x, self._axis) if x.ndim > 1 else None
        rows = x.abs().reshape(1, -1) if axis is None else x.abs().movedim(axis, 0).flatten(1)
        if self.peaks.ndim and len(rows) != len(self.peaks):  # that axis follows the input's length
            rows = rows.reshape(1, -1)
            self.peaks, self.large = self.peaks.amax(0, True), self.large.sum(0, True)
        self.peaks = self.peaks.maximum(rows.amax(1))
        if not self.step:
            return
        by_sample = x.reshape(len(x) if x.ndim > 1 else 1, -1).abs().amax(1)
        least = by_sample.masked_fill(by_sample == 0, math.inf).min()
        self.least_sample_peak = min(self.least_sample_peak, float(least))
        self.large = self.large + (rows > LARGE * self.reach).sum(1)
        self.low, self.high = min(self.low, float(x.min())), max(self.high, float(x.max()))
        self.count += x.numel()
        self.nonzero += int(rows.count_nonzero())
        self.at_the_end += int((rows > _NEAR_THE_PEAK * self.reach).sum())
        excess = (x - x.clamp(*self.ends)).abs_()
        excess = excess[excess > self.step / 2].double()
        self.clipped += len(excess)
        self.clipping_error += float(excess.square().sum())


def read_tensors(sim: QuantSim, data: Data, facts: Mapping[Name, TensorFacts]) -> None:
    """With every quantizer off, so that no earlier layer's error is mistaken for a cause."""
    for batch in data.tracked("looking for causes") if facts else ():
        show(sim, batch, {name: own.add for name, own in facts.items()})
