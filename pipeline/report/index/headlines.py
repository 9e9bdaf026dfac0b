"""Each stored version in a few figures, for the index and for `list`."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, Field

from pipeline.core.errors import InputError
from pipeline.report.decisions.readings import (
    MEASURING_KINDS,
    Placement,
    Quality,
    Timing,
    damage_refused,
    model_to_ship,
    readings_of,
)
from pipeline.report.store import atomic, origins, versions
from pipeline.report.store import files as store
from pipeline.report.store.manifest import Manifest
from pipeline.report.views.sweep_table import job_records

MEMO_FILE = ".index.json"
_MEMO_LAYOUT = 3  # raise it whenever a headline is worked out differently
_STAMPED_FILES = (store.MANIFEST_FILE, "index.html")


class Headline(BaseModel):
    """A run, a job or a sweep, with the figures of its model to ship."""

    status: str  # a run's, or `unreadable`
    verdict: str = ""
    started: str = ""
    overrides: list[str] = Field(default_factory=list)
    commit: str | None = None
    dirty: bool | None = None
    gate_failed: bool = False
    has_page: bool = False
    model: str | None = None
    quality: Quality | None = None
    timing: Timing | None = None
    placement: Placement | None = None
    size_bytes: int | None = None
    file_bytes: int | None = None
    networks: list[object] = Field(default_factory=list)
    samples: origins.Samples = Field(default_factory=origins.Samples)
    machine: origins.Machine = Field(default_factory=origins.Machine)
    jobs: dict[int, Headline] = Field(default_factory=dict)

    @property
    def state(self) -> str:
        return "gate failed" if self.status == "ok" and self.gate_failed else self.status

    @property
    def brief_verdict(self) -> str:
        """Without the sentence on the model's figures, which have columns of their own."""
        return self.verdict.rpartition(f". {self.model}: ")[0] or self.verdict


class _Memo(BaseModel):
    """The headlines of runs that are over, so that their results are read only once."""

    layout: int = _MEMO_LAYOUT
    versions: dict[str, tuple[str, Headline]] = Field(default_factory=dict)  # with their stamps


class Shelf:
    """The versions under an output root."""

    def __init__(self, root: Path, afresh: bool = False) -> None:
        self._root = root
        self._memo = _Memo()
        with suppress(OSError, ValueError):
            memo = _Memo.model_validate_json((root / MEMO_FILE).read_bytes())
            self._memo = memo if memo.layout == _MEMO_LAYOUT and not afresh else _Memo()

    def stamps(self) -> dict[str, str]:
        """For each version, oldest first, a text that changes whenever the version does."""
        found = {}
        for experiment in sorted(self._root.glob("[!.]*")):
            with suppress(OSError):  # a file, another user's folder, or one that is being deleted
                for folder in versions.versions(experiment):
                    found[f"{experiment.name}/{folder.name}"] = _stamp(folder)
        return found

    def headlines(self, stamps: dict[str, str]) -> dict[str, Headline]:
        found, known = {}, self._memo.versions
        self._memo = _Memo()
        for name, stamp in stamps.items():
            is_known = name in known and known[name][0] == stamp
            own = found[name] = known[name][1] if is_known else _read(self._root / name)
            # A process dies, and a cluster's job starts or ends, without a change to the stamp.
            statuses = {it.status for it in (own, *own.jobs.values())}
            if statuses <= {"ok", "failed"} or (own.status == "interrupted" and not own.jobs):
                self._memo.versions[name] = stamp, own
        return found

    def remember(self) -> None:
        with suppress(OSError, ValueError):  # it only saves time
            atomic.write_text(self._root / MEMO_FILE, self._memo.model_dump_json(exclude_none=True))


def _stamp(folder: Path) -> str:
    parts = []
    for name in _STAMPED_FILES:
        with suppress(OSError):
            facts = (folder / name).stat()
            parts += [facts.st_ino, facts.st_mtime_ns, facts.st_size]
    return " ".join(map(str, parts))


def _read(folder: Path) -> Headline:
    try:
        with damage_refused(folder):
            return _headline(_measurements(folder, store.read_manifest(folder)))
    except (InputError, OSError) as error:
        # An index may be passed on, and needs no more of a path than the version.
        return Headline(
            status="unreadable", verdict=str(error).replace(f"{folder.parents[1]}/", "")
        )


def _measurements(folder: Path, manifest: Manifest) -> store.Report:
    """The report without its tables of layers, which are most of its size."""
    report = store.Report(folder, manifest)
    kinds = {*MEASURING_KINDS, "load_data"} - {"kernels", "memory"}
    for stage, record in manifest.stages.items():
        if record.kind in kinds:
            _add_result(report, stage)
    if not model_to_ship(report):  # an earlier release's manifest does not say what a stage reads
        for stage, record in manifest.stages.items():
            if record.kind in MEASURING_KINDS:
                _add_result(report, stage)
    if (model := model_to_ship(report)) in manifest.stages:
        _add_result(report, str(model))
    return report


def _add_result(report: store.Report, stage: str) -> None:
    if stage not in report.results and report.manifest.stages[stage].succeeded:
        path = report.folder / store.STAGES_FOLDER / stage / store.RESULT_FILE
        report.results[stage] = store.read_result(path)


def _headline(report: store.Report) -> Headline:
    manifest, git = report.manifest, report.manifest.environment.get("git") or {}
    found = Headline(
        status=manifest.status,
        verdict=manifest.verdict or _progress(manifest),
        started=manifest.started,
        overrides=manifest.overrides,
        commit=git.get("commit"),
        dirty=git.get("dirty"),
        gate_failed=bool(manifest.failed_gates),
        has_page=(report.folder / "index.html").is_file(),
        model=model_to_ship(report),
        networks=origins.networks_of(report),
        machine=origins.machine_of(report),
    )
    if own := readings_of(report).get(found.model or ""):
        real = [timing for timing in own.timings if not timing.simulated]
        found.timing = next((it for it in real if it.speedup is not None), next(iter(real), None))
        found.quality = next(iter(own.qualities), None)
        found.placement = next(iter(own.placements), None)
        found.size_bytes, found.file_bytes = own.size_bytes, own.file_bytes
    if found.quality:
        config = store.read_config(report.folder)
        found.samples = origins.samples_of(report, config, found.quality.stage)
    for job in job_records(report) if manifest.jobs is not None else []:
        folder = report.folder / store.JOBS_FOLDER / str(job.number)
        absent = Headline(status=job.status, verdict=job.reason or "", overrides=job.overrides)
        found.jobs[job.number] = (
            _read(folder) if (folder / store.MANIFEST_FILE).is_file() else absent
        )
    return found


def _progress(manifest: Manifest) -> str:
    """For a run that has not come to a verdict."""
    stage = next(iter(manifest.stages_left), None)
    if manifest.status != "interrupted":
        return manifest.reason or (f"At the stage {stage}." if stage else "")
    return manifest.reason or f"Its process ended{f' in the stage {stage}' if stage else ' early'}."
