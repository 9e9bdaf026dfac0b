"""What every view puts first: the verdict, and what failed."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Literal

from pipeline.report.decisions import gains, lineage, quality
from pipeline.report.decisions.candidates import candidates_of, featured
from pipeline.report.decisions.readings import readings_of
from pipeline.report.decisions.topics import topics
from pipeline.report.formats import counted
from pipeline.report.store.files import Report
from pipeline.report.views.figures import scores, worse_output

_HEADINGS = {"ship": "Ship", "check": "Check", "reject": "Reject"}
_INCOMPLETE = "Incomplete"


@dataclass(frozen=True)
class Verdict:
    level: Literal["good", "attention", "bad"]
    title: str
    detail: str

    @property
    def is_complete(self) -> bool:
        return not self.title.startswith(_INCOMPLETE)

    @property
    def text(self) -> str:
        return f"{self.title}. {self.detail}".strip()


def verdict(report: Report) -> Verdict:
    manifest = report.manifest
    counts = Counter(topic.severity for topic in topics(report))
    if manifest.jobs is None:
        failed = [
            stage_id for stage_id, record in manifest.stages.items() if record.status == "failed"
        ]
        detail, noun = _headline(report), "stage"
    else:
        statuses = {job.number: job.status for job in manifest.jobs}
        statuses |= {number: job.manifest.status for number, job in report.jobs.items()}
        failed = [str(number) for number, status in statuses.items() if status != "ok"]
        detail, noun = (
            f"A sweep of {counted(len(manifest.jobs) or len(report.jobs), 'job')}.",
            "job",
        )
    if manifest.status in ("running", "interrupted"):
        return Verdict("bad", f"{_INCOMPLETE}: the run is {manifest.status}", detail)
    if failed:
        return Verdict(
            "bad",
            f"{_INCOMPLETE}: {counted(len(failed), noun)} failed ({', '.join(failed)})",
            detail,
        )
    if manifest.status == "failed" and manifest.reason:
        return Verdict("bad", f"{_INCOMPLETE}: the run failed", detail)
    tally = " and ".join(
        counted(counts[name], name) for name in ("error", "warning") if counts[name]
    )
    if manifest.failed_gates:
        return Verdict("bad", f"Gate failed ({'; '.join(manifest.failed_gates)})", detail)
    runs = list(report.jobs.values()) or [report]
    decisions = {it.decision for run in runs for it in candidates_of(run)}
    title = "; ".join(filter(None, (_decisions(report, runs), tally and f"{tally} to look at")))
    if counts["error"] or decisions == {"reject"}:
        return Verdict("bad", title, detail)
    is_good = not tally and (decisions == {"ship"} or not title)
    return Verdict("good" if is_good else "attention", title or "No faults found", detail)


def _decisions(report: Report, runs: list[Report]) -> str:
    found = [candidate for run in runs for candidate in candidates_of(run)]
    parts: list[str] = []
    for decision, heading in _HEADINGS.items():
        if models := [it.model for it in found if it.decision == decision]:
            named = counted(len(models), "model") if report.jobs else ", ".join(models)
            parts.append(f"{decision if parts else heading} {named}")
    findings = (it for result in report.results.values() for it in result.findings)
    parts += [f"{it.model} is not quantized" for it in findings if it.code == "not_quantized"]
    if parts:
        return "; ".join(dict.fromkeys(parts))
    if all(len(scores(run)) > 1 for run in runs):
        return "No quantized model was found"
    is_made = any(lineage.path_to(run, it)[1:] for run in runs for it in _models(run))
    return "Quality was not measured" * is_made


def _models(report: Report) -> list[str]:
    return [stage for stage in report.results if "precision" in lineage.made(report, stage)]


def first_problem(report: Report) -> str | None:
    """Why a run failed or lacks figures, if it does."""
    stopped = "it was stopped before its end" if report.manifest.status == "interrupted" else None
    return next(iter(problems(report)), stopped)


def problems(report: Report) -> list[str]:
    """What went wrong outside the stages, unless one bears the blame, and then in them."""
    reason = report.manifest.reason
    is_said = reason is None or any(r.reason == reason for r in report.manifest.stages.values())
    return ([] if is_said else [str(reason)]) + _stage_problems(report)


def _stage_problems(report: Report) -> list[str]:
    """The stages that failed, then those that skipped themselves, each with its reason."""
    stages: dict[tuple[str, str | None], list[str]] = {}
    for stage_id, record in report.manifest.stages.items():
        if record.status == "failed" or (record.status == "skipped" and stage_id in report.results):
            stages.setdefault((record.status, record.reason), []).append(stage_id)
    by_status = sorted(stages.items(), key=lambda item: item[0][0])
    return [f"{', '.join(ids)} {status}: {reason}" for (status, reason), ids in by_status]


def _headline(report: Report) -> str:
    """Several candidates have a line each, and none stands for the others."""
    model = featured(report)
    if model is None or len(candidates_of(report)) > 1:
        return ""
    parts = []
    if row := scores(report).get(model):
        parts = quality.in_words(row)
        parts += [f"but {worse}"] if (worse := worse_output(report, model)) else []
        parts += [sizes.text] if (sizes := gains.sizes_of(report, model)) else []
    parts += _speed(report, model)
    return f"{model}: {', '.join(parts)}." if parts else ""


def _speed(report: Report, model: str) -> list[str]:
    """The first timing. If a model has others, it says which this one is."""
    first = gains.first_timing(report, model)
    if first is None:
        return []
    timings = readings_of(report)[model].timings
    conditions = {
        "runtime": f"with {first.runtime}",
        "device": f"on {first.device}",
        "batch_size": f"at batch size {first.batch_size}",
        "threads": f"on {counted(first.threads or 0, 'thread')}",
    }
    varied = (
        words
        for name, words in conditions.items()
        if any(getattr(other, name) != getattr(first, name) for other in timings)
    )
    return [" ".join([first.in_words, *varied])]
