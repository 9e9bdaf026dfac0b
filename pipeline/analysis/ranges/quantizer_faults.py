"""Decides which quantizers do not fit their data, and words the findings."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from pipeline.analysis.on_purpose import goes_by_gradients
from pipeline.analysis.ranges.fit import Fit
from pipeline.analysis.ranges.quantizer_calibration import other_preprocessing
from pipeline.core.results import Finding, Severity
from pipeline.models.base import Provenance
from pipeline.models.layer_graph import Kind, Step
from pipeline.models.quant_params import Quantizer
from pipeline.models.rescaling import FACTORS

CHOSEN = "chosen_by_gradients"
_FEW_CLIPPED_DB = 20.0  # below this SQNR, clipping counts however few values it affects
_MANY_CLIPPED, _MANY_CLIPPED_DB = 0.01, 30.0
_MANY_SATURATED, _LEAST_SATURATED = 0.05, 8
_LEAST_RANGE_USED, _FEW_STEPS = 1 / 16, 16
_OUTLIER_RATIO, _OUTLIER_STEPS, _OUTLIER_RANGE_USED = 8.0, 32, 1 / 4
_LEAST_WIPED_OUT = 7  # fewer all-zero channels than this may simply be dead
_ORDINARY_QUANTILE = 0.9
_LEAST_VALUES = 16  # with fewer, a range or a channel's peak is chance
# Probabilities concentrate in a few classes or tokens, and always have the range 0 to 1.
_PROBABILITIES = ("softmax", "sigmoid")
_LOOKUPS = ("embedding", "gather")
_BOUNDED = (*_PROBABILITIES, "tanh", "clamp", "clip")  # their values pile up at the ends by design


@dataclass(frozen=True)
class Outlier:
    """The channel with the largest values, compared with the 90th percentile of the others'
    peaks."""

    channel: int
    ratio: float
    ordinary_steps: float


@dataclass(frozen=True)
class Site:
    """A quantizer of a model, with what was measured at it."""

    model: str
    provenance: Provenance
    quantizer: Quantizer
    fit: Fit | None
    step: Step | None
    writer: Step | None
    call: int | None  # None if its layer never runs
    calibrated: bool
    reason: str | None  # why figures are missing, or in doubt
    has_16_bits: bool = True  # whether its runtime supports 16-bit activations

    @property
    def covers(self) -> list[str]:
        return [m.layer for m in self.step.members] if self.step else [self.quantizer.layer]

    @cached_property
    def outlier(self) -> Outlier | None:
        return _find_outlier(self.quantizer, self.fit, self.writer)

    @property
    def subject(self) -> str:
        q = self.quantizer
        side = "input" if q.part == "inputs" else "output"
        return (
            q.weight
            or f"the {'weight' if q.part == 'weights' else side} of {q.layer or 'the model'}"
        )

    def finding(
        self, code: str, message: str, advice: str, severity: Severity = "warning"
    ) -> Finding:
        call = None if self.quantizer.part == "weights" else self.call
        where = {"model": self.model, "layer": self.quantizer.layer, "covers": self.covers}
        return Finding(
            code=code, severity=severity, message=message, advice=advice, call=call, **where
        )

    def coarseness(self, code: str, message: str, advice: str, is_gross: bool = False) -> Finding:
        """A finding about a poor range. If gradient calibration chose the range, it starts as a
        note, and the model's output SQNR later decides its severity."""
        if self.quantizer.part == "weights" or not goes_by_gradients(self.provenance, self.covers):
            return self.finding(code, message, advice)
        advice = (
            "The recipe chose this range to keep the output error low. If the model's score "
            "suffers, calibrate on more samples like the evaluation data, with the same "
            "preprocessing, or follow the advice of `sensitivity`."
        )
        found = self.finding(code, message, advice, "warning" if is_gross else "info")
        return found.model_copy(update={"cause": CHOSEN})


