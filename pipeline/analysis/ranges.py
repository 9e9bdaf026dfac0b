"""How well a quantizer's range fits the values that reach it."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from pipeline.analysis.tallies import by_channel, chunks, own_axis
from pipeline.data.batch import Batch
from pipeline.models.base import Model, along
from pipeline.models.flow import ACTIVATIONS, WEIGHTED, Flow, Key, Kind, Step
from pipeline.models.quantizers import Quantizer

_MASK = 1e30  # transformers mask with float32's least value, which stands for minus infinity
_TAKES_ACTIVATION = WEIGHTED | {Kind.BATCH_NORM, Kind.ADD}


@dataclass(frozen=True)
class StaticGrid:
    """The values that a static integer quantizer can hold."""

    scale: Tensor
    zero_point: Tensor
    low: int
    high: int
    axis: int | None

    @classmethod
    def of(cls, quantizer: Quantizer | None) -> StaticGrid | None:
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


class Fit:
    """Sums for each channel of what one quantizer gets.

    Values are first cut to `meant`, the bounds of a ReLU or ReLU6 whose work the quantizer does.
    `rounded` says that they are on the grid already, so what was clipped cannot be seen.
    """

    def __init__(
        self,
        grid: StaticGrid,
        axis: int | None,
        rounded: bool,
        meant: tuple[float, float] = (-math.inf, math.inf),
    ) -> None:
        self.grid, self.rounded = grid, rounded
        self.axis = axis if grid.axis is None else grid.axis
        self._meant = meant
        # Rows: values, values beyond the range, values at its ends, Σ value², Σ excess².
        self._sums = torch.zeros(5, 0, dtype=torch.float64)
        self.min = self.max = torch.zeros(0, dtype=torch.float64)

    def add(self, tensor: Tensor) -> None:
        if not tensor.numel() or not self.grid.fits(tensor):
            return
        rows = by_channel(
            tensor, own_axis(tensor, self.axis) if tensor.ndim > 1 else self.grid.axis
        )
        if not len(self.min):
            self._sums = torch.zeros(5, len(rows), dtype=torch.float64)
            self.min = torch.full((len(rows),), math.inf, dtype=torch.float64)
            self.max = -self.min
        elif len(rows) != len(self.min):  # that axis follows the input's length: it has no channels
            self.axis, rows = None, rows.reshape(1, -1)
            self._sums = self._sums.sum(1, keepdim=True)
            self.min, self.max = self.min.amin(0, keepdim=True), self.max.amax(0, keepdim=True)
        for chunk in chunks(rows):
            self._add(chunk)

    def _add(self, values: Tensor) -> None:
        low, high, half = (item[:, None] for item in (*self.grid.ends, self.grid.scale / 2))
        real = values.abs() < _MASK
        values = values.clamp(*self._meant).where(real, 0.0)
        excess = (values - values.clamp(low, high)).abs_()
        # Zeros pile up at an end that is zero, and a ReLU6's sixes at six, with nothing clipped.
        at_low = (values < low + half) & (low < -half)
        at_high = (values > high - half) & (high < self._meant[1] - half) & (high > half)
        beyond = excess > half * 1.001  # a symmetric range ends half a step short of the peak
        parts = real, beyond, at_low | at_high, values.square(), excess.square_() * beyond
        self._sums += torch.stack([part.sum(1).double() for part in parts])
        self.min = self.min.minimum(values.where(real, math.inf).amin(1))
        self.max = self.max.maximum(values.where(real, -math.inf).amax(1))

    @property
    def count(self) -> int:
        return int(self._sums[0].sum())

    @property
    def clipped(self) -> float | None:
        return float(self._sums[1].sum()) / self.count if self.count and not self.rounded else None

    @property
    def saturated(self) -> float | None:
        return float(self._sums[2].sum()) / self.count if self.count else None

    @property
    def clipping_sqnr_db(self) -> float | None:
        signal, error = self._sums[3:].sum(1).tolist()
        return 10 * math.log10(signal / error) if error and self.clipped else None

    @property
    def range_used(self) -> float | None:
        """The share of the range that the values and zero span, in the channel that uses most."""
        if not self.count:
            return None
        low, high = self.grid.ends
        spans = self.max.clamp_min(0).minimum(high) - self.min.clamp_max(0).maximum(low)
        if self.grid.axis is None:
            spans = self.max.max().clamp_min(0).minimum(high) - self.min.min().clamp(low, 0 * low)
        return float((spans / (high - low)).max())

    def channel_shares(self) -> list[dict[str, float | None]]:
        shares = (self._sums[1:3] / self._sums[0]).T.tolist()
        return [{"clipped": None if self.rounded else a, "saturated": b} for a, b in shares]


class ActivationFits:
    """Streams batches past a model's static activation quantizers."""

    def __init__(
        self, model: Model, flow: Flow, quantizers: list[Quantizer], channel_axis: int | None
    ) -> None:
        self._model = model
        self.fits: dict[Quantizer, Fit] = {}
        # For each name, a Fit for each tensor that it rounds. Several readers share one.
        self._by_name: dict[str, dict[object, Fit]] = defaultdict(dict)
        axes = flow.channel_axes()
        for q in quantizers:
            if q.part == "weights" or not (grid := StaticGrid.of(q)):
                continue
            axis = channel_axis if channel_axis is not None else _channel_axis(q, flow, axes)
            fit = Fit(grid, axis, q.rounds_in_kernel, _meant_bounds(q, grid, flow))
            self.fits[q] = self._by_name[q.name].setdefault(q.tap or (q.layer, q.call), fit)

    def add(self, batch: Batch) -> None:
        given = self._model.before_rounding(batch) if self.fits else {}
        for name, fits in self._by_name.items():
            tensors = given.get(name, [])
            for call, fit in enumerate(fits.values()):
                for tensor in [tensors[call]] if len(tensors) == len(fits) else tensors:
                    fit.add(tensor)


