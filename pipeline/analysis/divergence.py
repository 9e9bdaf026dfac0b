"""Turns a comparison's figures into findings."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pipeline.analysis.advice import advise
from pipeline.analysis.comparison import Comparison, Measurement
from pipeline.analysis.metric_options import Bound
from pipeline.results import Finding

# See "Thresholds" in docs/analyses.md for the measurements behind these.
DEFAULT_LOCAL_SQNR_DB = 15.0
DEFAULT_CHANNEL_SQNR_DB = 10.0
DEFAULT_SQNR_DB_WITHOUT_LOCAL = 3.0
# Two forms of one quantized model may round a value, and one of its inputs, the other way.
_ROUNDING_MAX_STEPS = 2.5
_ROUNDING_RMS_STEPS = 0.5
_ROUNDING_SQNR_DB = 40.0  # for a layer whose output is not quantized
_INTEGER_MISMATCH_SHARE = 0.25  # ties may be broken either way


def judge(
    comparison: Comparison,
    measurement: Measurement,
    row: Mapping[str, Any],
    bounds: Mapping[str, Bound],
) -> Finding | None:
    """The finding that a row of the `layers` or `outputs` table deserves, if any."""
    layer = row.get("layer")
    subject = " + ".join(row["covers"]) if layer else f"the model's output {row['output']}".strip()
    subject += f" (call {row['call']})" if row.get("call") else ""
    reference, model = comparison.reference.name, comparison.candidate.name
    own = measurement.local if layer and measurement.has_local else measurement.total
    if own.state == "nonfinite":
        return Finding(
            code="nonfinite",
            severity="error",
            model=model,
            layer=layer,
            message=f"{subject}: {own.nonfinite_one_sided} value(s) are NaN or infinite in only "
            f"one of {model} and {reference}",
            advice="Look for an overflow, or a division by a value that rounding made zero.",
        )
    beyond_rounding = _beyond_rounding(measurement) if comparison.same_quantization else None
    faults = [*filter(None, [beyond_rounding]), *_broken_bounds(measurement, row, bounds)]
    if not faults:
        return None
    return Finding(
        code="divergence",
        severity="warning",
        model=model,
        layer=layer,
        message=f"{subject} departs from {reference}: {'; '.join(faults)}",
        advice=advise(comparison, row.get("covers", []), bool(beyond_rounding)),
    )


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
