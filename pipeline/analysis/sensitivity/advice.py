"""The `advice` table of `sensitivity`, and its findings."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pipeline.analysis.sensitivity.causes import ORDINARY, diagnose
from pipeline.analysis.sensitivity.dropped_clips import SAME_MODEL_NOISE
from pipeline.analysis.sensitivity.ranking import Ranking
from pipeline.analysis.sensitivity.remedies import NO_GAIN_DB, Remedy, best_remedies
from pipeline.analysis.sensitivity.subject import Subject
from pipeline.core.results import Finding
from pipeline.data.batch import Data
from pipeline.metrics.error_sums import decibels
from pipeline.report.formats import counted, group_name

_ALARMING_GAIN_DB = 3.0  # the fault doubles the model's squared error
_HARMLESS_DB = 30.0  # a layer that leaves this SQNR raises no warning, whatever it could gain
# Several similar faults hide each other's gain, so a low SQNR warns even without a gain. The first
# limit is for a specific fault, and the second for any cause.
_HARMFUL_DB, _RUINOUS_DB = 20.0, 10.0
_HARMFUL_SHARE, _RUINOUS_SHARE = 0.1, 0.25  # of integer outputs that change


@dataclass
class AdviceRow:
    model: str
    layer: str
    covers: list[str]
    call: int
    sqnr_db: float | None
    cause: str
    evidence: str
    changed: float | None = None  # the share of integer outputs that change
    override: dict[str, Any] | None = None
    override_text: str | None = None
    gain_db: float | None = None
    sqnr_after_db: float | None = None
    changed_before: float | None = None
    changed_after: float | None = None
    speed_cost: str | None = None
    reason: str | None = None
    remedy: str | None = None
    ruined: str | None = None
    balanced_sqnr_db: float | None = None
    balanced_gain_db: float | None = None
    balanced_after_db: float | None = None
    gain_is_estimate: bool | None = None
    ruined_samples: int | None = None
    kl: float | None = None


def advice_rows(
    subject: Subject, ranking: Ranking, top: int, calibration: Data | None
) -> list[AdviceRow]:
    diagnoses = diagnose(
        subject, ranking, [e for e in ranking.worst() if e.effect and e.noise][:top]
    )
    remedies, rows = best_remedies(subject, ranking, diagnoses, calibration), []
    for entry, found in diagnoses.items():
        names = subject.names(entry.layer)
        row = AdviceRow(
            subject.name,
            names["layer"],
            names["covers"],
            names["call"],
            entry.sqnr_db,
            found.cause,
            found.evidence,
            changed=None if subject.has_float_outputs else entry.noise,
            ruined=entry.ruined,
            ruined_samples=entry.effect.ruined_samples if entry.effect else None,
            balanced_sqnr_db=entry.balanced_sqnr_db,
        )
        rows.append(_with_remedy(row, remedies.get(entry), subject.may_rebuild_otherwise))
    return rows


def _with_remedy(row: AdviceRow, remedy: Remedy | None, is_estimate: bool) -> AdviceRow:
    if remedy is None or not remedy.gain_db >= NO_GAIN_DB:
        row.reason = f"no override for this layer alone was found to gain {NO_GAIN_DB} dB"
        return row
    option, before, after = remedy.option, remedy.before, remedy.after
    row.remedy, row.speed_cost, row.gain_is_estimate = option.action, option.speed_cost, is_estimate
    if option.override:
        row.override = option.override.model_dump(exclude_unset=True)
        row.override_text = option.override.to_text()
    if row.changed is None:
        row.gain_db, row.sqnr_after_db = remedy.pooled_gain_db, decibels(after.pooled.noise)
        row.balanced_gain_db, row.balanced_after_db = remedy.gain_db, decibels(after.balanced.noise)
    else:
        row.changed_before, row.changed_after = before.pooled.noise, after.pooled.noise
    return row


def layer_findings(
    subject: Subject, rows: Sequence[AdviceRow], has_calibration: bool
) -> Iterator[Finding]:
    """A warning for each fault that matters, and otherwise a note on the worst layer."""
    faults: list[AdviceRow] = []
    for row in (row for row in rows if is_alarming(subject, row)):
        if not any(_is_same_fault(row, earlier) for earlier in faults):
            faults.append(row)
    used, given = subject.meter.data.samples, subject.data.samples
    seen = f" (estimated from {used} of the {given} samples)" * (used < given)
    is_plain = subject.recipe and not subject.recipe.activations.needs_gradients
    rather = (
        " Alternatively, `recipe=default` chooses ranges and equalises channels for all layers."
        * bool(faults and is_plain)
    )
    optional = "" if faults else "This matters only if the model's score is too low. "
    for row in faults or rows[:1]:
        name = group_name(row.covers, row.call)
        yield Finding(
            code="sensitive_layer",
            severity="warning" if faults else "info",
            model=row.model,
            layer=row.layer,
            covers=row.covers,
            call=row.call,
            cause=row.cause,
            override=row.override,
            message=f"quantizing only {name} {_effect(row)}{seen}: {row.evidence}",
            advice=optional + _advice(row, has_calibration, subject.recipe is not None) + rather,
        )


def is_alarming(subject: Subject, row: AdviceRow, margin_db: float = 0.0) -> bool:
    """Whether the row deserves a warning, or would if its SQNR were `margin_db` lower."""
    is_fault, sqnr_db = row.cause not in ORDINARY, row.balanced_sqnr_db
    if row.changed is not None:
        return row.changed >= (_HARMFUL_SHARE if is_fault else _RUINOUS_SHARE)
    least = _HARMFUL_DB if is_fault or row.ruined else _RUINOUS_DB
    # Even in a healthy model, any noise upsets the occasional sample.
    is_odd = row.ruined_samples and row.cause not in ("clipping", "mixed_scales")
    if (row.ruined and not is_odd) or sqnr_db is None or sqnr_db < least + margin_db:
        return True
    # A recipe that could have chosen float arithmetic has traded that gain for speed on purpose.
    asked, unpacks = _activations(row), subject.model.support.unpacks_weights
    is_traded = "arithmetic" in asked or (asked.get("bits") == "float" and not unpacks)
    is_traded &= row.cause != "clipping" and subject.offers_floats(row.covers)
    gains = (row.balanced_gain_db or 0) + margin_db / 2 >= _ALARMING_GAIN_DB and not is_traded
    is_shown = row.cause == "wrong_weights" or gains
    return is_fault and is_shown and sqnr_db < _HARMLESS_DB + margin_db


def _activations(row: AdviceRow) -> dict[str, Any]:
    return (row.override or {}).get("activations", {})


def _is_same_fault(row: AdviceRow, other: AdviceRow) -> bool:
    if row.remedy:
        return row.remedy == other.remedy
    is_alike = row.cause not in ORDINARY and row.evidence == other.evidence
    return is_alike or row.layer == other.layer


def _effect(row: AdviceRow) -> str:
    if row.changed is not None:
        return f"changes {row.changed:.1%} of the outputs"
    if row.balanced_sqnr_db is None:
        return "ruins the output"
    ruin = f"ruins {row.ruined} and " if row.ruined else ""
    return f"{ruin}leaves an output SQNR of {row.balanced_sqnr_db:.1f} dB{_weighing(row)}"


def _weighing(row: AdviceRow) -> str:
    return "" if row.balanced_sqnr_db == row.sqnr_db else " (with small output values weighted up)"


def _advice(row: AdviceRow, has_calibration: bool, has_recipe: bool) -> str:
    if row.cause == "wrong_weights":
        return "Check this layer's weight scales, and that both models come from one checkpoint."
    has_new_ranges = not has_calibration and bool(
        {"calibration", "equalize"} & {*_activations(row)}
    )
    needs_other_data = row.cause == "clipping" or (row.cause == "wasted_range" and has_new_ranges)
    recalibrate = "Calibrate on samples like the evaluation data. " if needs_other_data else ""
    if row.remedy is None:
        return (
            f"{recalibrate}No override for this layer alone was found to help. Run "
            "`+experiment=tune` to change several layers together."
        )
    step, aside = f"Add `{row.override_text}` to the recipe's overrides", ""
    if not (has_recipe and row.override_text):
        step = f"Quantize the model again, and {row.remedy}"
        aside = (
            f" In a quantscope recipe, the override is `{row.override_text}`."
            if row.override_text
            else ""
        )
    ranges = "With ranges from these samples, that" if has_new_ranges else "That"
    aside += " The gain is an estimate, since quantizing again may change other layers too." * bool(
        row.gain_is_estimate
    )
    return f"{recalibrate}{step}. {ranges} {_gain(row)}. Speed cost: {row.speed_cost}.{aside}"


def _gain(row: AdviceRow) -> str:
    gain, after = row.balanced_gain_db, row.balanced_after_db
    if row.changed_before is not None and row.changed_after is not None:
        return (
            f"reduced the changed outputs from {row.changed_before:.1%} to {row.changed_after:.1%}"
        )
    if gain is None or after is None or math.isinf(after):
        return "removed all the error"
    if math.isinf(gain):
        return f"raised the model's SQNR to {after:.1f} dB{_weighing(row)}"
    return f"raised the model's SQNR by {gain:.1f} dB, to {after:.1f} dB{_weighing(row)}"


def caveats(subject: Subject) -> Iterator[Finding]:
    """Findings for a model that differs from the reference even with every quantizer off."""
    lacking = sum(layer.lacks_float_weights for layer in subject.layers.values())
    if subject.weights_moved:
        rest = (
            "Its float weights are not available, so only activations are ranked."
            if lacking
            else "Errors are measured against its fine-tuned float weights."
        )
        yield Finding(
            code="weights_moved",
            severity="info",
            model=subject.name,
            message=f"the model's weights differ from those of {subject.reference_name} by more "
            f"than rounding, as they do after QAT. {rest}",
            advice="Give the fake-quantized model to rank the weights too." if lacking else "",
        )
    elif subject.gap is None or subject.gap > SAME_MODEL_NOISE:
        gap_db = -math.inf if subject.gap is None else decibels(subject.gap)
        seen = (
            "shares no output with"
            if subject.gap is None
            else f"has an SQNR of {gap_db:.1f} dB against"
        )
        cause = f": {counted(lacking, 'layer')} kept quantized weights" if lacking else ""
        yield Finding(
            code="unexplained_error",
            severity="warning" if gap_db < _HARMLESS_DB else "info",
            model=subject.name,
            message=f"even with every quantizer off, the model {seen} {subject.reference_name} "
            f"on one batch{cause}. The ranking does not include this difference",
            advice="Run `compare_weights` and `featuremap_similarity` to see where the two "
            "models differ.",
        )
