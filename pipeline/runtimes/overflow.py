"""Finds the weights that can saturate a kernel, and compares a kernel with an exact one.

Without VNNI, x86 adds each pair of uint8 × int8 products in 16 bits, and the sum sticks at 32,767.
For example, 64 products of 255 × 127 give 1,048,544 instead of 2,072,640.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from pipeline.metrics.error_sums import ErrorSums
from pipeline.models.exported import Filling
from pipeline.models.quant_params import QuantParams
from pipeline.runtimes.readings import SAFE_WEIGHT, InexactKernel

_ONE_STEP = 1.5  # two kernels may round a tie differently
_FLOAT_NOISE = 1e-5  # relative to the largest value, for kernels that scale their sums in float32


def peak_of(array: np.ndarray) -> int:
    return max(int(array.max(initial=0)), -int(array.min(initial=0)))


def peak_at_risk(weight: np.ndarray | None, input_axis: int) -> int:
    """The largest magnitude among the int8 weights if any pair of them can overflow, or else 0.

    A pair is two neighbouring input channels. With an odd number of channels, pairs span two kernel
    positions, so any weight beyond the safe range counts.
    """
    if weight is None:  # in a product of two activations, any value can occur
        return 128
    channels, peak = np.moveaxis(weight, max(input_axis, -weight.ndim), 0), peak_of(weight)
    if peak <= SAFE_WEIGHT or len(channels) % 2:
        return peak if peak > SAFE_WEIGHT else 0
    pairs = np.add(channels[::2], channels[1::2], dtype=np.int16)
    return peak if peak_of(pairs) > 2 * SAFE_WEIGHT else 0


class Gap:
    """Accumulates the difference between a kernel's output and the exact output."""

    def __init__(self, row: InexactKernel, qparams: QuantParams | None = None) -> None:
        self.row, self.qparams = row, qparams
        scale = self.qparams.scale if self.qparams else None
        self.scale = None if scale is None else abs(float(scale))
        # `wrong` counts the values that differ by more than rounding.
        self.sums, self.wrong = ErrorSums(), 0
        self.worst = 0.0, 0.0  # the exact and the real value

    def add(self, arrays: Iterable[Any], filling: Filling) -> None:
        """`arrays` holds the exact output, and then the real one."""
        pair = [torch.from_numpy(np.asarray(array)) for array in arrays]
        exact, real = map(filling.cut, pair)
        if exact is None or real is None or exact.shape != real.shape:
            exact, real = pair
        if not exact.numel():
            return
        if self.qparams is not None:
            exact, real = map(self.qparams.dequantize, (exact, real))
        noise = _FLOAT_NOISE * float(exact.nan_to_num(0, 0, 0).abs().max())
        allowed = _ONE_STEP * self.scale if self.scale else noise * exact.is_floating_point()
        if not exact.is_floating_point():  # the output is the raw integer sums
            exact, real = exact.double(), real.double()
        error = (exact - real).abs_().nan_to_num_(0).flatten()
        self.sums.add(exact, real)
        self.wrong += int((error > allowed).sum())
        if error.max() > abs(self.worst[0] - self.worst[1]):
            at = int(error.argmax())
            self.worst = float(exact.flatten()[at]), float(real.flatten()[at])

    def fill_row(self) -> None:
        row, sums = self.row, self.sums
        if not sums.count:
            row.reason = "the kernel gave no finite value"
            return
        row.sqnr_db = sums.sqnr_db
        if not row.rounds_input:
            row.overflows, row.wrong_share = self.wrong > 0, self.wrong / sums.count
            row.max_steps = sums.max_steps(self.scale)
        if self.wrong:
            row.worst_exact, row.worst_real = self.worst
