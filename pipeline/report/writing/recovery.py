"""Closes the reports of runs that were interrupted, killed or lost."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from pipeline.core.errors import CannotWriteError
from pipeline.report.store import disk_space
from pipeline.report.store import files as store
from pipeline.report.store.atomic import remove_partial_files
from pipeline.report.store.manifest import Manifest, RunStatus, StageRecord
from pipeline.report.views import render as views
from pipeline.report.views.digest import record_verdict

_PAGES = ("index.html", "report.md")


def discard_unfinished(stage_folder: Path) -> None:
    """Removes an unfinished stage's files, which may be truncated. Its profiler's folder stays."""
    for path in stage_folder.glob("*"):
        with suppress(OSError):
            path.unlink()
    with suppress(OSError):
        stage_folder.rmdir()


def discard_pages(folder: Path) -> None:
    """Removes the pages, which may show an outcome that the manifest will not have."""
    for name in _PAGES:
        with suppress(OSError):
            (folder / name).unlink()


def end_stages(folder: Path, manifest: Manifest, first: StageRecord | None, reason: str) -> None:
    """Records the remaining stages as skipped. `first` is the running stage's record, if given."""
    for stage_id, kind in manifest.stages_left.items():
        discard_unfinished(folder / store.STAGES_FOLDER / stage_id)
        manifest.stages[stage_id] = first or StageRecord(kind=kind, status="skipped", reason=reason)
        first = None
    manifest.stages_left = {}


def end_job(folder: Path, name: str, overrides: list[str], status: RunStatus, reason: str) -> None:
    """Record why a job is over. A job that finished by itself is left as it is."""
    if (folder / store.MANIFEST_FILE).is_file():
        report = store.read_job(folder, name)
    else:
        report = store.Report(folder, Manifest(name=name, overrides=overrides))
    if report.manifest.status not in ("ok", "failed"):
        _end(report, status, reason, "the job ended before it")
        _write_pages(report)


def end_abandoned(folder: Path, name: str, cause: str) -> Manifest | None:
    """Close the report of a run or sweep whose process will write no more. None if it is closed.

    A sweep's jobs on other hosts are left to go on.
    """
    if (folder / store.MANIFEST_FILE).is_file():
        report = store.read_report(folder)
        if report.manifest.process is None:
            return None
    else:
        report = store.Report(folder, Manifest(name=name))
    status: RunStatus = "interrupted"
    reason = store.with_place(cause, report.manifest)
    if fault := shortage_in(report):
        status, reason = "failed", fault
    disk_space.release(folder)
    for job in report.jobs.values():
        if job.manifest.status == "interrupted" and job.manifest.process is not None:
            _end(job, "interrupted", "the sweep was interrupted", "the job ended before it")
            _write_pages(job)
    _end(report, status, reason, "the run was interrupted")
    _write_pages(report)
    return report.manifest


def mark_failed(folder: Path, reason: str) -> Manifest:
    """Marks a closed report as failed, for an error that appeared only afterwards."""
    report = store.read_report(folder)
    with suppress(CannotWriteError):
        _end(report, "failed", reason, reason)  # it frees space by removing the pages
    _write_pages(report)
    return report.manifest


def shortage_in(report: store.Report) -> str | None:
    """A message if a full disk explains why a run's process died. torch aborts on a full disk."""
    stage_id = next(iter(report.manifest.stages_left), None)
    if stage_id is None:
        return None
    fault = disk_space.shortage(report.folder, report.folder / store.STAGES_FOLDER / stage_id)
    return str(fault) if fault else None


def _end(report: store.Report, status: RunStatus, reason: str, why_skipped: str) -> None:
    folder, manifest = report.folder, report.manifest
    disk_space.release(folder)
    remove_partial_files(folder)
    discard_pages(folder)
    kind = next(iter(manifest.stages_left.values()), None)
    is_to_blame = kind is not None and status == "failed"
    first = StageRecord(kind=str(kind), status="failed", reason=reason) if is_to_blame else None
    end_stages(folder, manifest, first, why_skipped)
    manifest.status, manifest.reason, manifest.process = status, reason, None
    if manifest.jobs is not None:
        manifest.jobs = report.job_records()
    manifest.verdict = manifest.verdict_title = f"Incomplete: {reason}"
    with suppress(Exception):  # the record matters more than its wording
        record_verdict(report)
    store.write_json(folder / store.MANIFEST_FILE, manifest)


def _write_pages(report: store.Report) -> None:
    with suppress(Exception):  # the manifest has the outcome, and `render` can draw it later
        views.write_pages(report)
