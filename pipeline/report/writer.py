"""Writes a run's report as it goes."""

from __future__ import annotations

import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from pipeline.errors import InputError
from pipeline.report import store, views
from pipeline.report.digest import verdict
from pipeline.report.environment import environment
from pipeline.report.gates import Limits, judge
from pipeline.report.manifest import Manifest, Process, StageRecord
from pipeline.results import Result, to_json_value

LOG_FILE, CONFIG_FILE = "run.log", "config.yaml"
_TABLE_NAME = re.compile(r"\w[\w.-]*")
_INTERPOLATION = re.compile(r"(\\*)\$\{")


class Writer:
    def __init__(
        self, folder: Path, name: str, config: Mapping[str, Any], overrides: list[str]
    ) -> None:
        self.folder = folder
        self.manifest = Manifest(
            name=name, overrides=overrides, environment=environment(), process=Process()
        )
        self._start = time.perf_counter()
        store.write_text(folder / CONFIG_FILE, OmegaConf.to_yaml(_escaped(config)))
        self._write_manifest()

    def _write_manifest(self) -> None:
        store.write_json(self.folder / store.MANIFEST_FILE, self.manifest)

    def _close(self, report: store.Report, failed: bool, interrupted: bool) -> Manifest:
        manifest = report.manifest = self.manifest
        manifest.status = "interrupted" if interrupted else "failed" if failed else "ok"
        manifest.seconds, manifest.process = time.perf_counter() - self._start, None
        manifest.verdict = verdict(report).text
        views.write_pages(report)
        self._write_manifest()  # last, so that a run is complete only once its pages are there
        return manifest


class RunWriter(Writer):
    def expect(self, kinds: Mapping[str, str]) -> None:
        """Note the stages to come, so that a run that dies shows where."""
        self.manifest.stages_left = dict(kinds)
        self._write_manifest()

    def stage_folder(self, stage_id: str) -> Path:
        return self.folder / store.STAGES_FOLDER / stage_id

    def add_result(self, stage_id: str, result: Result, inputs: Mapping[str, Any]) -> None:
        # Validated again, since the user's own analysis may have filled it after making it.
        result = Result(**dict(result))
        for table in result.tables:
            if not _TABLE_NAME.fullmatch(table):
                raise InputError(f"the table name {table!r} cannot name a file")
        store.write_json(self.stage_folder(stage_id) / store.RESULT_FILE, result)
        views.write_tables(self.stage_folder(stage_id), result)
        if inputs:
            self.manifest.inputs[stage_id] = to_json_value(inputs)

    def add_stage(self, stage_id: str, record: StageRecord) -> None:
        self.manifest.stages[stage_id] = record
        self.manifest.stages_left.pop(stage_id, None)
        self._write_manifest()

    def finish(
        self, fail_on: str, interrupted: bool = False, limits: Limits | None = None
    ) -> Manifest:
        for stage_id, kind in list(self.manifest.stages_left.items()):
            left = StageRecord(kind=kind, status="skipped", reason="the run was interrupted")
            self.add_stage(stage_id, left)
        report = store.read_report(self.folder)
        report.manifest = self.manifest
        judge(report, fail_on, limits)
        failed = any(record.status == "failed" for record in self.manifest.stages.values())
        return self._close(report, failed, interrupted)


def _escaped(value: Any) -> Any:
    """A resolved value that holds `${` would be resolved again when the config is rerun."""
    if isinstance(value, Mapping):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    return _INTERPOLATION.sub(r"\1\1\\${", value) if isinstance(value, str) else value
