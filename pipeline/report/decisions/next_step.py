"""The one thing to do next, for the model that the report leads with."""

from __future__ import annotations

import math
import re
from collections.abc import Collection
from itertools import pairwise

from pipeline.core.results import Finding, Row
from pipeline.report.decisions import lineage
from pipeline.report.decisions.candidates import candidates_of, evidence, featured
from pipeline.report.decisions.readings import Readings, model_to_ship, on_own_scale, readings_of
from pipeline.report.decisions.topics import Topic
from pipeline.report.store.files import Report
from pipeline.report.store.manifest import GateRecord
from pipeline.report.views.figures import scores

_SEARCH = "+experiment=tune searches for a recipe that keeps more."
_RANK = "Leave the layers that cost most in float. The table of layers and `sensitivity` name them."
_FOR_EVIDENCE = {
    "real samples": "Score it on real samples: data=custom data.path=...",
    "a new run": "Run the experiment again, for the figures that a decision needs.",
}
_MEASURE = "To measure quality, run +experiment=ptq_vs_float or +experiment=compare."
# The findings that can explain a loss, those that name a cause first.
_CAUSES = (
    "nonfinite",
    "uncalibrated",
    "calibration_mismatch",
    "batch_dependent",
    "float16_overflow",
    "bias_overflow",
    "shared_scale",
    "sensitive_layer",
)
_SYMPTOMS = ("outlier_channel", "ruined_channels", "clipping", "wide_range", "divergence")
# The findings that can be why a limit fails, and the step without any. The rest are on quality.
_BEHIND_A_LIMIT = {
    "min_speedup": (
        ("noisy_timing", "slower", "float_fallback"),
        "+experiment=profile shows where the time goes.",
    ),
    "max_partitions": (("unsupported_op", "cpu_fallback"), "Read the layers' placement below."),
}
_WORTHWHILE_GAIN_DB = 3.0


def next_step(report: Report, found: list[Topic]) -> str:
    alarms, manifest = [topic for topic in found if topic.severity != "info"], report.manifest
    if manifest.status != "ok" or any(it.status == "failed" for it in manifest.stages.values()):
        return _after_a_fault(report)
    if manifest.jobs is not None:
        return _remedy(alarms)
    model = featured(report)
    if gate := next((gate for gate in manifest.gates if not gate.passed), None):
        return _to_pass(report, gate, found)
    candidate = next((it for it in candidates_of(report) if it.model == model), None)
    if model is None or candidate is None:
        return _remedy(alarms) or _MEASURE * (len(scores(report)) < 2)
    if candidate.decision == "ship":
        named = f", with limits.model={model}," * (model != model_to_ship(report))
        ship = f"Ship {model}, and set `limits`{named} to hold later runs to it."
        return " ".join(filter(None, (ship, _remedy(_about(alarms, {model}, ("slower",))))))
    against = evidence(report, model)
    if against.score is None:
        return _MEASURE
    if against.findings and not against.ruin:
        return against.findings[0].advice or _remedy(alarms)
    wanted = {doubt.wants for doubt in against.doubts}
    if step := next((step for wish, step in _FOR_EVIDENCE.items() if wish in wanted), None):
        return step
    if against.ruin or not all(doubt.wants for doubt in against.doubts):
        return _to_regain_quality(report, model, found)
    if against.doubts:
        is_labelled = against.score["accuracy"] is not None
        return (
            f"Score it on a few hundred held-out samples{'' if is_labelled else ', with labels'}."
        )
    if lineage.is_simulation(report, model):
        return f"Add an export_onnx stage for {model}, and score that."
    return _remedy(alarms) or "Ship the float model: this one gains nothing."


def _to_pass(report: Report, gate: GateRecord, found: list[Topic]) -> str:
    if gate.model is None or gate.name == "fail_on" or "." in gate.name:
        alarms = [topic for topic in found if topic.severity != "info"]
        missed = _about(alarms, {gate.model or ""}, ("goal_missed",))
        return _remedy(missed or alarms) or "Add the stage that measures the limit's figure."
    if gate.measured is False:
        return f"Have the figure of {gate.name} measured, or drop that limit. Its gate says why."
    if gate.name not in _BEHIND_A_LIMIT:
        return _to_regain_quality(report, gate.model, found)
    codes, otherwise = _BEHIND_A_LIMIT[gate.name]
    timed = {row["model"] for row in report.rows("latency", "timings")}
    models = {gate.model, *(it for it in timed if not lineage.is_quantized(report, it))}
    return _remedy(_about(found, models, codes)) or otherwise


def _to_regain_quality(report: Report, model: str, found: list[Topic]) -> str:
    """It names the stage that lost most. Only a remedy for that stage holds for the model."""
    path = lineage.path_to(report, model)
    loss = _largest_loss(report, path)
    if loss is None:
        return _remedy_for(report, found, path, ("runtime_mismatch", *_CAUSES))
    before, after = loss
    stage, kind = after["model"], report.manifest.kinds.get(after["model"])
    said = f"Stage {stage} ({kind}) lost the most: {_change(before, after)}."
    if kind == "qat":
        if (after["accuracy"] or 0) - (before["accuracy"] or 0) > _chance(after):
            fix = f"Its accuracy rose. To stay near float too, set ++stages.{stage}.loss=distill."
        else:
            gained = "" if after["accuracy"] is None else " and gained no clear accuracy"
            fix = f"QAT moved the weights{gained}. Leave it out with ++stages.{stage}.steps=0."
        return f"{said} {fix}"
    if kind == "tune":
        return f"{said} Give it a goal, such as stages.{stage}.min_agreement=0.99, or more time."
    if kind == "calibrate":
        return f"{said} {_remedy_for(report, found, path[path.index(stage) :], _CAUSES)}"
    codes = ("runtime_mismatch", "fusion_changes_output", "nonfinite", "divergence")
    otherwise = f"featuremap_similarity on [{before['model']}, {stage}] shows the layer."
    return f"{said} {_remedy(_about(found, path, codes)) or otherwise}"


