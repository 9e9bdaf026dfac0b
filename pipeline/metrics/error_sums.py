"""Error between two streams of tensors, kept as float64 sums."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from pipeline.core import plugins
from pipeline.core.errors import InputError
from pipeline.data.batch import Batch
from pipeline.metrics.energies import CHUNK, ROW, Sums, channel_energies, exact_sums, quick_sums
from pipeline.metrics.options import user_metrics
from pipeline.metrics.padding import Padding

State = Literal["ok", "identical", "zero_reference", "nonfinite", "not_measured"]
UserMetric = Callable[[Tensor, Tensor], Any]

_LARGE = 1 << 15  # elements. A smaller tensor gains nothing from float32
MASK = 1e30  # transformers masks with float32's lowest value, which stands for minus infinity
_MASK_LEVELS = (-1e4, -65504.0, -1e9)  # what older code, float16 and its converters use instead
_NEAR = 0.01  # relative tolerance, since an attention score is added to the mask


@dataclass
class ErrorSums:
    """Running sums of the error between two tensors.

    Positions where either side is NaN or infinite are counted, and left out of every figure.
    Attention masks are left out too, since each number type writes them differently.
    """

    nonfinite: int = 0
    nonfinite_one_sided: int = 0
    mismatches: int | None = None  # set for integer tensors, which are compared for equality
    _sums: Sums = field(default_factory=Sums)

    @property
    def count(self) -> int:
        return self._sums.elements

    def add(self, reference: Tensor, candidate: Tensor) -> None:
        if not reference.numel():
            return
        if reference.is_complex() and candidate.is_complex():
            reference, candidate = torch.view_as_real(reference), torch.view_as_real(candidate)
        if not (reference.is_floating_point() or candidate.is_floating_point()):
            self.mismatches = (self.mismatches or 0) + int((reference != candidate).sum())
        one, other = reference.reshape(-1), candidate.reshape(-1)
        is_usual = one.dtype == other.dtype == torch.float32 and len(one) >= _LARGE
        in_rows = len(one) - len(one) % ROW if is_usual else 0
        quick = quick_sums(one[:in_rows], other[:in_rows]) if in_rows else ()
        for start, sums in zip(range(0, in_rows, CHUNK), quick, strict=True):
            piece = slice(start, min(start + CHUNK, in_rows))
            self._sums = self._sums.joined(sums or self._exact(one[piece], other[piece]))
        for start in range(in_rows, len(one), CHUNK):
            piece = slice(start, start + CHUNK)
            self._sums = self._sums.joined(self._exact(one[piece], other[piece]))

    def merge(self, other: ErrorSums) -> None:
        self.nonfinite += other.nonfinite
        self.nonfinite_one_sided += other.nonfinite_one_sided
        if other.mismatches is not None:
            self.mismatches = (self.mismatches or 0) + other.mismatches
        self._sums = self._sums.joined(other._sums)

    def _exact(self, reference: Tensor, candidate: Tensor) -> Sums:
        reference, candidate = reference.double(), candidate.double()
        sums = exact_sums(reference, candidate)
        may_be_masked = sums.reference_energy > 0.9 * _MASK_LEVELS[0] ** 2
        if math.isfinite(sums.largest_error) and not may_be_masked:
            return sums
        finite = reference.isfinite() & candidate.isfinite()
        # Near one of the smaller mask values, two values that agree may be real ones.
        are_real = (reference > -MASK) & reference.isclose(candidate, rtol=2 * _NEAR)
        masked = is_mask(reference) & is_mask(candidate) & ~are_real
        alike = masked | (reference == candidate) | (reference.isnan() & candidate.isnan())
        self.nonfinite += int((~finite).sum())
        self.nonfinite_one_sided += int((~finite & ~alike).sum())
        return exact_sums(reference[finite & ~masked], candidate[finite & ~masked])

    @property
    def state(self) -> State:
        if self.nonfinite_one_sided:
            return "nonfinite"
        if not self.count:
            return "not_measured"
        if self._sums.largest_error == 0 and not self.mismatches:
            return "identical"
        is_zero = self._sums.reference_energy == 0 and self.mismatches is None
        return "zero_reference" if is_zero else "ok"

    @property
    def cosine(self) -> float | None:
        sums = self._sums
        norms = math.sqrt(sums.reference_energy) * math.sqrt(sums.candidate_energy)
        if not norms or self.mismatches is not None:
            return None
        return 1.0 if sums.largest_error == 0 else max(-1.0, min(1.0, sums.product / norms))

    @property
    def sqnr_db(self) -> float | None:
        signal, error = self._sums.reference_energy, self._sums.squared_error
        if not (signal and error) or self.mismatches is not None:
            return None
        return 10 * (math.log10(signal) - math.log10(error))

    @property
    def noise(self) -> float:
        """The squared error over the reference's energy; for integers, the share that differs."""
        signal, error = self._sums.reference_energy, self._sums.squared_error
        if self.nonfinite_one_sided or (error and not signal):
            return math.inf
        if self.mismatches is not None:
            return self.mismatches / max(self.count, 1)
        return error and error / signal

    @property
    def mse(self) -> float | None:
        return self._sums.squared_error / self.count if self.count else None

    @property
    def l1(self) -> float | None:
        return self._sums.absolute_error / self.count if self.count else None

    @property
    def max_abs_error(self) -> float | None:
        return self._sums.largest_error if self.count else None

    def max_steps(self, scale: float | None) -> float | None:
        return self._sums.largest_error / scale if scale and self.count else None

    def rms_steps(self, scale: float | None) -> float | None:
        return math.sqrt(self.mse) / scale if scale and self.mse is not None else None

    def figures(self) -> dict[str, Any]:
        names = ("state", "cosine", "mse", "l1", "sqnr_db", "max_abs_error", "nonfinite")
        return {name: getattr(self, name) for name in names}