def _find_outlier(quantizer: Quantizer, fit: Fit | None, writer: Step | None) -> Outlier | None:
    """The peak channel. None if the channels have separate scales, or too few values to judge."""
    if fit is None or not fit.count or fit.qparams.axis is not None:
        return None
    if _is_one_of(writer, _PROBABILITIES):
        return None
    if quantizer.part != "weights" and fit.count < _LEAST_VALUES * len(fit.min):
        return None
    peaks = (-fit.min.maximum(fit.low)).maximum(fit.max.minimum(fit.high)).clamp_min(0)
    channel, step = int(peaks.argmax()), float(fit.scale)
    # Dead channels are ignored. In quantized values they cannot be told from channels that the
    # outlier has wiped out, so there all channels count.
    others = (peaks if fit.rounded else peaks[peaks > 0]).sort().values[:-1]
    may_be_dead = quantizer.part != "weights" and len(others) < _LEAST_WIPED_OUT
    if not len(others) or (may_be_dead and not others.any()):
        return None
    ordinary = float(others.quantile(_ORDINARY_QUANTILE, interpolation="higher"))
    ordinary = max(ordinary, step / 2) if fit.rounded else ordinary
    return Outlier(channel, float(peaks[channel]) / ordinary, ordinary / step)


def _is_one_of(step: Step | None, types: tuple[str, ...]) -> bool:
    return step is not None and any(name in step.members[-1].type.lower() for name in types)


def find_faults(sites: list[Site]) -> Iterator[Finding]:
    """The findings for one model's quantizers, earliest layer first within each code."""
    uncalibrated: dict[tuple[str, bool], list[Site]] = defaultdict(list)
    # The readers of one tensor share its Fit.
    measured: dict[object, Site] = {}
    for site in sites:
        q = site.quantizer
        if not site.calibrated:
            uncalibrated[q.layer, site.call is not None].append(site)
        elif site.fit and site.fit.count and q.dtype != "int32" and FACTORS not in (q.weight or ""):
            measured.setdefault(q.weight or site.fit, site)
    yield from (_uncalibrated(own, runs) for (_, runs), own in uncalibrated.items())
    mismatches = list(filter(None, map(_calibration_mismatch, measured.values())))
    yield from mismatches
    yield from filter(None, map(_clipping, measured.values()))
    yield from filter(None, map(_outlier_channel, measured.values()))
    # After a missing or wrong range, all later tensors look too small for their ranges too.
    if not mismatches and not any(runs for _, runs in uncalibrated):
        yield from _wide_ranges(list(measured.values()))


def _uncalibrated(sites: list[Site], runs: bool) -> Finding:
    site = sites[0]
    parts = " and ".join(dict.fromkeys(each.quantizer.part for each in sites))
    message = f"{site.quantizer.layer or 'the model'} was never calibrated ({parts})"
    severity: Severity = "warning" if site.provenance.precision == "float" else "error"
    advice = "Run representative data through the prepared model, with its observers on, "
    advice += "before you convert it."
    if runs:
        message += ", so its ranges do not reflect the data"
    else:
        message += ", but it does not run on this data"
        severity, advice = "info", "If it runs in production, calibrate on data that reaches it."
    return site.finding("uncalibrated", message, advice, severity)


def _calibration_mismatch(site: Site) -> Finding | None:
    fit, is_input = site.fit, site.writer is not None and site.writer.kind is Kind.INPUT
    if not (fit and is_input and (ways := other_preprocessing(fit))):
        return None
    message = (
        f"the model was calibrated with different preprocessing: {site.subject} has the range "
        f"{_ends(fit.qparams.span)}, which suggests values {ways[0]}, but this data spans "
        f"{_ends(fit.span)}, which suggests values {ways[1]}"
    )
    advice = "Find out which of the two the float model was trained on. Then calibrate and "
    advice += "measure with that preprocessing."
    return site.finding("calibration_mismatch", message, advice)