def _largest_loss(report: Report, path: list[str]) -> tuple[Row, Row] | None:
    """The two scored models between which the error grew most."""
    scored = scores(report)
    readings = readings_of(report)
    rows: list[Row] = [
        scored[it] | {"sqnr_db": _worst_db(readings[it])} for it in path if it in scored
    ]
    steps = max(pairwise(rows), key=lambda it: _noise(it[1]) - _noise(it[0]), default=None)
    if steps is None:
        return None
    # Unscored stages may lie between. The one that quantizes or trains is then the likely one.
    between = path[path.index(steps[0]["model"]) + 1 : path.index(steps[1]["model"]) + 1]
    lossy = [it for it in between if report.manifest.kinds.get(it) in ("calibrate", "qat")]
    return None if len(lossy) > 1 else (steps[0], steps[1] | {"model": (lossy or between)[-1]})


def _worst_db(readings: Readings) -> float | None:
    """Of the worst output, or of a ruined channel."""
    own = readings.qualities[0]
    channels = (own.worst_channels[path] for path in own.ruined_outputs)
    figures = (own.ranked_sqnr_db, *own.other_outputs.values(), *channels)
    return min((it for it in figures if it is not None), default=None)


def _noise(row: Row) -> float:
    sqnr_db = row["sqnr_db"]
    if sqnr_db is None:
        return 1 - (row["agreement"] or 0)
    return 10 ** (-max(sqnr_db, -300) / 10)


def _chance(row: Row) -> float:
    """Half the width of the interval of a change in accuracy."""
    return ((row.get("accuracy_drop_high") or 0) - (row.get("accuracy_drop_low") or 0)) / 2


def _change(before: Row, after: Row) -> str:
    if after["sqnr_db"] is None or math.isinf(after["sqnr_db"]):
        return "the output changes there"
    is_exact = before["sqnr_db"] is None or before["sqnr_db"] > 80
    start = "" if is_exact else f" from {before['sqnr_db']:.1f}"
    return f"it takes the output{start} to {after['sqnr_db']:z.1f} dB"


def _remedy_for(
    report: Report, found: list[Topic], models: list[str], causes: tuple[str, ...]
) -> str:
    alarms = [it for it in found if it.severity != "info" or it.code == "sensitive_layer"]
    topics = _about(alarms, models, (*causes, *_SYMPTOMS))
    is_loaded = report.manifest.kinds.get(models[0]) == "load_model" and len(models) == 1
    search = _RANK if is_loaded else _SEARCH
    if topics and _error_is_spread(report, topics[0]):
        return f"Several layers share the error, and no override gains much alone. {search}"
    return _remedy(topics) or search


def _about(found: list[Topic], models: Collection[str], codes: tuple[str, ...]) -> list[Topic]:
    """What these findings say of these models, in the order of the codes."""
    own = (
        Topic([item for item in topic.items if set(item.models) & set(models)])
        for topic in found
        if topic.code in codes
    )
    topics = [topic for topic in own if topic.items]
    return sorted(topics, key=lambda it: (it.severity == "info", codes.index(it.code)))


def _error_is_spread(report: Report, first: Topic) -> bool:
    """Whether the finding blames one layer, though no override measured alone gains much."""
    rows = report.rows("sensitivity", "advice") if first.code == "sensitive_layer" else []
    advice = [on_own_scale(row) for row in rows if row.get("model") == first.lead.model]
    gains = [row["gain_db"] for row in advice if row.get("gain_db") is not None]
    only_rounding = all(str(row.get("cause")).endswith("_rounding") for row in advice)
    return bool(gains) and only_rounding and max(gains) < _WORTHWHILE_GAIN_DB


def _after_a_fault(report: Report) -> str:
    if report.manifest.status == "running":
        return "Wait for the run to end."
    if report.manifest.status == "interrupted":
        return "Run the command again. The stages that finished are below."
    where = "Each job's page has its cause." if report.jobs else "run.log has the traceback."
    return f"Mend the cause above, and run again. {where}"


def _remedy(alarms: list[Topic]) -> str:
    """That of the most important finding that has one."""
    topic = next((topic for topic in alarms if topic.remedy), None)
    if topic is None:
        return f"Read the first finding: {alarms[0].lead.message}." if alarms else ""
    where = " of ".join(
        filter(None, (_layer_label(topic.lead), topic.items[0].where.partition(";")[0]))
    )
    return f"{topic.title}{f' ({where})' if where else ''}. {topic.remedy}"


def _layer_label(finding: Finding) -> str | None:
    """A fused group goes by its first member, as in the table of layers."""
    last = re.escape(finding.layer or "")
    group = re.search(rf"(\S+)(?: \+ \S+)* \+ {last}(?!\w)", finding.message) if last else None
    return group[1] if group else finding.layer
