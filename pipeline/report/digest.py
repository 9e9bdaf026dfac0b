"""What every view puts first: the verdict, and what failed."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Literal

from pipeline.report.figures import Figures, figures_of, points_gained, scores, worse_output
from pipeline.report.formats import cell, counted, size
from pipeline.report.readings import model_to_ship
from pipeline.report.store import Report
from pipeline.report.topics import topics
from pipeline.results import Row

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
    if tally:
        return Verdict("bad" if counts["error"] else "attention", f"{tally} to look at", detail)
    return Verdict("good", "No faults found", detail)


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
    model, scored = model_to_ship(report), scores(report)
    if model is None:
        return ""
    timings = [line for line in figures_of(report) if line.median_ms is not None]
    row, worse = scored.get(model), worse_output(report, model)
    parts = _quality(row, scored[row["reference"]], worse) if row else []
    own = [line for line in timings if line.model == model and not line.simulated]
    return f"{model}: {', '.join(parts)}." if (parts := parts + _speed(own)) else ""


def _speed(timings: list[Figures]) -> list[str]:
    """The first timing. If a model has others, it says what sets this one apart."""
    if not timings:
        return []
    first = timings[0]
    speed = (
        f"{first.speedup:.2f}× the speed of {first.reference}"
        if first.speedup
        else f"{cell('median_ms', first.median_ms)} ms a batch"
    )
    conditions = {
        "runtime": f"with {first.runtime}",
        "device": f"on {first.device}",
        "batch_size": f"at batch size {first.batch_size}",
        "threads": f"on {counted(first.threads or 0, 'thread')}",
    }
    varied = (
        words
        for name, words in conditions.items()
        if any(getattr(line, name) != getattr(first, name) for line in timings)
    )
    return [" ".join([speed, *varied])]


def _quality(row: Row, reference: Row, worse: str | None) -> list[str]:
    parts = []
    if row["accuracy"] is not None:
        points = points_gained(row, reference)
        change = "" if points is None else f" ({points:+.1f} points against {reference['model']})"
        parts.append(f"{row['accuracy']:.1%} accuracy{change}")
    elif row["agreement"] is not None and row is not reference:
        parts.append(f"{row['agreement']:.1%} agreement with {reference['model']}")
    if row["sqnr_db"] is not None:
        parts.append(f"output SQNR {row['sqnr_db']:.1f} dB")
    parts += [f"but {worse}"] if worse else []
    against = "" if row is reference else f" against {size(reference['size_bytes'])}"
    return [*parts, f"{size(row['size_bytes'])}{against}"]
