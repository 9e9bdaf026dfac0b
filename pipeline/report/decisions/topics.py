"""Gathers a report's findings into one topic for each cause, the most important first."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from pipeline.core.results import SEVERITY_RANK, Finding
from pipeline.report.catalogue import CATALOGUE
from pipeline.report.decisions.figures import model_to_ship
from pipeline.report.store.report import Report

TITLES = {code: entry.title for code, entry in CATALOGUE.items()}
# For findings that only say why something was not measured, and have no advice of their own.
_GENERAL_REMEDIES = {
    "device_absent": "Use a machine that has it, or choose another `device` or `runtime`.",
    "not_placed": "To see the placement, give the float model or an ONNX export of this model.",
    "timed_in_process": "To time it in a separate process, make the model picklable.",
    **dict.fromkeys(
        ("timing_failed", "profile_failed", "kernels_not_read", "not_measured"),
        "These figures are missing until that error is fixed.",
    ),
}
_RANKS = {code: rank for rank, code in enumerate(TITLES)}
_USERS_RANK = _RANKS["unsupported_op"] - 0.5

# A symptom is listed under the finding that names its cause, if one is at the same layer.
_RANGE_FAULTS = ("clipping", "outlier_channel", "wide_range")
_CAUSES = ("uncalibrated", "calibration_mismatch", "shared_scale", "sensitive_layer")
_OVERFLOWS = ("runtime_mismatch", "bias_overflow", "float16_overflow")
_TOLD_BETTER_BY: dict[str, tuple[str, ...]] = dict.fromkeys(_RANGE_FAULTS, _CAUSES)
_TOLD_BETTER_BY["divergence"] = (*_CAUSES, *_RANGE_FAULTS, *_OVERFLOWS)
_REPEATED_BY_EACH_FORM = ("divergence", "nonfinite")  # with slightly different figures


@dataclass(eq=False)
class Statement:
    """A finding, with all the models and all the jobs of a sweep that have it."""

    finding: Finding
    models: list[str] = field(default_factory=list)
    jobs: list[int] = field(default_factory=list)
    likewise: list[str] = field(default_factory=list)  # the models that have it with other figures

    @property
    def subject(self) -> str:
        models = ", ".join(model for model in self.models if model not in self.likewise)
        jobs = f"job {', '.join(map(str, self.jobs))}" * bool(self.jobs)
        return " in ".join(filter(None, (models, jobs)))

    @property
    def where(self) -> str:
        others = f"; also {', '.join(self.likewise)}, with other figures"
        return self.subject + others * bool(self.likewise)


@dataclass
class Topic:
    """Findings with the same cause. The first is shown for them all."""

    items: list[Statement] = field(default_factory=list)
    related: list[Statement] = field(default_factory=list)  # symptoms of the same cause

    @property
    def lead(self) -> Finding:
        return self.items[0].finding

    @property
    def code(self) -> str:
        return self.lead.code

    @property
    def severity(self) -> str:
        return self.lead.severity

    @property
    def is_alarm(self) -> bool:
        return self.severity != "info"

    @property
    def title(self) -> str:
        return TITLES.get(self.code, self.code)

    @property
    def remedy(self) -> str:
        return self.lead.advice or _GENERAL_REMEDIES.get(self.code, "")

    @property
    def rest(self) -> list[Statement]:
        return [*self.items[1:], *self.related]


def topics(report: Report) -> list[Topic]:
    sources: dict[str, set[str]] = defaultdict(set)
    for run in report.runs.values():
        for stage in run.manifest.needs:
            sources[stage] |= run.sources(stage)

    def are_related(one: str, other: str) -> bool:
        """Layers of unrelated models may share a name, but not a cause."""
        return one == other or one in sources[other] or other in sources[one]

    def explains(cause: Statement, item: Statement) -> bool:
        return (
            cause.finding.code in _TOLD_BETTER_BY.get(item.finding.code, ())
            and set(item.jobs) <= set(cause.jobs)
            and all(any(are_related(a, b) for a in cause.models) for b in item.models)
        )

    shipped = model_to_ship(report)
    statements = sorted(
        _statements(report, are_related),
        key=lambda it: (
            -SEVERITY_RANK[it.finding.severity],
            _RANKS.get(it.finding.code, _USERS_RANK),
            shipped not in it.models,
        ),
    )
    found: dict[Hashable, Topic] = {}
    at_layer: dict[str | None, list[tuple[Statement, Topic]]] = defaultdict(list)
    alarms: dict[tuple[str, str], Topic] = {}
    for item in statements:  # in this order, a cause always comes before its symptoms
        it, is_alarm = item.finding, item.finding.severity != "info"
        host = next((topic for cause, topic in at_layer[it.layer] if explains(cause, item)), None)
        if not is_alarm and it.cause and it.code != "sensitive_layer":
            host = host or alarms.get((it.code, it.cause))
        if host:
            host.related.append(item)
            continue
        cause = it.layer if it.code == "sensitive_layer" else it.cause  # each has its own override
        topic = found.setdefault((it.code, it.severity, is_alarm and cause), Topic())
        topic.items.append(item)
        if is_alarm and it.cause:
            alarms.setdefault((it.code, it.cause), topic)
        if is_alarm and it.layer is not None:
            at_layer[it.layer].append((item, topic))
    return list(found.values())


def _statements(report: Report, are_related: Callable[[str, str], bool]) -> list[Statement]:
    seen: dict[Hashable, Statement] = {}
    at_layer: dict[Hashable, Statement] = {}
    for number, run in report.runs.items():
        for it in run.findings:
            kind = it.code, it.severity, it.advice
            item, first = seen.get((*kind, it.message)), at_layer.get((*kind, it.layer, number))
            if item is None and first and it.model and it.code in _REPEATED_BY_EACH_FORM:
                item = first if all(are_related(it.model, own) for own in first.models) else None
                first.likewise += [it.model] if item and it.model not in first.models else []
            if item is None:
                item = seen[(*kind, it.message)] = Statement(it)
                at_layer.setdefault((*kind, it.layer, number), item)
            if it.model and it.model not in item.models:
                item.models.append(it.model)
            if report.jobs and number not in item.jobs:
                item.jobs.append(number)
    return list(seen.values())
