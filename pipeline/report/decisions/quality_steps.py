"""The steps that concern quality: regain it, score more samples, or hold it with a limit."""

from __future__ import annotations

import math
from collections.abc import Mapping
from itertools import pairwise

from pipeline.core.results import ALLOWED_KL, LAST_BIT, REAL_SAMPLES, Measurement
from pipeline.report.decisions import commands
from pipeline.report.decisions.commands import in_experiment, rerun
from pipeline.report.decisions.figures import (
    Figures,
    about_of,
    first,
    scores,
)
from pipeline.report.decisions.gates import limit_of
from pipeline.report.decisions.steps import (
    RANGE_FAULTS,
    Step,
    findings_about,
    remedy_step,
    then_rerun,
)
from pipeline.report.decisions.topics import Topic
from pipeline.report.decisions.wording import worst_sqnr
from pipeline.report.formats import label
from pipeline.report.store.report import Report

_RANK = "Leave the most sensitive layers in float. The report's table of layers names them."
# The findings that can explain a loss. Those that name a cause come first.
_CAUSES = (
    *("nonfinite", "uncalibrated", "calibration_mismatch", "batch_dependent", "float16_overflow"),
    *("bias_overflow", "shared_scale", "sensitive_layer", *RANGE_FAULTS),
)
_WORTHWHILE_GAIN_DB, _CLOSE_DB, _EXACT_DB = 3.0, 30.0, 80.0
_POINT = 0.01
_ROOM = 0.9  # aim at this share of a goal, since an estimate may fall short
_ALLOWED = {"neighbour_overlap": 0.1}  # a healthy int8 model loses this much through near ties


def limit_it_meets(quality: Figures) -> str | None:
    if quality.is_of_tokens:
        return f"max.kl={ALLOWED_KL:g}"
    for it in quality.main[:1]:
        if not it.relative and it.drop is not None and it.drop <= _allowed_drop(it) + LAST_BIT:
            return f"max_drop.{it.name}={_allowed_drop(it):.3g}"
    if (sqnr_db := _worst_db(quality)) is None:
        return None
    return f"min_sqnr_db={min(sqnr_db - _WORTHWHILE_GAIN_DB, _EXACT_DB):.0f}"


def _with_more_samples(report: Report, quality: Figures) -> str | None:
    used = quality.items[0].samples or 0
    wanted = 4 * used if quality.is_of_tokens else max(4 * used, 500)
    return commands.with_more_samples(report, quality.stage, used, wanted)


def if_chance(report: Report, quality: Figures) -> Step | None:
    """A loss that may be chance is not worth a search, while the data has more samples."""
    for it in (it for it in quality.main[:1] if not it.relative and it.drop_low is not None):
        is_unsure = (it.drop_low or 0) <= _allowed_drop(it) < (it.drop or 0)
        if is_unsure and (command := _with_more_samples(report, quality)):
            return Step("The loss may be chance. Score more of your data:", command)
    return None


def more_samples(report: Report, advice: str, quality: Figures) -> Step:
    """Only a limit on the samples can be raised for the user. Other data is theirs to give."""
    if (command := _with_more_samples(report, quality)) and advice != REAL_SAMPLES:
        return Step(f"{advice} This command reads more of your data:", command)
    return Step(f"{advice} Change the data in this command:", rerun(report))


