"""The layout of report directories, and writing and reading their files."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from pipeline.core import redaction
from pipeline.core.configs.limits import require_bounded
from pipeline.core.errors import InputError
from pipeline.core.results import Result, Row
from pipeline.report.store.atomic import write_text
from pipeline.report.store.manifest import SCHEMA, JobRecord, Manifest, StageRecord
from pipeline.report.store.names import is_plain
from pipeline.report.store.versions import abandoned_since

MANIFEST_FILE, RESULT_FILE, CONFIG_FILE = "manifest.json", "result.json", "config.yaml"
STAGES_FOLDER, JOBS_FOLDER = "stages", "jobs"

PROCESS_GONE = "its process was killed or crashed"

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # OmegaConf's takes twenty times as long
_JOB_NUMBER = re.compile(r"0|[1-9][0-9]*")
Stored = TypeVar("Stored", bound=BaseModel)


@dataclass
class Report:
    folder: Path
    manifest: Manifest
    results: dict[str, Result] = field(default_factory=dict)
    jobs: dict[int, Report] = field(default_factory=dict)

    @property
    def is_job(self) -> bool:
        return self.folder.parent.name == JOBS_FOLDER and self.folder.name.isdigit()

    @property
    def title(self) -> str:
        if self.is_job:
            return f"{self.manifest.name} {self.folder.parents[1].name}, job {self.folder.name}"
        return f"{self.manifest.name} {self.folder.name}"

    def rows(self, kind: str, table: str) -> list[Row]:
        """The rows of one table, from every stage of a kind."""
        results = (result for result in self.results.values() if result.kind == kind)
        return [row for result in results for row in result.tables.get(table, [])]


def write_json(path: Path, content: BaseModel) -> None:
    fields = {"schema": SCHEMA, **redaction.redacted(content.model_dump())}
    write_text(path, json.dumps(fields, indent=1, allow_nan=False) + "\n")


def without_secrets(content: Stored) -> Stored:
    return content.model_validate(redaction.redacted(content.model_dump()))


def read_config(folder: Path) -> dict[str, Any] | None:
    """None where it is missing or damaged. The figures can be read without it."""
    try:
        config = yaml.load((folder / CONFIG_FILE).read_bytes(), _LOADER)
        require_bounded(config)
    except (OSError, ValueError, yaml.YAMLError):
        return None
    redaction.remember_settings(config)
    return redaction.masked_settings(config) if isinstance(config, dict) else None


def read_manifest(folder: Path) -> Manifest:
    if not (folder / MANIFEST_FILE).is_file():
        if (claimed := abandoned_since(folder)) is None:
            raise InputError(f"{folder} is not a report: it has no {MANIFEST_FILE}")
        started = datetime.fromtimestamp(claimed, UTC).isoformat(timespec="seconds")
        return _as_interrupted(Manifest(name=folder.absolute().parent.name, started=started))
    manifest = _masked(_read_json(folder / MANIFEST_FILE, Manifest), folder)
    _require_plain([*manifest.stages, *manifest.stages_left], folder / MANIFEST_FILE)
    if manifest.status == "running" and manifest.process and manifest.process.is_dead():
        # It may have finished since its manifest was read.
        if _read_json(folder / MANIFEST_FILE, Manifest).status != "running":
            return read_manifest(folder)
        return _as_interrupted(manifest)
    return manifest


def _masked(manifest: Manifest, folder: Path) -> Manifest:
    """A stored report may hold secrets. They are learnt here, before its results are read."""
    read_config(folder)
    runs: list[Manifest | JobRecord] = [manifest, *(manifest.jobs or [])]
    for record in runs:
        redaction.remember_overrides(record.overrides)
        record.overrides = redaction.masked_overrides(record.overrides)
    for stage_id, entry in manifest.inputs.items():
        redaction.remember_settings(entry)
        manifest.inputs[stage_id] = redaction.masked_settings(entry)
    records: list[Manifest | JobRecord | StageRecord] = [*runs, *manifest.stages.values()]
    for told in records:
        told.reason = told.reason and redaction.redact(told.reason)
    manifest.verdict = manifest.verdict and redaction.redact(manifest.verdict)
    return without_secrets(manifest)


def _as_interrupted(manifest: Manifest) -> Manifest:
    manifest.status = "interrupted"
    manifest.reason = manifest.reason or with_place(PROCESS_GONE, manifest)
    manifest.verdict = f"Incomplete: {manifest.reason}."
    return manifest


def with_place(cause: str, manifest: Manifest) -> str:
    """What ended a run, and how far it had come."""
    if manifest.jobs is not None:
        return cause
    if manifest.stages_left:
        return f"{cause} at stage '{next(iter(manifest.stages_left))}'"
    return f"{cause} {'after its last' if manifest.stages else 'before its first'} stage"


def read_report(folder: Path) -> Report:
    report = Report(folder.absolute(), read_manifest(folder))
    for stage_id, record in report.manifest.stages.items():
        path = folder / STAGES_FOLDER / stage_id / RESULT_FILE
        if path.is_file() or record.succeeded:
            _require_inside(path.parent, folder)
            report.results[stage_id] = result = read_result(path)
            _require_plain((f"{table}.csv" for table in result.tables), path)
    numbers = (path.parent.name for path in folder.glob(f"{JOBS_FOLDER}/*/{MANIFEST_FILE}"))
    for number in sorted(int(name) for name in numbers if _JOB_NUMBER.fullmatch(name)):
        _require_inside(folder / JOBS_FOLDER / str(number), folder)
        report.jobs[number] = read_job(folder / JOBS_FOLDER / str(number), report.manifest.name)
    return report


def read_result(path: Path) -> Result:
    return _read_json(path, Result)


def read_job(folder: Path, name: str) -> Report:
    """A node that went down may leave a damaged job, which must not hide the others."""
    try:
        return read_report(folder)
    except InputError as error:
        return Report(folder.absolute(), Manifest(name=name, status="failed", reason=str(error)))


def _require_plain(names: Iterable[str], source: Path) -> None:
    """A report may have come by mail, and `render` writes files under the names in it."""
    for name in names:
        if not is_plain(name):
            raise InputError(f"{source} is damaged: {name!r} cannot name a file in the report")


def _require_inside(part: Path, folder: Path) -> None:
    if Path(os.path.realpath(part)) != Path(os.path.realpath(folder)) / part.relative_to(folder):
        raise InputError(f"{part} is reached through a link. Put the folder itself in its place.")


def _read_json(path: Path, content_type: type[Stored]) -> Stored:
    try:
        fields: Any = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"cannot read {path}: {error}") from error
    schema = fields.pop("schema", None) if isinstance(fields, dict) else None
    if isinstance(schema, int) and schema > SCHEMA:
        raise InputError(
            f"{path} has format {schema}, and this quantscope reads up to {SCHEMA}. Upgrade it."
        )
    try:
        return content_type.model_validate(redaction.redacted(fields))
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(
            f"{path} is damaged: {'.'.join(map(str, fault['loc']))}: {fault['msg']}"
        ) from error