def writer_of(quantizer: Quantizer, flow: Flow) -> Step | None:
    """The step that computed the quantizer's values, before any reshapes."""
    step = flow.steps.get(Key(*quantizer.tap[:2])) if quantizer.tap else None
    while step and step.kind in (Kind.MOVE, Kind.IDENTITY) and step.inputs:
        step = flow.steps[step.inputs[0]]
    return step


def _channel_axis(quantizer: Quantizer, flow: Flow, axes: dict[Key, int]) -> int:
    own = Key(quantizer.layer, quantizer.call or 0)
    knows_its_axis = own in flow.steps and flow.steps[own].kind in WEIGHTED
    return axes.get(own if knows_its_axis or not quantizer.tap else Key(*quantizer.tap[:2]), 1)


def _meant_bounds(quantizer: Quantizer, grid: StaticGrid, flow: Flow) -> tuple[float, float]:
    """Tools drop a ReLU or ReLU6 whose quantizer cuts at the same place, and leave no trace."""
    writer = writer_of(quantizer, flow)
    if writer is None:
        return -math.inf, math.inf
    reader = flow.sole_reader(writer)
    kinds = {writer.members[-1].kind, reader.kind if reader else None}
    low, high = (float(end.max()) for end in grid.ends)
    absorbs = low == 0 and writer.kind in _TAKES_ACTIVATION
    if not absorbs and not kinds & ACTIVATIONS:
        return -math.inf, math.inf
    ends_at_six = low == 0 and abs(high - 6) <= float(grid.scale.max())
    return 0.0, 6.0 if Kind.RELU6 in kinds or ends_at_six else math.inf


def weight_fits(model: Model, flow: Flow, quantizers: list[Quantizer]) -> dict[Quantizer, Fit]:
    """Against the weights from before rounding, where the model still holds them."""
    grids = {q: grid for q in quantizers if q.weight and (grid := StaticGrid.of(q))}
    if not grids:
        return {}
    twin, weights = model.float_twin(), model.weights()
    unrounded = twin.weights() if twin else weights if model.provenance.precision == "float" else {}
    fits = {}
    for q, grid in grids.items():
        if weight := unrounded.get(str(q.weight)) or weights.get(str(q.weight)):
            step = flow.steps.get(Key(q.layer, q.call or 0))
            fits[q] = Fit(grid, weight_axis(step), rounded=q.weight not in unrounded)
            fits[q].add(weight.values)
    return fits


def weight_axis(step: Step | None) -> int:
    """The axis of a weight that runs over the layer's output channels."""
    return int(step is not None and step.kind is Kind.CONV_TRANSPOSE)


def unmeasured_because(quantizer: Quantizer, fit: Fit | None) -> str | None:
    """Why a quantizer has no share of clipped values."""
    if fit and fit.count:
        return "its values from before rounding cannot be seen" if fit.rounded else None
    if quantizer.dynamic:
        return "its range is worked out anew for each batch"
    if quantizer.low is None:
        return "it rounds to a float type"
    if quantizer.call is None:
        return "its layer does not run on this data"
    if quantizer.scale is None:
        return "it has no range yet"
    return "no finite value reached it" if fit else "its scales do not run along one axis"


def common_zero_point(quantizer: Quantizer | None) -> int | None:
    """None where the channels differ."""
    points = quantizer.zero_point if quantizer else None
    return None if points is None or points.min() != points.max() else int(points.min())
