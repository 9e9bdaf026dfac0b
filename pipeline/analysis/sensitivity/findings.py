"""The `advice` table of `sensitivity`, and its findings."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pipeline.analysis.metrics import decibels
from pipeline.analysis.sensitivity.causes import ORDINARY
from pipeline.analysis.sensitivity.subject import Subject
from pipeline.report.formats import counted
from pipeline.results import Finding

NO_GAIN_DB = 0.1
_ALARMING_GAIN_DB = 3.0  # the fault doubles the model's squared error
_HARMLESS_DB = 30.0  # a layer that leaves this much is not worth an alarm, whatever it could gain
SAME_MODEL_NOISE = 1e-7


@dataclass
class AdviceRow:
    model: str
    layer: str
    covers: list[str]
    call: int
    sqnr_db: float | None
    cause: str
    evidence: str
    override: dict[str, Any] | None = None
    override_text: str | None = None
    gain_db: float | None = None
    sqnr_after_db: float | None = None
    speed_cost: str | None = None
    reason: str | None = None


def blame_findings(rows: Sequence[AdviceRow], has_calibration: bool) -> Iterator[Finding]:
    """A warning for each fault that matters, and otherwise a note on the worst layer."""
    faults = {row.override_text or row.layer: row for row in reversed(rows) if _is_alarming(row)}
    for row in [row for row in rows if any(row is each for each in faults.values())] or rows[:1]:
        call = f" (call {row.call})" if row.call else ""
        alone = "spoils the output" if row.sqnr_db is None else f"leaves {row.sqnr_db:.1f} dB"
        yield Finding(
            code="sensitive_layer",
            severity="warning" if faults else "info",
            model=row.model,
            layer=row.layer,
            message=f"quantizing {' + '.join(row.covers)}{call} alone {alone}: {row.evidence}",
            advice=_advice(row, has_calibration),
        )


def _is_alarming(row: AdviceRow) -> bool:
    if row.cause in ORDINARY or (row.sqnr_db or 0) >= _HARMLESS_DB:
        return False
    return row.cause == "wrong_weights" or (row.gain_db or 0) >= _ALARMING_GAIN_DB


def _advice(row: AdviceRow, has_calibration: bool) -> str:
    if row.cause == "wrong_weights":
        return "Check this layer's weight scales, and that both models come from one checkpoint."
    recalibrate = "Calibrate on data like this. " if row.cause == "clipping" else ""
    if row.override_text is None:
        return f"{recalibrate}+experiment=tune tries remedies together."
    after = "" if row.sqnr_after_db is None else f", to {row.sqnr_after_db:.1f} dB"
    ranges = " with ranges from these samples" if recalibrate and not has_calibration else ""
    return (
        f"{recalibrate}Add {row.override_text} to the recipe's overrides. It gained "
        f"{row.gain_db:.1f} dB{ranges}{after}. Its cost in speed: {row.speed_cost}."
    )


def caveats(subject: Subject) -> Iterator[Finding]:
    """Where the model with every quantizer off is not the reference."""
    lacking = [layer for layer in subject.layers.values() if layer.lacks_float_weights]
    if subject.weights_moved:
        rest = (
            "Its float weights are not at hand, so only activations are ranked."
            if lacking
            else "Each figure is against its own fine-tuned float weights."
        )
        yield Finding(
            code="weights_moved",
            severity="info",
            model=subject.name,
            message=f"its weights differ from those of {subject.reference_name} by more than "
            f"rounding, as after QAT. {rest}",
            advice="Give the fake-quantized model to rank the weights too." if lacking else "",
        )
    elif subject.unrounded.noise > SAME_MODEL_NOISE or not subject.unrounded.count:
        gap = decibels(subject.unrounded.noise)
        seen = f"is {gap:.1f} dB from" if subject.unrounded.count else "shares no output with"
        cause = f": {counted(len(lacking), 'layer')} kept rounded weights" if lacking else ""
        yield Finding(
            code="unexplained_error",
            severity="warning" if gap < _HARMLESS_DB or not subject.unrounded.count else "info",
            model=subject.name,
            message=f"with every quantizer off it {seen} {subject.reference_name} on the first "
            f"batch{cause}. No row accounts for that",
            advice="compare_weights and featuremap_similarity show where the two differ.",
        )
