"""The one thing to do next, for the model that the report leads with."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from itertools import pairwise

from pipeline.core.results import ALLOWED_KL, LAST_BIT, About, Gate
from pipeline.report.decisions.candidates import candidates_of, evidence, featured, is_simulation
from pipeline.report.decisions.figures import (
    Figures,
    about_of,
    figures_of,
    first,
    model_to_ship,
    scores,
)
from pipeline.report.decisions.gates import limit_of
from pipeline.report.decisions.topics import Topic
from pipeline.report.decisions.wording import TRY_RUNTIMES, worst_sqnr
from pipeline.report.formats import label
from pipeline.report.store.report import Report

_RANK = "Leave the layers that cost most in float. The table of layers and `sensitivity` name them."
_MIX = (
    "Quantize the float model with +experiment=llm. It gives 8 bits to the layers that cost most, "
    "as far as ++stages.quantized.max_size_mb allows."
)
_MEASURE = "To measure quality, run +experiment=quantize or +experiment=compare."
# The findings that can explain a loss, those that name a cause first.
_CAUSES = (
    *("nonfinite", "uncalibrated", "calibration_mismatch", "batch_dependent", "float16_overflow"),
    *("bias_overflow", "shared_scale", "sensitive_layer"),
    *("outlier_channel", "ruined_channels", "clipping", "wide_range", "divergence"),
)
# For a limit that is not on quality: the findings that can be why it fails, and the step without.
_BEHIND_A_LIMIT: dict[About, tuple[tuple[str, ...], str]] = {
    "speed": (
        ("noisy_timing", "slower", "float_fallback"),
        "+experiment=profile shows where the time goes.",
    ),
    "placement": (("unsupported_op", "cpu_fallback"), "Read the layers' placement below."),
    "kernels": (("float_fallback",), "Read the layers' kernels below."),
    "size": ((), "Quantize more of its weights, or give them fewer bits."),
}
_WORTHWHILE_GAIN_DB, _CLOSE_DB = 3.0, 30.0
_POINT = 0.01
_ROOM = 0.9  # of a goal, since an estimate may fall short
_ALLOWED = {"neighbour_overlap": 0.1}  # near ties cost a healthy int8 model as much


def next_step(report: Report, found: list[Topic]) -> str:
    alarms, manifest = [topic for topic in found if topic.is_alarm], report.manifest
    if manifest.status == "running":
        return "Wait for the run to end."
    if manifest.status == "interrupted":
        return "Run the command again. The stages that finished are below."
    if manifest.status == "failed" or any(it.status == "failed" for it in manifest.stages.values()):
        where = "Each job's page has its cause." if report.jobs else "run.log has the traceback."
        return f"Mend the cause above, and run again. {where}"
    if report.is_sweep:
        is_settled = manifest.choices and all(it.is_settled for it in manifest.choices)
        return "" if is_settled else _remedy(alarms)
    if gate := next((gate for gate in manifest.gates if not gate.passed), None):
        return _to_pass(report, gate, found)
    model = featured(report)
    candidate = next((it for it in candidates_of(report) if it.model == model), None)
    if model is None or candidate is None:
        return _remedy(alarms) or _MEASURE * (len(scores(report)) < 2)
    if candidate.decision == "ship":
        named = f", with limits.model={model}," * (model != model_to_ship(report))
        ship = f"Ship {model}, and set `limits`{named} to hold later runs to it."
        return f"{ship} {_remedy(_about(alarms, {model}, ('slower',)))}".strip()
    against = evidence(report, model)
    if against.quality is None:
        return _MEASURE
    if against.findings and not against.rejection:
        return against.findings[0].advice or _remedy(alarms)
    if against.objections:
        gravest = min(against.objections, key=lambda it: it.decision != "reject")
        return gravest.advice or _to_regain_quality(report, model, found)
    if is_simulation(report, model):
        return f"Add an export_onnx stage for {model}, and score that."
    return _remedy(alarms) or f"Ship the float model: this one gains nothing. {TRY_RUNTIMES}"


def _to_pass(report: Report, gate: Gate, found: list[Topic]) -> str:
    alarms, limit = [topic for topic in found if topic.is_alarm], limit_of(gate)
    if gate.model is None or limit is None:
        missed = _about(alarms, {gate.model or ""}, ("goal_missed",))
        return _remedy(missed or alarms) or "Add the stage that measures the limit's figure."
    if gate.measured is False:
        return f"Have the figure of {gate.name} measured, or drop that limit. Its gate says why."
    about = about_of(report, limit.name)
    if about == "quality":
        return _to_regain_quality(report, gate.model, found)
    otherwise = f"Change the model until its {limit.name} meets the limit, or change the limit."
    codes, otherwise = _BEHIND_A_LIMIT.get(about, ((), otherwise))
    floats = (it.model for it in figures_of(report, "speed") if not report.is_quantized(it.model))
    return _remedy(_about(found, {gate.model, *floats}, codes)) or otherwise


def _to_regain_quality(report: Report, model: str, found: list[Topic]) -> str:
    """It names the stage that lost most. Only a remedy for that stage holds for the model."""
    path, scored, kinds = report.path_to(model), scores(report), report.manifest.kinds
    if (own := first(report, "quality", model)) and own.is_of_tokens:
        return _remedy(_about(found, path, ("nonfinite", "goal_missed"))) or _more_bits(report, own)
    steps = pairwise(scored[it] for it in path if it in scored)
    step = max(steps, key=lambda it: _noise(it[1]) - _noise(it[0]), default=None)
    # Unscored stages may lie between. The one that quantizes or trains is then the likely one.
    between = path[path.index(step[0].model) + 1 : path.index(step[1].model) + 1] if step else []
    lossy = [it for it in between if kinds.get(it) in ("calibrate", "quantize", "qat")]
    if step is None and kinds.get(model) == "tune" and (own := first(report, "quality", model)):
        return _remedy(_about(found, {model}, ("goal_missed",))) or _tune_again(model, own)
    if step is None or len(lossy) > 1:
        return _remedy_for(report, found, path, ("runtime_mismatch", *_CAUSES))
    stage = (lossy or between)[-1]
    if kinds.get(stage) == "qat" and _may_have_left_float(report.results[stage].summary):
        fix = _after_qat(stage, *step)
    elif kinds.get(stage) == "tune":
        fix = _tune_again(stage, step[1])
    elif kinds.get(stage) in ("calibrate", "quantize", "qat"):
        fix = _remedy_for(report, found, path[path.index(stage) :], _CAUSES)
    else:
        codes = ("runtime_mismatch", "fusion_changes_output", "nonfinite", "divergence")
        otherwise = f"featuremap_similarity on [{step[0].model}, {stage}] shows the layer."
        fix = _remedy(_about(found, path, codes)) or otherwise
    return f"Stage {stage} ({kinds.get(stage)}) lost the most: {_change(*step)}. {fix}"


def _more_bits(report: Report, quality: Figures) -> str:
    """The table `sizes` is scaled to what was measured at the size that was chosen."""
    stage, kl = quality.model, quality.value("kl") or 0
    limits = (limit_of(it) for it in report.manifest.gates if not it.passed)
    asked = [it.bound for it in limits if it and it.name == "kl"]
    goal = min(asked, default=ALLOWED_KL if kl > ALLOWED_KL else kl / 2)
    if report.manifest.kinds.get(stage) == "tune":
        return f"Tune again with ++stages.{stage}.max.kl={goal:.2g}, and allow a larger file."
    rows = report.results[stage].tables.get("sizes", []) if stage in report.results else []
    if not (now := next((it.get("predicted_kl") for it in rows if it["chosen"]), None)):
        return _MIX
    for row in rows:
        if (estimate := kl * row["predicted_kl"] / now) <= _ROOM * goal:
            return (
                f"Allow a larger file: ++stages.{stage}.max_size_mb="
                f"{math.ceil(row['file_bytes'] / 1e5) / 10:g} should give a KL of about "
                f"{estimate:.2g}. The table `sizes` prices the others."
            )
    return f"No size in the table `sizes` is expected to reach a KL of {goal:.2g}. {_RANK}"


def _tune_again(stage: str, quality: Figures) -> str:
    goal = f"++stages.{stage}.{_stricter_goal(quality)}"
    return f"Tune again with a stricter goal, such as {goal}, or with more time."


def _stricter_goal(quality: Figures) -> str:
    """One that the model's task can measure."""
    sqnr_db = quality.value("sqnr_db")
    if goal := _goal_in_the_score(quality):
        return goal
    if quality.value("agreement") is not None or sqnr_db is None:
        return "min_agreement=0.99"
    return f"min_sqnr_db={max(sqnr_db + _WORTHWHILE_GAIN_DB, _CLOSE_DB):.0f}"


