"""The one table that compares a sweep's jobs, worked out from their own reports."""

from __future__ import annotations

from dataclasses import asdict

from pipeline.core.results import Result, Row
from pipeline.report.decisions.candidates import candidates_of
from pipeline.report.store.files import Report
from pipeline.report.store.manifest import JobRecord
from pipeline.report.views.digest import first_problem
from pipeline.report.views.figures import Figures, figures_of

TABLE = "sweep"
# Keeps a swept `device` or `model` apart from the device and the model of a figure.
KEY_PREFIX = "sweep."


def sweep_table(report: Report) -> Result:
    """Every job has a row. Each speed-up is its own job's, whose models were timed in turns."""
    records = job_records(report)
    settings = [settings_of(record.overrides) for record in records]
    keys = swept_keys([own for own in settings if own])
    rows: list[Row] = []
    for record, own in zip(records, settings, strict=True):
        job = report.jobs.get(record.number)
        lines = (figures_of(job) if job else []) or [Figures()]
        models = {line.model for line in lines}
        decisions = {it.model: it.decision for it in candidates_of(job)} if job else {}
        rows += [
            {
                "job": record.number,
                **{KEY_PREFIX + key: own.get(key) for key in keys},
                "status": record.status,
                "reason": record.reason,
                **asdict(line),
                "decision": decisions.get(line.model or ""),
                "findings": _codes(job, models - {line.model, None}) if job else [],
                "host": job.manifest.environment.get("host") if job else None,
                "processor": job.manifest.environment.get("processor") if job else None,
            }
            for line in lines
        ]
    return Result(kind="sweep", summary={"keys": keys, "jobs": len(records)}, tables={TABLE: rows})


def job_records(report: Report) -> list[JobRecord]:
    """As the jobs' reports have it now: on a cluster, they may outlive the sweep's process."""
    stored = {record.number: record for record in report.manifest.jobs or []}
    records = {
        number: JobRecord(
            number=number,
            overrides=job.manifest.overrides,
            status=job.manifest.status,
            reason=first_problem(job),
        )
        for number, job in report.jobs.items()
    }
    # Under `shuffle`, the launcher's order is not the planned one.
    unclaimed = [record.overrides for record in stored.values()]
    for record in records.values():
        if not record.overrides and record.number in stored:
            record.overrides = stored[record.number].overrides
        if record.overrides in unclaimed:
            unclaimed.remove(record.overrides)
    for number in stored.keys() - records.keys():
        planned = stored[number]
        is_free = planned.overrides in unclaimed or not unclaimed
        overrides = planned.overrides if is_free else unclaimed[0]
        if overrides in unclaimed:
            unclaimed.remove(overrides)
        status = report.manifest.status if planned.status == "running" else planned.status
        absent = "it has not started" if status == "running" else "it never started"
        records[number] = JobRecord(
            number=number,
            overrides=overrides,
            status="failed" if status == "ok" else status,
            reason=planned.reason or absent,
        )
    return [records[number] for number in sorted(records)]


def settings_of(overrides: list[str]) -> dict[str, str]:
    pairs = (item.lstrip("+").partition("=") for item in overrides)
    return {key: _unquoted(value) for key, _, value in pairs}


def _unquoted(value: str) -> str:
    is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
    return value[1:-1] if is_quoted else value


def swept_keys(settings: list[dict[str, str]]) -> list[str]:
    keys = dict.fromkeys(key for own in settings for key in own)
    return [key for key in keys if len({own.get(key) for own in settings}) > 1]


def _codes(job: Report, other_models: set[str | None]) -> list[str]:
    """Of the job's warnings and errors, those that belong on no other model's rows."""
    findings = (finding for result in job.results.values() for finding in result.findings)
    own = (f.code for f in findings if f.severity != "info" and f.model not in other_models)
    return list(dict.fromkeys(own))