def _clipping(site: Site) -> Finding | None:
    fit, is_weight = site.fit, site.quantizer.part == "weights"
    assert fit is not None
    bounds = _ends(fit.qparams.span)
    clipped, saturated, sqnr_db = fit.clipped or 0, fit.saturated or 0, fit.clipping_sqnr_db
    limit = _MANY_CLIPPED_DB if clipped > _MANY_CLIPPED else _FEW_CLIPPED_DB
    # Each weight scale puts one weight at the end of its range, which is a large share of a small
    # kernel.
    piled_up = (
        fit.rounded
        and not is_weight
        and fit.piled_up >= max(_LEAST_SATURATED, _MANY_SATURATED * fit.count)
    )
    if sqnr_db is not None and sqnr_db < limit:
        message = (
            f"{_percent(clipped)} of {site.subject} is clipped, which alone lowers its SQNR to "
            f"{sqnr_db:.1f} dB: the values span {_ends(fit.span)}, but the range is {bounds}"
        )
    elif piled_up and not _is_one_of(site.writer, _BOUNDED):
        message = (
            f"{_percent(saturated)} of {site.subject} is at an end of its range, {bounds}, and "
            "was probably clipped"
        )
    else:
        return None
    advice = (
        "The weights have outgrown their scales. Calibrate again, or fine-tune at a lower rate."
        if is_weight
        else "Calibrate on samples like the evaluation data, with the same preprocessing, and "
        "with min-max or a higher percentile."
    )
    is_gross = clipped > _MANY_CLIPPED and (sqnr_db or 0) < _FEW_CLIPPED_DB
    return site.coarseness("clipping", message, advice, is_gross)


def _outlier_channel(site: Site) -> Finding | None:
    outlier, fit = site.outlier, site.fit
    if not (outlier and fit) or outlier.ratio < _OUTLIER_RATIO:
        return None
    # A channel that stays far inside an activation's range is not what set it.
    is_inside = site.quantizer.part != "weights" and (fit.range_used or 0) < _OUTLIER_RANGE_USED
    if outlier.ordinary_steps > _OUTLIER_STEPS or is_inside:
        return None
    # An embedding's rows are often added to larger values, so their own precision says little. A
    # lookup by position reads no input, so in ONNX it has no step and is known only by its node's
    # name.
    reader = site.step.members[-1].type if site.step else site.quantizer.layer.rpartition("/")[2]
    is_table = site.quantizer.part == "weights" and reader.lower().startswith(_LOOKUPS)
    unit = "row" if is_table else "channel"
    message = (
        f"{unit} {outlier.channel} sets the range of {site.subject}: its peak is "
        f"{outlier.ratio:.0f}× that of most other {unit}s, which are left with "
        f"{outlier.ordinary_steps:.2g} quantization steps or fewer"
    )
    advice = (
        f"Quantize these weights per {unit}, or leave them in float."
        if site.quantizer.part == "weights"
        else "Set `activations.equalize` in the recipe, which scales that channel down and the "
        "next layer's weights up, or "
        + ("give this tensor 16 bits." if site.has_16_bits else "leave that layer in float.")
    )
    if is_table:
        return site.finding("outlier_channel", message, advice, "info")
    return site.coarseness("outlier_channel", message, advice)


def _wide_ranges(sites: list[Site]) -> Iterator[Finding]:
    """Findings for ranges that are mostly unused. Joined or pooled tensors share their parameters,
    and it is enough that one of them fills the range."""
    sharing: dict[tuple[float, float], list[tuple[float, Fit, Site]]] = defaultdict(list)
    for site in sites:
        if (fit := site.fit) and fit.qparams.axis is None and site.quantizer.part != "weights":
            sharing[float(fit.scale), float(fit.low)].append((fit.range_used or 0, fit, site))
    for group in sharing.values():
        used, fit, site = max(group, key=lambda item: item[0])
        steps = used * float((fit.high - fit.low) / fit.scale)
        is_silent = (used == 0 and not fit.rounded) or fit.count < _LEAST_VALUES
        if used < _LEAST_RANGE_USED and steps < _FEW_STEPS and not is_silent:
            yield site.coarseness(
                "wide_range",
                f"{site.subject} uses only {steps:.2g} quantization steps, {_percent(used)} of "
                "its range " + _ends(fit.qparams.span),
                "Check the calibration data for different preprocessing or an outlier sample, or "
                "calibrate by percentile.",
            )


def _ends(span: tuple[float, float]) -> str:
    return "[{:.3g}, {:.3g}]".format(*span)


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.1 else f"{100 * share:.2g}%"