def to_regain_quality(report: Report, model: str, found: list[Topic]) -> Step:
    """Names the stage that lost the most, since a remedy for another stage would not help."""
    path, scored, kinds = report.path_to(model), scores(report), report.manifest.kinds
    if (own := first(report, "quality", model)) and own.is_of_tokens:
        faults = findings_about(found, path, ("nonfinite", "goal_missed"))
        return remedy_step(report, faults) or _more_bits(report, own)
    steps = pairwise(scored[it] for it in path if it in scored)
    step = max(steps, key=lambda it: _noise(it[1]) - _noise(it[0]), default=None)
    # Unscored stages may lie between. The one that quantizes or trains is then the likely cause.
    between = path[path.index(step[0].model) + 1 : path.index(step[1].model) + 1] if step else []
    lossy = [it for it in between if kinds.get(it) in ("calibrate", "quantize", "qat")]
    if step is None and kinds.get(model) == "tune" and own:
        missed = findings_about(found, {model}, ("goal_missed",))
        return remedy_step(report, missed) or _tune_again(report, model, own)
    if step is None or len(lossy) > 1:
        return _remedy_for(report, found, path, ("runtime_mismatch", *_CAUSES))
    stage = (lossy or between)[-1]
    if kinds.get(stage) == "qat" and _may_have_left_float(report.results[stage].summary):
        fix = _after_qat(report, stage, *step)
    elif kinds.get(stage) == "tune":
        fix = _tune_again(report, stage, step[1])
    elif kinds.get(stage) in ("calibrate", "quantize", "qat"):
        fix = _remedy_for(report, found, path[path.index(stage) :], _CAUSES)
    else:
        codes = ("runtime_mismatch", "fusion_changes_output", "nonfinite", "divergence")
        command = commands.with_layer_errors(report, step[1].stage, *(it.model for it in step))
        compare = Step("Compare the layers before and after it:", command)
        fix = remedy_step(report, findings_about(found, path, codes)) or compare
    return fix.after(f"Stage {stage} lost the most: {_change(*step)}.")


def _more_bits(report: Report, quality: Figures) -> Step:
    """The predictions in the table `sizes` are scaled to the KL measured at the chosen size."""
    stage, kl = quality.model, quality.value("kl") or 0
    limits = (limit_of(it) for it in report.manifest.gates if not it.passed)
    asked = [it.bound for it in limits if it and it.name == "kl"]
    goal = min(asked, default=ALLOWED_KL if kl > ALLOWED_KL else kl / 2)
    if report.manifest.kinds.get(stage) == "tune":
        command = rerun(report, f"++stages.{stage}.max.kl={goal:.2g}")
        return Step("Tune again with a lower KL as the goal, and allow a larger file:", command)
    rows = report.results[stage].tables.get("sizes", []) if stage in report.results else []
    if not (now := next((it.get("predicted_kl") for it in rows if it["chosen"]), None)):
        text = "Quantize the float model with 8 bits in its most sensitive layers:"
        mixed = in_experiment(report, "llm", quality.reference)
        return Step(text, mixed) if mixed else Step(_RANK)
    for row in rows:
        if (estimate := kl * row["predicted_kl"] / now) <= _ROOM * goal:
            size = f"{math.ceil(row['file_bytes'] / 1e5) / 10:g}"
            text = f"Allow a larger file. At {size} MB, the KL should be about {estimate:.2g}:"
            return Step(text, rerun(report, f"++stages.{stage}.max_size_mb={size}"))
    return then_rerun(report, f"No mix of 4 and 8 bits should reach a KL of {goal:.2g}. {_RANK}")


def _tune_again(report: Report, stage: str, quality: Figures) -> Step:
    command = rerun(report, f"++stages.{stage}.{_stricter_goal(quality)}")
    return Step("Tune again with a stricter goal:", command)


def _stricter_goal(quality: Figures) -> str:
    """A goal in a metric that the model's task has."""
    sqnr_db = quality.value("sqnr_db")
    if goal := _goal_in_the_score(quality):
        return goal
    if quality.value("agreement") is not None or sqnr_db is None:
        return "min_agreement=0.99"
    return f"min_sqnr_db={max(sqnr_db + _WORTHWHILE_GAIN_DB, _CLOSE_DB):.0f}"


def _allowed_drop(it: Measurement) -> float:
    scale = 1 if it.unit == "fraction" else abs(it.reference_value or 0)
    return _ALLOWED.get(it.name) or _POINT * scale


def _goal_in_the_score(quality: Figures) -> str | None:
    """Lose at most one point of the score or, if that is met, of the agreement."""
    own = [it for it in quality.main if it.drop is not None and it.reference_value is not None]
    for it in (*(it for it in own[:1] if not it.relative), *(it for it in own if it.relative)):
        if (allowed := _allowed_drop(it)) and (it.drop or 0) > allowed + LAST_BIT:
            if not it.relative:
                return f"max_drop.{it.name}={allowed:.2g}"
            side, sign = ("min", -1) if it.higher_is_better else ("max", 1)
            return f"{side}.{it.name}={(it.reference_value or 0) + sign * allowed:.4g}"
    return None


