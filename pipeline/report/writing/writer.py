"""Writes a run's report as it goes."""

from __future__ import annotations

import re
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from pipeline.core import redaction
from pipeline.core.errors import ReportError, describe
from pipeline.core.limits import Limits
from pipeline.core.results import Result, to_json_value
from pipeline.report.decisions.candidates import decide
from pipeline.report.decisions.gates import judge
from pipeline.report.store import atomic, disk_space, names
from pipeline.report.store import files as store
from pipeline.report.store.environment import environment, plain_variables
from pipeline.report.store.manifest import Manifest, Process, StageRecord
from pipeline.report.views import render as views
from pipeline.report.views.digest import record_verdict
from pipeline.report.writing import recovery

LOG_FILE = "run.log"
_INTERPOLATION = re.compile(r"(\\*)\$\{")


class Interpolation(str):
    """A value of a config that is stored as it was written, for the rerun to resolve."""


class Writer:
    def __init__(
        self, folder: Path, name: str, config: Mapping[str, Any], overrides: list[str]
    ) -> None:
        self.folder = folder
        redaction.remember_settings(config)
        redaction.remember_overrides(overrides)
        stored = OmegaConf.to_yaml(redaction.masked_settings(redaction.mapped(config, _escaped)))
        self.manifest = Manifest(
            name=name,
            overrides=redaction.masked_overrides(overrides),
            environment=environment() | plain_variables(stored),
            process=Process(),
        )
        self.fault: ReportError | None = None  # why the report is incomplete
        self._start = time.perf_counter()
        atomic.write_text(folder / store.CONFIG_FILE, stored)
        self._write_manifest()
        disk_space.reserve(folder)

    def note_command(self, words: Sequence[str]) -> None:
        self.manifest.command = list(words)
        self._write_manifest()

    def give_up(self, fault: ReportError) -> None:
        """Records an error that ends the run. Only the first is kept, as it causes the others."""
        if self.fault is None:
            self.fault, self.manifest.reason = fault, str(fault)

    def _write_manifest(self) -> None:
        store.write_json(self.folder / store.MANIFEST_FILE, self.manifest)

    def _close(self, conclude: Callable[[store.Report], bool], interrupted: bool) -> Manifest:
        """`conclude` completes the manifest, and says whether a part of the run failed.

        Whatever goes wrong here becomes the writer's `fault`, and the run ends all the same.
        """
        manifest = self.manifest
        disk_space.release(self.folder)
        report = store.Report(self.folder.absolute(), manifest)
        try:
            self._write_manifest()
            report = store.read_report(self.folder)
            report.manifest = manifest
            self._settle(conclude(report), interrupted)
            manifest.candidates = decide(report)
            record_verdict(report)
            if self.fault is None:  # the pages must not take the manifest's space
                disk_space.reserve(self.folder)
            try:
                views.write_pages(report)
            finally:
                disk_space.release(self.folder)
            self._write_manifest()  # last, so that a run is complete only once its pages are there
        except Exception as error:
            self._give_up_over(error)
            self._settle(True, interrupted)
            self._salvage(report)
        return manifest

    def _settle(self, failed: bool, interrupted: bool) -> None:
        manifest, failed = self.manifest, failed or bool(self.manifest.reason)
        manifest.status = "interrupted" if interrupted else "failed" if failed else "ok"
        manifest.seconds, manifest.process = time.perf_counter() - self._start, None

    def _salvage(self, report: store.Report) -> None:
        recovery.discard_pages(self.folder)
        self.manifest.verdict = self.manifest.verdict_title = f"Incomplete: {self.fault}"
        # If not even this fits, the stored manifest names a dead process, and reads as interrupted.
        with suppress(Exception):
            self._write_manifest()
            views.write_pages(report)

    def _give_up_over(self, error: Exception) -> None:
        if isinstance(error, ReportError):
            self.give_up(error)
            return
        path = self.folder / LOG_FILE
        with suppress(OSError), path.open("a", encoding="utf-8", errors="replace") as log:
            log.write(redaction.redact("".join(traceback.format_exception(error))))
        remedy = f"{LOG_FILE} has the traceback, and `quantscope report render` tries again"
        self.give_up(ReportError(f"the report could not be drawn: {describe(error)}. {remedy}."))


class RunWriter(Writer):
    def expect(self, kinds: Mapping[str, str]) -> None:
        """Records the stages to come, so that a run that dies shows where it stopped."""
        self.manifest.stages_left = dict(kinds)
        self._write_manifest()

    def stage_folder(self, stage_id: str) -> Path:
        return self.folder / store.STAGES_FOLDER / stage_id

    def add_result(self, stage_id: str, result: Result, inputs: Mapping[str, Any]) -> None:
        # Validated again, since the user's own analysis may have filled it after making it.
        result = Result(**dict(result))
        folder = self.stage_folder(stage_id)
        names.require_table_names(result.tables)
        names.require_distinct(result.tables, self.folder)
        store.write_result(folder, result)
        tables = redaction.redacted(result.tables)
        views.write_tables(folder, result.model_copy(update={"tables": tables}))
        if inputs:
            self.manifest.inputs[stage_id] = redaction.masked_settings(to_json_value(inputs))

    def add_stage(self, stage_id: str, record: StageRecord) -> None:
        if record.status == "failed":
            recovery.discard_unfinished(self.stage_folder(stage_id))
        self.manifest.stages[stage_id] = record
        self.manifest.stages_left.pop(stage_id, None)
        self._write_manifest()

    def finish(
        self, fail_on: str, interrupted: bool = False, limits: Limits | None = None
    ) -> Manifest:
        def conclude(report: store.Report) -> bool:
            judge(report, fail_on, limits)
            return any(record.status == "failed" for record in self.manifest.stages.values())

        why = "the run was interrupted" if interrupted else "the run ended before it"
        recovery.end_stages(self.folder, self.manifest, None, why)
        return self._close(conclude, interrupted)


def _escaped(place: redaction.Place, value: Any) -> Any:
    """Escapes `${` in a resolved value, which a rerun of the config would resolve again."""
    if isinstance(value, Interpolation):
        return str(value)
    return _INTERPOLATION.sub(r"\1\1\\${", value) if isinstance(value, str) else value
