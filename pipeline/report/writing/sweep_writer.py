"""Writes a sweep's report, and closes the reports of jobs that could not do so themselves."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pipeline.core.errors import ReportError
from pipeline.core.redaction import masked_overrides, redact
from pipeline.report.decisions.choice import choose, deployed_files
from pipeline.report.store import disk_space
from pipeline.report.store import files as store
from pipeline.report.store.manifest import JobRecord, Manifest, RunStatus
from pipeline.report.views import render as views
from pipeline.report.writing.recovery import end_job
from pipeline.report.writing.writer import Writer


class SweepWriter(Writer):
    """`config` is the first job's. With the manifest's overrides, it reproduces the sweep."""

    def __init__(
        self,
        folder: Path,
        name: str,
        config: Mapping[str, Any],
        overrides: list[str],
        jobs: Sequence[list[str]],
    ) -> None:
        super().__init__(folder, name, config, overrides)
        self._lost: dict[int, str] = {}
        self.manifest.jobs = [
            JobRecord(number=number, overrides=masked_overrides(own), status="running")
            for number, own in enumerate(jobs)
        ]
        self._write_manifest()

    def job_lost(self, number: int, reason: str) -> None:
        self._lost[number] = redact(reason)

    def launcher_failed(self, reason: str) -> None:
        self.manifest.reason = f"the launcher failed: {reason}"

    def finish(self, interrupted: bool = False) -> Manifest:
        """Call it once no job runs any more."""
        is_disk_full = disk_space.is_marked_full(self.folder)

        def conclude(report: store.Report) -> bool:
            if is_disk_full:
                remedy = "Free some space, or set another output_root."
                self.give_up(ReportError(f"a job could not write to {self.folder}. {remedy}"))
            self._account_for_jobs(report, interrupted)
            if not interrupted:
                self._choose(report)
            return any(job.status != "ok" for job in self.manifest.jobs or [])

        return self._close(conclude, interrupted)

    def _choose(self, report: store.Report) -> None:
        manifest = self.manifest
        manifest.choices = choose(report)
        for number, choice in enumerate(manifest.choices):
            run = report.comparisons.get(number)
            is_due = any(deployed_files(report.jobs.get(it)) for it in choice.jobs)
            if is_due and not (run and run.manifest.status == "ok"):
                why = (run and run.first_problem) or "their comparison was lost"
                manifest.reason = manifest.reason or f"the runtimes were not compared: {why}"

    def _account_for_jobs(self, report: store.Report, interrupted: bool) -> None:
        manifest = self.manifest
        status: RunStatus = "interrupted" if interrupted else "failed"
        cause = "the sweep was interrupted" if interrupted else manifest.reason
        for number, job in report.jobs.items():
            own = job.manifest
            if own.process is not None or (own.status == "interrupted" and interrupted):
                reason = self._lost.get(number) or cause or "its process is gone"
                end_job(job.folder, own.name, own.overrides, status, reason)
                job = report.jobs[number] = store.read_job(job.folder, own.name)
            if job.manifest.reason or not (job.folder / "index.html").is_file():
                try:
                    views.write_pages(job)
                except Exception as error:  # one job's page must not prevent the table
                    self._give_up_over(error)
            manifest.failed_gates += [f"job {number}: {gate}" for gate in own.failed_gates]
        manifest.status = status
        manifest.jobs = report.job_records()
        for record in manifest.jobs:
            if record.number not in report.jobs and (why := self._lost.get(record.number, cause)):
                record.reason = f"{record.reason}: {why}"
