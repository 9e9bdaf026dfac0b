"""The reader's two questions: can the model ship, and what is to be done next."""

from __future__ import annotations

import re
from dataclasses import dataclass

from pipeline.report.digest import Verdict
from pipeline.report.figures import scores
from pipeline.report.manifest import GateRecord
from pipeline.report.readings import model_to_ship
from pipeline.report.store import Report
from pipeline.report.topics import Topic
from pipeline.results import Finding

_MENDED_BY_TUNING = (
    *("accuracy_drop", "low_output_sqnr", "sensitive_layer", "divergence"),
    *("clipping", "outlier_channel", "wide_range"),
)
_SEARCH = "+experiment=tune searches for a recipe that meets your goals."
# The findings that can be why a limit fails, and the step without any. The rest are on quality.
_BEHIND_A_LIMIT = {
    "min_speedup": (("slower", "float_fallback"), "+experiment=profile shows where the time goes."),
    "max_partitions": (("unsupported_op", "cpu_fallback"), "Read the layers' placement below."),
}
_WORTHWHILE_GAIN_DB = 3.0
_TUNE = (
    "Several layers share the error, and no override gains much alone. Apply theirs together "
    "or, for a float torch model, let +experiment=tune search for the set."
)


@dataclass(frozen=True)
class Decision:
    ship: str
    action: str


def decide(report: Report, verdict: Verdict, found: list[Topic]) -> Decision:
    """It says yes only by the user's own limits, since what is good enough is theirs to know."""
    alarms = [topic for topic in found if topic.severity != "info"]
    manifest, runs = report.manifest, list(report.jobs.values()) or [report]
    if not verdict.is_complete:
        return Decision("Unknown: figures are missing.", _after_a_fault(report))
    if manifest.failed_gates:
        gate = next((gate for run in runs for gate in run.manifest.gates if not gate.passed), None)
        return Decision("No: it fails a gate that you set.", _to_pass(gate, found))
    if any(topic.severity == "error" for topic in alarms):
        return Decision("No: an error was found.", _remedy(alarms))
    limits = [[gate for gate in run.manifest.gates if gate.name != "fail_on"] for run in runs]
    if not all(limits) and not all(len(scores(run)) > 1 for run in runs):
        action = "To measure quality, run +experiment=ptq_vs_float or +experiment=compare."
        return Decision(
            "Unknown: no evaluate stage has compared two models.", _remedy(alarms) or action
        )
    if alarms:
        return _despite(report, alarms, has_limits=all(limits))
    if all(limits):
        return Decision("Yes, by your limits.", "Nothing needs mending.")
    subject = "the jobs' figures" if report.jobs else f"the figures of {model_to_ship(report)}"
    return Decision(
        f"Nothing speaks against it, if {subject} are good enough for you.",
        "To hold later runs to them, set limits, such as limits.min_sqnr_db.",
    )


def _to_pass(gate: GateRecord | None, found: list[Topic]) -> str:
    if gate is None or gate.name == "fail_on":
        return _remedy([topic for topic in found if topic.severity != "info"]) or _SEARCH
    if gate.found is None and "was not measured" in gate.message:
        return f"Have the figure of {gate.name} measured, or drop that limit. Its gate says why."
    codes, otherwise = _BEHIND_A_LIMIT.get(gate.name, (("nonfinite", *_MENDED_BY_TUNING), _SEARCH))
    return _remedy([topic for topic in found if topic.code in codes]) or otherwise


def _despite(report: Report, alarms: list[Topic], has_limits: bool) -> Decision:
    """After tuning has met its goals, the remedies for the untuned model's error are not next."""
    model = model_to_ship(report)
    made = report.results.get(model or "")
    met = "your limits" if has_limits else "the goals of tuning"
    look = f"It meets {met}, but look at the findings below."
    if made is None or not made.summary.get("goals_met"):
        action = _TUNE if _error_is_spread(report, alarms[0]) else _remedy(alarms)
        return Decision(
            look if has_limits else "Not before you look at the findings below.", action
        )
    left = [
        topic
        for topic in alarms
        if topic.code not in _MENDED_BY_TUNING
        or any(model in item.models for item in (*topic.items, *topic.related))
    ]
    done = "Tuning met its goals: the findings on error concern the untuned model."
    action = f"{_remedy(left)} {done if len(left) < len(alarms) else ''}".strip()
    return Decision(look if left else f"It meets {met}.", action)


def _error_is_spread(report: Report, first: Topic) -> bool:
    """Whether the worst finding blames one layer, though no override measured alone gains much."""
    results = report.results.values()
    if first.code != "sensitive_layer" or any(result.kind == "tune" for result in results):
        return False
    advice = [
        row
        for result in results
        if result.kind == "sensitivity"
        for row in result.tables.get("advice", [])
        if row.get("model") == first.lead.model
    ]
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