def _goal_in_the_score(quality: Figures) -> str | None:
    """To lose a point at most of the score or, if that holds, of a figure against the reference."""
    own = [it for it in quality.main if it.drop is not None and it.reference_value is not None]
    for it in (*(it for it in own[:1] if not it.relative), *(it for it in own if it.relative)):
        before = it.reference_value or 0
        allowed = _ALLOWED.get(it.name) or _POINT * (1 if it.unit == "fraction" else abs(before))
        if allowed and (it.drop or 0) > allowed + LAST_BIT:
            if not it.relative:
                return f"max_drop.{it.name}={allowed:.2g}"
            side, sign = ("min", -1) if it.higher_is_better else ("max", 1)
            return f"{side}.{it.name}={before + sign * allowed:.4g}"
    return None


def _search(report: Report, model: str) -> str:
    """With the limit that the model broke as its goal, or else with one in the task's score."""
    broken = (limit_of(it) for it in report.manifest.gates if not it.passed and it.model == model)
    goals = [
        f"{it.key}={it.bound:g}" for it in broken if it and about_of(report, it.name) == "quality"
    ]
    quality = scores(report).get(model)
    goal = next(iter(goals), None) or (quality and _goal_in_the_score(quality))
    given = f" ++stages.tuned.{goal}" if goal else ""
    return f"+experiment=tune{given} searches for a recipe that keeps more."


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
    start = "" if before is None or before > 80 else f" from {before:.1f}"
    part = worst.part if (worst := worst_sqnr(new)) else ""
    return f"it takes the {part or 'output'}{start} to {after:z.1f} dB"


