"""The layout of report directories, and writing and reading their files."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from pipeline.core import redaction
from pipeline.core.configs.limits import require_bounded
from pipeline.core.errors import InputError, describe
from pipeline.core.results import Result, ShownSample
from pipeline.report.store.atomic import write_text
from pipeline.report.store.manifest import SCHEMA, JobRecord, Manifest, StageRecord
from pipeline.report.store.migration import migrate_manifest, migrate_result
from pipeline.report.store.names import is_plain
from pipeline.report.store.report import COMPARISONS_FOLDER as COMPARISONS_FOLDER
from pipeline.report.store.report import JOBS_FOLDER as JOBS_FOLDER
from pipeline.report.store.report import STAGES_FOLDER as STAGES_FOLDER
from pipeline.report.store.report import Report as Report

MANIFEST_FILE, RESULT_FILE, CONFIG_FILE = "manifest.json", "result.json", "config.yaml"
SAMPLES_FILE = "shown_samples.json"
PROCESS_GONE = "its process was killed or crashed"

YAML_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # 20 times as fast as OmegaConf
_JOB_NUMBER = re.compile(r"0|[1-9][0-9]*")
Stored = TypeVar("Stored", bound=BaseModel)


class _Shown(BaseModel):
    samples: list[ShownSample]


def write_result(folder: Path, result: Result) -> None:
    """Writes result.json. Samples of the user's data go into a separate file."""
    if result.shown_samples:
        write_json(folder / SAMPLES_FILE, _Shown(samples=result.shown_samples))
    write_json(folder / RESULT_FILE, result)


def write_json(path: Path, content: BaseModel) -> None:
    fields = {"schema": SCHEMA, **redaction.redacted(content.model_dump())}
    # Indenting takes several times as long, and people read tables in the CSV files anyway.
    indent = None if isinstance(content, Result) and content.tables else 1
    write_text(path, json.dumps(fields, indent=indent, allow_nan=False) + "\n")


def read_config(folder: Path) -> dict[str, Any] | None:
    """The stored config, or None if it is missing or damaged. The figures do not need it."""
    try:
        config = yaml.load((folder / CONFIG_FILE).read_bytes(), YAML_LOADER)
        require_bounded(config)
    except (OSError, ValueError, yaml.YAMLError):
        return None
    redaction.remember_settings(config)
    return redaction.masked_settings(config) if isinstance(config, dict) else None


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST_FILE
    if not path.is_file():
        raise InputError(f"{folder} is not a report: it has no {MANIFEST_FILE}")
    manifest = _read_json(path, Manifest)
    migrate_manifest(manifest, read_config(folder))
    manifest = _masked(manifest)
    _require_plain(manifest.kinds, path)
    if manifest.status == "running" and manifest.process and manifest.process.is_dead():
        has_finished = _read_json(path, Manifest).status != "running"  # in the meantime
        return read_manifest(folder) if has_finished else _as_interrupted(manifest)
    return manifest


def _masked(manifest: Manifest) -> Manifest:
    """Masks any secrets in a manifest, and remembers them so that the results are masked too."""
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
    manifest.verdict_title = manifest.verdict_title and redaction.redact(manifest.verdict_title)
    return Manifest.model_validate(redaction.redacted(manifest.model_dump()))


def _as_interrupted(manifest: Manifest) -> Manifest:
    manifest.status = "interrupted"
    manifest.reason = manifest.reason or with_place(PROCESS_GONE, manifest)
    manifest.verdict = manifest.verdict_title = f"Incomplete: {manifest.reason}."
    return manifest


def with_place(cause: str, manifest: Manifest) -> str:
    """Adds to the cause of a run's end how far the run had got."""
    if manifest.jobs is not None:
        return cause
    if manifest.stages_left:
        return f"{cause} at stage '{next(iter(manifest.stages_left))}'"
    return f"{cause} {'after its last' if manifest.stages else 'before its first'} stage"


def read_report(folder: Path, without: Collection[str] = ()) -> Report:
    """Reads a report with its jobs. `without` names kinds of stage whose results are not needed."""
    report = Report(folder.absolute(), read_manifest(folder))
    for stage, record in report.manifest.stages.items():
        path = folder / STAGES_FOLDER / stage / RESULT_FILE
        if record.kind not in without and (record.succeeded or path.is_file()):
            _require_inside(path.parent, folder)
            with damage_refused(path):
                result = migrate_result(stage, _read_json(path, Result), report.manifest)
            _require_plain((f"{table}.csv" for table in result.tables), path)
            if (shown := path.with_name(SAMPLES_FILE)).is_file():
                result.shown_samples = _read_json(shown, _Shown).samples
            report.results[stage] = result
    for part, runs in (JOBS_FOLDER, report.jobs), (COMPARISONS_FOLDER, report.comparisons):
        numbers = (path.parent.name for path in folder.glob(f"{part}/*/{MANIFEST_FILE}"))
        for number in sorted(int(name) for name in numbers if _JOB_NUMBER.fullmatch(name)):
            job = folder / part / str(number)
            _require_inside(job, folder)
            runs[number] = read_job(job, report.manifest.name, without)
    return report


def read_job(folder: Path, name: str, without: Collection[str] = ()) -> Report:
    """Reads a job. A damaged one, as after a node failure, reads as failed and hides no others."""
    try:
        return read_report(folder, without)
    except InputError as error:
        return Report(folder.absolute(), Manifest(name=name, status="failed", reason=str(error)))


@contextmanager
def damage_refused(report: object) -> Iterator[None]:
    """Reports a missing or mistyped column as damage. Rows are not validated when loaded."""
    try:
        yield
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{report} is damaged: {describe(error)}") from error


def _require_plain(names: Iterable[str], source: Path) -> None:
    """Refuses names that are paths: a report may be untrusted, and `render` writes to its names."""
    for name in names:
        if not is_plain(name):
            raise InputError(f"{source} is damaged: {name!r} cannot name a file in the report")


def _require_inside(part: Path, folder: Path) -> None:
    if part.resolve() != folder.resolve() / part.relative_to(folder):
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
        place = ".".join(map(str, fault["loc"]))
        raise InputError(f"{path} is damaged: {place}: {fault['msg']}") from error