def _search(report: Report, model: str) -> Step:
    """`tune` gets the limit that the model broke as its goal, or else one in the task's score."""
    broken = (limit_of(it) for it in report.manifest.gates if not it.passed and it.model == model)
    goals = [
        f"{it.key}={it.bound:g}" for it in broken if it and about_of(report, it.name) == "quality"
    ]
    quality = scores(report).get(model)
    goal = next(iter(goals), None) or (quality and _goal_in_the_score(quality))
    source = (quality and quality.reference) or model
    if report.is_given(model):  # another tool made it, and the default recipe may be enough
        text = "Quantize the float model with quantscope's default recipe instead:"
        command = in_experiment(report, "quantize", source)
    else:
        text = "Search for a recipe that keeps more quality:"
        command = in_experiment(report, "tune", source, *[f"++stages.tuned.{goal}"] * bool(goal))
    return Step(text, command) if command else then_rerun(report, _RANK)


def _worst_db(quality: Figures) -> float | None:
    return worst.ranked if (worst := worst_sqnr(quality)) else None


def _noise(quality: Figures) -> float:
    if quality.reference == quality.model:
        return 0.0
    if (sqnr_db := _worst_db(quality)) is None:
        return 1 - (quality.value("agreement") or 0)
    return 10 ** (-max(sqnr_db, -300) / 10)


def _change(old: Figures, new: Figures) -> str:
    before, after = _worst_db(old), _worst_db(new)
    if after is None or math.isinf(after):
        return "the output changes there"
    start = "" if before is None or before > _EXACT_DB else f" from {before:.1f}"
    part = worst.part if (worst := worst_sqnr(new)) else ""
    return f"the SQNR of the {part or 'output'} falls{start} to {after:z.1f} dB"


def _may_have_left_float(summary: Mapping[str, object]) -> bool:
    """Whether QAT may have moved away from the float model. If not, calibration caused the loss."""
    is_checked = "states" in summary and summary["loss"] == "distill"
    return summary.get("kept") != "calibrated" and not is_checked


def _after_qat(report: Report, stage: str, before: Figures, after: Figures) -> Step:
    """A gain counts only if it is more than half the width of its interval."""
    new = next((it for it in after.main if it.drop is not None and not it.relative), None)
    if new and (old := before.get(new.name)):
        chance = ((new.drop_high or 0) - (new.drop_low or 0)) / 2
        if (old.drop or 0) - (new.drop or 0) > chance:
            text = f"QAT improved the {label(new.name)}. To stay close to float too, distil:"
            return Step(text, rerun(report, f"++stages.{stage}.loss=distill"))
    gained = f" with no clear gain in {label(new.name)}" if new else ""
    command = rerun(report, f"++stages.{stage}.steps=0")
    return Step(f"QAT changed the weights{gained}. Run without it:", command)


def _remedy_for(
    report: Report, found: list[Topic], models: list[str], codes: tuple[str, ...]
) -> Step:
    topics = findings_about(
        [it for it in found if it.is_alarm or it.code == "sensitive_layer"], models, codes
    )
    search = _search(report, models[-1])
    if topics and topics[0].code == "sensitive_layer" and _is_spread(report, topics[0].lead.model):
        return search.after("Several layers share the error, so no single override gains much.")
    return remedy_step(report, topics, search) or search


def _is_spread(report: Report, model: str | None) -> bool:
    """Whether ordinary rounding is the only cause, and no single measured override gains much."""
    tables = (it.tables.get("advice", []) for it in report.of_kind("sensitivity").values())
    advice = [row for rows in tables for row in rows if row["model"] == model]
    gains = [
        it for row in advice if (it := row.get("balanced_gain_db", row["gain_db"])) is not None
    ]
    only_rounding = all(
        row["cause"] in ("activation_rounding", "weight_rounding") for row in advice
    )
    return bool(gains) and only_rounding and max(gains) < _WORTHWHILE_GAIN_DB