def _may_have_left_float(summary: Mapping[str, object]) -> bool:
    """Otherwise what a qat stage lost was lost in calibration."""
    is_checked = "states" in summary and summary["loss"] == "distill"
    return summary.get("kept") != "calibrated" and not is_checked


def _after_qat(stage: str, before: Figures, after: Figures) -> str:
    """A gain counts where it is more than half the width of its interval."""
    new = next((it for it in after.main if it.drop is not None and not it.relative), None)
    if new and (old := before.get(new.name)):
        chance = ((new.drop_high or 0) - (new.drop_low or 0)) / 2
        if (old.drop or 0) - (new.drop or 0) > chance:
            distill = f"++stages.{stage}.loss=distill"
            return f"Its {label(new.name)} got better. To stay near float too, set {distill}."
    gained = f" and gained no clear {label(new.name)}" if new else ""
    return f"QAT moved the weights{gained}. Leave it out with ++stages.{stage}.steps=0."


def _remedy_for(
    report: Report, found: list[Topic], models: list[str], codes: tuple[str, ...]
) -> str:
    topics = _about(
        [it for it in found if it.is_alarm or it.code == "sensitive_layer"], models, codes
    )
    is_given = len(models) == 1 and not report.models_read_by(models[0])
    search = _RANK if is_given else _search(report, models[-1])
    if topics and topics[0].code == "sensitive_layer" and _is_spread(report, topics[0].lead.model):
        return f"Several layers share the error, and no override gains much alone. {search}"
    return _remedy(topics) or search


def _is_spread(report: Report, model: str | None) -> bool:
    """Whether only rounding is to blame, and no override that was measured alone gains much."""
    tables = (it.tables.get("advice", []) for it in report.of_kind("sensitivity").values())
    advice = [row for rows in tables for row in rows if row["model"] == model]
    gains = [
        it for row in advice if (it := row.get("balanced_gain_db", row["gain_db"])) is not None
    ]
    only_rounding = all(
        row["cause"] in ("activation_rounding", "weight_rounding") for row in advice
    )
    return bool(gains) and only_rounding and max(gains) < _WORTHWHILE_GAIN_DB


def _about(found: list[Topic], models: Collection[str], codes: tuple[str, ...]) -> list[Topic]:
    """What these findings say of these models, in the order of the codes."""
    own = (Topic([item for item in it.items if set(item.models) & set(models)]) for it in found)
    topics = [topic for topic in own if topic.items and topic.code in codes]
    return sorted(topics, key=lambda it: (not it.is_alarm, codes.index(it.code)))


def _remedy(alarms: list[Topic]) -> str:
    """That of the most important finding that has one."""
    topic = next((topic for topic in alarms if topic.remedy), None)
    if topic is None:
        return f"Read the first finding: {alarms[0].lead.message}." if alarms else ""
    layer = next(iter(topic.lead.covers), topic.lead.layer)  # a group goes by its first member
    where = " of ".join(filter(None, (layer, topic.items[0].subject)))
    return f"{topic.title}{f' ({where})' if where else ''}. {topic.remedy}"