class ChannelSums:
    """Running sums for the SQNR of the median channel.

    One huge channel dominates a pooled SQNR. It also sets a quantization range in which the other
    channels become zero, and the pooled figure would hide that.
    """

    def __init__(self, axis: int) -> None:
        self._axis = axis
        self._energies: Tensor | None = None  # (signal or error, channel)
        self._channels_vary = False

    def add(self, reference: Tensor, candidate: Tensor) -> None:
        if not (
            _has_axis(reference, self._axis) and reference.is_floating_point() and reference.numel()
        ):
            return
        energies = channel_energies(reference, candidate, self._axis)
        if self._energies is None:
            self._energies = energies
        elif self._energies.shape == energies.shape:
            self._energies += energies
        else:
            self._channels_vary = True

    @property
    def median_sqnr_db(self) -> float | None:
        if self._energies is None or self._channels_vary:
            return None
        signal, error = self._energies
        ratios = (signal / error)[(signal > 0) & signal.isfinite() & error.isfinite()]
        # Take the better of two middle channels, so that one weak channel of two raises no alarm.
        median = -float((-ratios).median()) if len(ratios) else math.inf
        return 10 * math.log10(median) if 0 < median < math.inf else None


@dataclass(frozen=True)
class ExtraMetrics:
    """The metrics that are only worked out when asked for."""

    kl: bool
    of_user: Mapping[str, UserMetric]

    @classmethod
    def of(cls, metrics: Sequence[plugins.Reference]) -> ExtraMetrics:
        own = {name: plugins.as_callable(item) for name, item in user_metrics(metrics).items()}
        return cls("kl" in metrics, own)

    @property
    def names(self) -> list[str]:
        return [*(["kl"] if self.kl else []), *self.of_user]


class ExtraSums:
    def __init__(self, metrics: ExtraMetrics, channel_axis: int) -> None:
        self._axis = channel_axis
        self._metrics = metrics
        self._totals = dict.fromkeys(metrics.names, 0.0)
        self._counts = dict.fromkeys(metrics.names, 0)

    def add(self, reference: Tensor, candidate: Tensor, batch: Batch | None) -> None:
        """Adds a batch.

        The user's metric is called on one sample at a time where possible, so that its mean does
        not depend on the batch size.
        """
        if not self._totals or not reference.is_floating_point() or not reference.numel():
            return
        sides = [[reference], [candidate]]
        if batch is not None:
            padding = Padding(batch)
            if reference.shape[:1] == (len(batch),):
                sides = [padding.by_sample(side) for side in (reference, candidate)]
            else:
                sides = [[padding.dropped(side)] for side in (reference, candidate)]
            reference, candidate = padding.dropped(reference), padding.dropped(candidate)
        if self._metrics.kl and _has_axis(reference, self._axis):
            divergences = _kl(reference, candidate, self._axis)
            self._totals["kl"] += float(divergences.sum())
            self._counts["kl"] += len(divergences)
        for name, metric in self._metrics.of_user.items():
            for one, other in zip(*sides, strict=True):
                self._totals[name] += as_number(metric(one.clone(), other.clone()), name)
                self._counts[name] += 1

    def figures(self) -> dict[str, float | None]:
        return {name: self._totals[name] / n if n else None for name, n in self._counts.items()}


def is_mask(values: Tensor) -> Tensor:
    """True where a tensor holds an attention mask's stand-in for minus infinity."""
    values = values if values.dtype == torch.float64 else values.float()
    found = values <= -MASK
    for level in _MASK_LEVELS:
        found |= (values / level - 1).abs() < _NEAR
    return found


def decibels(noise: float) -> float:
    """Converts a ratio of squared error to signal energy into an SQNR in dB."""
    return -10 * math.log10(noise) if noise else math.inf


def shaped_like(tensor: Tensor, other: Tensor) -> Tensor:
    """Restores the batch axis, which an eager `squeeze()` drops from a batch of one sample."""
    lacks_batch_axis = (1, *tensor.shape) == other.shape or (1, *other.shape) == tensor.shape
    return tensor.reshape(other.shape) if lacks_batch_axis else tensor


def as_number(value: Any, metric: str) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError) as error:
        found = f"shape {list(value.shape)}" if hasattr(value, "shape") else type(value).__name__
        raise InputError(f"the metric '{metric}' must return one number, not {found}") from error


def _has_axis(tensor: Tensor, axis: int) -> bool:
    """Whether the tensor has this channel axis.

    A vector has one value per sample, and no channels.
    """
    return tensor.ndim > 1 and -tensor.ndim <= axis < tensor.ndim


def _kl(reference: Tensor, candidate: Tensor, axis: int) -> Tensor:
    """KL(reference ‖ candidate) of the softmax along an axis, at each position that has one."""
    log_p, log_q = reference.double().log_softmax(axis), candidate.double().log_softmax(axis)
    terms = torch.where(log_p == -math.inf, 0.0, log_p.exp() * (log_p - log_q))
    divergences = terms.sum(axis).flatten()
    return divergences[~divergences.isnan()].clamp_min(0)
