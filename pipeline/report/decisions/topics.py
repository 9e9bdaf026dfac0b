"""Gathers a report's findings into one topic for each cause, the most important first."""

from __future__ import annotations

import re
from collections.abc import Hashable
from dataclasses import dataclass, field

from pipeline.core.results import SEVERITY_RANK, Finding
from pipeline.report.catalogue import CATALOGUE
from pipeline.report.decisions.lineage import sources
from pipeline.report.decisions.readings import model_to_ship
from pipeline.report.store.files import Report

TITLES = {code: entry.title for code, entry in CATALOGUE.items()}
# For the findings that say only why something was not measured.
_GENERAL_REMEDIES = {
    "device_absent": "Run it on a machine with that device, or choose another with `device`.",
    "not_placed": "Give the float model, or an ONNX export of this one.",
    "timed_in_process": "To time it alone, make sure that the model can be pickled.",
    **dict.fromkeys(
        ("timing_failed", "profile_failed", "kernels_not_read", "not_measured"),
        "Mend that cause and run again. Until then, these figures are missing.",
    ),
}
_RANKS = {code: rank for rank, code in enumerate(TITLES)}
_USERS_RANK = _RANKS["unsupported_op"] - 0.5

_PLACEMENT, _PLACEMENT_REASON = ("cpu_fallback", "unsupported_op"), "(an estimate): "
_RANGE_FAULTS = ("clipping", "outlier_channel", "wide_range")
# A symptom goes under a finding at the same layer that says more, if there is one.
_CAUSES = ("uncalibrated", "calibration_mismatch", "shared_scale", "sensitive_layer")
_TOLD_BETTER_BY = {
    **dict.fromkeys(_RANGE_FAULTS, _CAUSES),
    "divergence": (
        *_CAUSES,
        *_RANGE_FAULTS,
        "runtime_mismatch",
        "bias_overflow",
        "float16_overflow",
    ),
}
_PARTICULARS = re.compile(r"'[^']*'|\d+")


@dataclass(eq=False)
class Evidence:
    """One statement, with all the models, and in a sweep the jobs, that it was made of."""

    finding: Finding
    models: list[str] = field(default_factory=list)
    jobs: list[int] = field(default_factory=list)
    likewise: list[str] = field(default_factory=list)  # those of the models whose figures differ

    @property
    def where(self) -> str:
        jobs = f"job {', '.join(map(str, self.jobs))}" if self.jobs else ""
        models = ", ".join(model for model in self.models if model not in self.likewise)
        others = f"; also {', '.join(self.likewise)}, with other figures" * bool(self.likewise)
        return " in ".join(filter(None, (models, jobs))) + others


@dataclass
class Topic:
    """Findings with one cause. The first stands for them all."""

    items: list[Evidence] = field(default_factory=list)
    related: list[Evidence] = field(default_factory=list)  # other signs of it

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
    def title(self) -> str:
        return TITLES.get(self.code, self.code)

    @property
    def remedy(self) -> str:
        return self.lead.advice or _GENERAL_REMEDIES.get(self.code, "")

    @property
    def rest(self) -> list[Evidence]:
        return [*self.items[1:], *self.related]


def topics(report: Report) -> list[Topic]:
    lineage, shipped = _Lineage(report), model_to_ship(report)
    everything = sorted(
        _evidence(report, lineage),
        key=lambda item: (_importance(item.finding), shipped not in item.models),
    )
    found: dict[Hashable, Topic] = {}
    at_layer: dict[str | None, list[tuple[Evidence, Topic]]] = {}
    alarm_for: dict[tuple[str, str], Topic] = {}
    for item in everything:  # in this order, what a finding goes under is always there first
        finding = item.finding
        hosts = (
            topic
            for other, topic in at_layer.get(finding.layer, [])
            if other.finding.code in _TOLD_BETTER_BY.get(finding.code, ())
            and lineage.joins(other, item)
        )
        host = next(hosts, None)
        if finding.code in _PLACEMENT and finding.severity == "info":
            host = alarm_for.get((finding.code, _placement_reason(finding)))
        if host is not None:
            host.related.append(item)
            continue
        topic = found.setdefault(_cause(finding), Topic())
        topic.items.append(item)
        if finding.severity != "info" and finding.code in _PLACEMENT:
            alarm_for[finding.code, _placement_reason(finding)] = topic
        elif finding.severity != "info" and finding.layer is not None:
            at_layer.setdefault(finding.layer, []).append((item, topic))
    return list(found.values())


def _evidence(report: Report, lineage: _Lineage) -> list[Evidence]:
    seen: dict[Hashable, Evidence] = {}
    at_layer: dict[Hashable, Evidence] = {}
    for number, run in (report.jobs or {0: report}).items():
        for finding in (f for result in run.results.values() for f in result.findings):
            kind = finding.code, finding.severity, finding.advice
            item = seen.get((*kind, finding.message))
            # Each form of a model repeats these, with slightly other figures.
            if item is None and finding.code in ("divergence", "nonfinite") and finding.model:
                first = at_layer.get((*kind, finding.layer, number))
                if first and all(lineage.related(finding.model, own) for own in first.models):
                    item = first
                    item.likewise += [finding.model] * (finding.model not in item.models)
            if item is None:
                item = seen[(*kind, finding.message)] = Evidence(finding)
                at_layer.setdefault((*kind, finding.layer, number), item)
            if finding.model and finding.model not in item.models:
                item.models.append(finding.model)
            if report.jobs and number not in item.jobs:
                item.jobs.append(number)
    return list(seen.values())


def _importance(finding: Finding) -> tuple[int, float]:
    return -SEVERITY_RANK[finding.severity], _RANKS.get(finding.code, _USERS_RANK)


def _cause(finding: Finding) -> Hashable:
    """Findings of one code have one cause when they have one remedy, names and numbers apart."""
    if finding.severity == "info":
        detail = None
    elif finding.code in _PLACEMENT:
        detail = _placement_reason(finding)
    elif finding.code == "sensitive_layer":
        detail = finding.layer
    else:
        advice = finding.advice
        if finding.code not in TITLES and finding.layer:
            advice = advice.replace(finding.layer, "")
        detail = _PARTICULARS.sub("", advice)
    return finding.code, finding.severity, detail


def _placement_reason(finding: Finding) -> str:
    return finding.message.rpartition(_PLACEMENT_REASON)[2]


class _Lineage:
    """Which stages each one was made from. A layer of an unrelated model only shares a name."""

    def __init__(self, report: Report) -> None:
        self._sources: dict[str, set[str]] = {}
        for run in (report.jobs or {0: report}).values():
            for stage_id in run.manifest.needs:
                self._sources.setdefault(stage_id, set()).update(sources(run, stage_id))

    def joins(self, one: Evidence, other: Evidence) -> bool:
        if not set(other.jobs) <= set(one.jobs):
            return False
        return all(any(self.related(a, b) for a in one.models) for b in other.models)

    def related(self, one: str, other: str) -> bool:
        known = self._sources
        return one == other or one in known.get(other, ()) or other in known.get(one, ())
