"""Turns a comparison's figures into findings."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pipeline.analysis.comparison.advice import advise
from pipeline.analysis.comparison.layer_errors import Comparison, Measurement
from pipeline.analysis.ranges.quantizer_concats import listed
from pipeline.core.results import Finding, Severity
from pipeline.metrics.error_sums import decibels
from pipeline.metrics.options import Bound

# See "Thresholds" in docs/analyses.md for the measurements behind these.
DEFAULT_LOCAL_SQNR_DB = 15.0
DEFAULT_CHANNEL_SQNR_DB = 10.0
DEFAULT_SQNR_DB_WITHOUT_LOCAL = 3.0
# Two forms of one quantized model may round a value, and one of its inputs, the other way.
_ROUNDING_MAX_STEPS = 2.5
_ROUNDING_RMS_STEPS = 0.5
_ROUNDING_SQNR_DB = 40.0  # for a layer whose output is not quantized
_INTEGER_MISMATCH_SHARE = 0.25  # ties may be broken either way
_UNHARMED_DB = 30.0
_HIDDEN_DB = 15.0  # a sample this far under the pooled SQNR is not there by chance


def judge(
    comparison: Comparison,
    measured: Sequence[tuple[Measurement, Mapping[str, Any]]],
    bounds: Mapping[str, Bound],
) -> Iterator[Finding]:
    """The findings that the rows of the `layers` and `outputs` tables deserve, layers first."""
    by_parts = bounds.get("local_channel_sqnr_db") != Bound()
    for measurement, row in measured:
        layer = row.get("layer")
        own = measurement.local if layer and measurement.has_local else measurement.total
        if own.state == "nonfinite":
            yield _nonfinite(comparison, row, own.nonfinite_one_sided)
            continue
        beyond_rounding = _beyond_rounding(measurement) if comparison.same_quantization else None
        faults = [*filter(None, [beyond_rounding]), *_broken_bounds(measurement, row, bounds)]
        if by_parts and (hidden := _ruined_parts(measurement)):
            faults += hidden
            by_parts = by_parts and not layer  # the output would only repeat it
        if faults:
            yield Finding(
                code="divergence",
                severity="warning",
                model=comparison.candidate.name,
                layer=layer,
                message=f"{_subject(row)} departs from {comparison.reference.name}: "
                + "; ".join(faults),
                advice=advise(comparison, row.get("covers", []), bool(beyond_rounding)),
            )


def _subject(row: Mapping[str, Any]) -> str:
    if not row.get("layer"):
        return f"the model's output {row['output']}".strip()
    return " + ".join(row["covers"]) + (f" (call {row['call']})" if row.get("call") else "")


def _nonfinite(comparison: Comparison, row: Mapping[str, Any], count: int) -> Finding:
    """It is as grave as what comes of it at the model's outputs."""
    reference, model = comparison.reference.name, comparison.candidate.name
    outputs = [each.total for each in comparison.outputs.values() if each.samples]
    message = f"{_subject(row)}: {count} value(s) are NaN or infinite in only one of {model} and "
    message += reference
    severity: Severity = "error"
    if outputs and all(each.state != "nonfinite" for each in outputs):
        worst_db = decibels(max(each.noise for each in outputs))
        severity = "info" if worst_db >= _UNHARMED_DB else "warning"
        message += ". The outputs stay finite"
        message += f", at {worst_db:.1f} dB" if math.isfinite(worst_db) else ""
    return Finding(
        code="nonfinite",
        severity=severity,
        model=model,
        layer=row.get("layer"),
        message=message,
        advice="Look for an overflow, or a division by a value that rounding made zero.",
    )


def _ruined_parts(measurement: Measurement) -> list[str]:
    """The channels and samples of a model output that its pooled SQNR hides."""
    if measurement.parts.pooled.state != "ok":
        return []
    parts, faults = measurement.parts.figures(), []
    if parts.ruined_channels:
        faults.append(
            f"it loses {listed(parts.ruined_channels)} of axis {parts.channel_axis}, "
            f"the worst at {parts.worst_channel_sqnr_db or 0:.1f} dB"
        )
    worst_db = parts.worst_sample_sqnr_db
    if parts.ruined_samples and (parts.sqnr_db or 0) - (worst_db or 0) >= _HIDDEN_DB:
        faults.append(
            f"it loses {parts.ruined_samples} sample(s), and sample {parts.worst_sample} is at "
            f"{worst_db or 0:.1f} dB"
        )
    return faults


def _beyond_rounding(measurement: Measurement) -> str | None:
    local, scale = measurement.local, measurement.scale
    largest, typical = local.max_steps(scale), local.rms_steps(scale)
    if largest is not None and typical is not None:
        # At 16 bits a step nears float32's own error, so the gap must show in the SQNR too.
        is_float_noise = local.sqnr_db is not None and local.sqnr_db > 2 * _ROUNDING_SQNR_DB
        if (largest > _ROUNDING_MAX_STEPS or typical > _ROUNDING_RMS_STEPS) and not is_float_noise:
            return f"given the same input it is up to {largest:.0f} steps off, more than rounding"
    elif local.sqnr_db is not None and local.sqnr_db < _ROUNDING_SQNR_DB:
        return f"given the same input it agrees to only {local.sqnr_db:.1f} dB"
    return None


def _broken_bounds(
    measurement: Measurement, row: Mapping[str, Any], bounds: Mapping[str, Bound]
) -> list[str]:
    default = (
        {
            "local_sqnr_db": Bound(min=DEFAULT_LOCAL_SQNR_DB),
            "local_channel_sqnr_db": Bound(min=DEFAULT_CHANNEL_SQNR_DB),
        }
        if measurement.has_local
        else {"sqnr_db": Bound(min=DEFAULT_SQNR_DB_WITHOUT_LOCAL)}
    )
    faults = []
    for name, bound in {**default, **bounds}.items():
        sums = measurement.local if name.startswith("local_") else measurement.total
        value = row.get(name)
        if name in ("sqnr_db", "local_sqnr_db") and bound.min is not None:
            if sums.state == "zero_reference":
                faults.append("the reference is all zeros here, and this model is not")
            elif sums.mismatches and sums.mismatches > _INTEGER_MISMATCH_SHARE * sums.count:
                faults.append(f"{sums.mismatches} of {sums.count} integers differ")
        if value is not None and bound.min is not None and value < bound.min:
            faults.append(f"{name} is {value:.4g}, under the threshold of {bound.min:g}")
        if value is not None and bound.max is not None and value > bound.max:
            faults.append(f"{name} is {value:.4g}, over the threshold of {bound.max:g}")
    return list(dict.fromkeys(faults))
