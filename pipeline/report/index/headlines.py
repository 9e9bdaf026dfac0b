"""Sums up each stored version in a few figures, for the index page and `report list`."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import get_args

from pydantic import BaseModel, Field

from pipeline.core.errors import InputError
from pipeline.core.measurements import STANDARD
from pipeline.core.results import About, Measurement
from pipeline.report.decisions.figures import Figures, figures_of, first, model_to_ship
from pipeline.report.store import atomic, origins, versions
from pipeline.report.store import files as store
from pipeline.report.store.manifest import Manifest
from pipeline.report.views.summary_table import job_status

MEMO_FILE = ".index.json"
# The standard measurements that the index shows. It also shows every task metric and user metric.
SHOWN = ("accuracy", "agreement", "sqnr_db", "speedup", "file_bytes", "size_bytes", "partitions")
_MEMO_LAYOUT = 6  # raise this when headlines are computed differently, to discard old memos
# These stages' tables are most of a report's size, and hold no figure that the index shows.
_NOT_READ = (
    *("featuremap_similarity", "featuremap_stats", "check_quantizers", "compare_weights"),
    *("sensitivity", "profile_ops"),
)


class Headline(BaseModel):
    """A run, a job or a sweep, with the figures of its model to ship."""

    status: str  # the run's status, or `unreadable`
    verdict: str = ""  # without figures, since the index has columns for them
    started: str = ""
    overrides: list[str] = Field(default_factory=list)
    commit: str | None = None
    dirty: bool | None = None
    gate_failed: bool = False
    is_skipped: bool = False  # a job whose device or runtime is absent
    has_page: bool = False
    model: str | None = None
    figures: list[Figures] = Field(default_factory=list)
    samples: dict[str, origins.Samples] = Field(default_factory=dict)  # by the figures' stage
    networks: list[object] = Field(default_factory=list)
    machine: origins.Machine = Field(default_factory=origins.Machine)
    jobs: dict[int, Headline] = Field(default_factory=dict)

    @property
    def state(self) -> str:
        if self.status == "ok" and self.gate_failed:
            return "gate failed"
        return "skipped" if self.is_skipped else self.status

    @property
    def task(self) -> str | None:
        return next(filter(None, (it.task for it in self.figures)), None)

    @property
    def shown(self) -> dict[str, tuple[Measurement, Figures]]:
        """The measurements to show, by name, each with the group that it belongs to."""
        own = [(it, group) for group in self.figures for it in group.main]
        return {
            it.name: (it, group)
            for it, group in own[::-1]
            if it.name in SHOWN or it.name not in STANDARD
        }


class _Memo(BaseModel):
    layout: int = _MEMO_LAYOUT
    versions: dict[str, tuple[str, Headline]] = Field(default_factory=dict)  # with their stamps


def stamps_under(root: Path) -> dict[str, str]:
    """For each version, oldest first, a text that changes whenever the version does."""
    found = {}
    for folder in (
        it for experiment in sorted(root.glob("[!.]*")) for it in versions.versions(experiment)
    ):
        parts = []
        for name in (store.MANIFEST_FILE, "index.html"):
            with suppress(OSError):
                facts = (folder / name).stat()
                parts += [facts.st_ino, facts.st_mtime_ns, facts.st_size]
        found[f"{folder.parent.name}/{folder.name}"] = " ".join(map(str, parts))
    return found


def read_headlines(
    root: Path, stamps: dict[str, str], afresh: bool = False, remember: bool = False
) -> dict[str, Headline]:
    """The headlines of finished runs are kept in a memo file, so each report is read only once."""
    known, memo = {}, _Memo()
    with suppress(OSError, ValueError):
        stored = _Memo.model_validate_json((root / MEMO_FILE).read_bytes())
        known = stored.versions if stored.layout == _MEMO_LAYOUT and not afresh else {}
    found = {}
    for name, stamp in stamps.items():
        own = found[name] = (
            known[name][1] if known.get(name, [None])[0] == stamp else _read(root / name)
        )
        # The stamp does not change when a process dies, or a cluster's job starts or ends.
        statuses = {it.status for it in (own, *own.jobs.values())}
        if statuses <= {"ok", "failed"} or (own.status == "interrupted" and not own.jobs):
            memo.versions[name] = stamp, own
    if remember:
        with suppress(OSError, ValueError):  # the memo only saves time
            atomic.write_text(root / MEMO_FILE, memo.model_dump_json())
    return found


def _read(folder: Path) -> Headline:
    try:
        with store.damage_refused(folder):
            return _headline(store.read_report(folder, without=_NOT_READ))
    except (InputError, OSError) as error:
        # The index may be shared, so the message must not reveal the path of the output root.
        return Headline(
            status="unreadable", verdict=str(error).replace(f"{folder.parents[1]}/", "")
        )


def _headline(report: store.Report) -> Headline:
    manifest, git, model = (
        report.manifest,
        report.manifest.environment.get("git") or {},
        model_to_ship(report),
    )
    figures = [
        it for about in get_args(About) if about != "other" and (it := first(report, about, model))
    ]
    figures += figures_of(report, "other", model or "")
    config = store.read_config(report.folder) if figures else None
    return Headline(
        status=manifest.status,
        verdict=manifest.verdict_title or manifest.verdict or _progress(manifest),
        started=manifest.started,
        overrides=manifest.overrides,
        commit=git.get("commit"),
        dirty=git.get("dirty"),
        gate_failed=bool(manifest.failed_gates),
        is_skipped=report.is_job and job_status(report, manifest.status) == "skipped",
        has_page=(report.folder / "index.html").is_file(),
        model=model,
        figures=figures,
        samples={
            it.stage: origins.samples_of(report, config, it.stage)
            for it in figures
            if it.about in ("quality", "other")
        },
        networks=origins.networks_of(report),
        machine=origins.machine_of(report),
        jobs={
            it.number: _headline(report.jobs[it.number])
            if it.number in report.jobs
            else Headline(status=it.status, verdict=it.reason or "", overrides=it.overrides)
            for it in report.job_records()
        },
    )


def _progress(manifest: Manifest) -> str:
    """What to show in place of the verdict, for a run that has none yet."""
    stage = next(iter(manifest.stages_left), None)
    return manifest.reason or (f"At the stage {stage}." if stage else "")
