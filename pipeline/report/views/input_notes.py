"""What was assumed, left out or unwrapped in loading a run's models and data."""

from __future__ import annotations

from pipeline.report.store.files import Report

_NOTES_SHOWN = 6  # of one stage. A checkpoint has one for each tied weight


def input_notes(report: Report) -> list[str]:
    """A line for each stage. In a sweep, one that not all the jobs have names its own."""
    if not report.jobs:
        return _lines(report)
    jobs: dict[str, list[str]] = {}
    for number, job in report.jobs.items():
        for line in _lines(job):
            jobs.setdefault(line, []).append(str(number))
    return [
        line if len(numbers) == len(report.jobs) else f"job {', '.join(numbers)}, {line}"
        for line, numbers in jobs.items()
    ]


def _lines(report: Report) -> list[str]:
    stages: dict[str, list[str]] = {}
    for stage_id, result in report.results.items():
        notes = result.summary.get("notes")
        if notes and result.kind in ("load_model", "load_data"):
            rest = len(notes) - _NOTES_SHOWN
            text = "; ".join(notes[:_NOTES_SHOWN]) + (f"; and {rest} more" if rest > 0 else "")
            stages.setdefault(text, []).append(stage_id)
    return [f"{', '.join(ids)}: {text}" for text, ids in stages.items()]
