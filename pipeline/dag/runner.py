"""Runs an experiment's stages in order, and stores each result as it comes."""

from __future__ import annotations

import logging
import time
from collections import Counter
from pathlib import Path
from typing import Any

from pipeline.dag.check import Experiment
from pipeline.dag.display import Display
from pipeline.dag.run_log import output_to_log
from pipeline.errors import DeviceAbsentError, describe
from pipeline.report.manifest import Manifest, StageRecord
from pipeline.report.writer import LOG_FILE, RunWriter
from pipeline.results import Finding, Result, Row
from pipeline.stages.base import Context

_LOG = logging.getLogger(__name__)


def run_experiment(experiment: Experiment, folder: Path, overrides: list[str]) -> Manifest:
    """Fill a report folder. A failed stage skips its dependants, and the rest go on."""
    settings = experiment.settings
    writer = RunWriter(folder, settings.name, experiment.config, overrides)
    try:
        with output_to_log(folder / LOG_FILE) as screen:
            # Imported here, so that the config is checked first and warnings reach the log.
            import torch

            from pipeline.models.state import torch_threads

            with torch_threads(settings.threads or torch.get_num_threads()):
                writer.manifest.environment["threads"] = torch.get_num_threads()
                _Run(experiment, writer, Display(screen, list(experiment.stages))).run_all()
    except BaseException:
        for stage_id, stage in experiment.stages.items():
            unfinished = StageRecord(
                kind=stage.kind, status="skipped", reason="the run was interrupted"
            )
            writer.manifest.stages.setdefault(stage_id, unfinished)
        writer.finish(settings.fail_on, interrupted=True)
        raise
    return writer.finish(settings.fail_on)


class _Run:
    def __init__(self, experiment: Experiment, writer: RunWriter, display: Display) -> None:
        self._experiment = experiment
        self._writer = writer
        self._display = display
        self._values: dict[str, Any] = {}
        self._readers_left = Counter(need for needs in experiment.needs.values() for need in needs)

    def run_all(self) -> None:
        for stage_id, stage in self._experiment.stages.items():
            obstacle = self._obstacle(stage_id)
            if obstacle:
                record = StageRecord(kind=stage.kind, status="skipped", reason=obstacle)
            else:
                with self._display.running(stage_id, stage.kind):
                    record = self._run_one(stage_id)
            self._writer.add_stage(stage_id, record)
            self._display.ended(stage_id, record)
            self._readers_left.subtract(self._experiment.needs[stage_id])
            for done in [key for key in self._values if self._readers_left[key] == 0]:
                del self._values[done]

    def _obstacle(self, stage_id: str) -> str | None:
        for need in self._experiment.needs[stage_id]:
            status = self._writer.manifest.stages[need].status
            if status in ("failed", "skipped"):
                return (
                    f"it needs '{need}', which {'failed' if status == 'failed' else 'was skipped'}"
                )
        return None

    def _run_one(self, stage_id: str) -> StageRecord:
        from pipeline.stages.seeding import seed_everything, stage_seed

        experiment, stage = self._experiment, self._experiment.stages[stage_id]
        context = Context(
            stage_id=stage_id,
            written_options=list(experiment.config["stages"][stage_id]),
            folder=self._writer.stage_folder(stage_id),
            seed=experiment.settings.seed,
            device=experiment.settings.device.name,
            values={need: self._values[need] for need in experiment.needs[stage_id]},
            stages=experiment.stages,
        )
        _LOG.info("stage %s (%s)", stage_id, stage.kind)
        seed_everything(stage_seed(experiment.settings.seed, stage_id))
        record, start = StageRecord(kind=stage.kind, status="ok"), time.perf_counter()
        try:
            outcome = stage.run(context)
            self._writer.add_result(stage_id, outcome.result, outcome.inputs)
            self._values[stage_id] = outcome.value
        except DeviceAbsentError as error:
            record.status, record.reason = "skipped", str(error)
            absent = Finding(
                code="device_absent", severity="warning", message=f"{stage_id} was skipped: {error}"
            )
            tables: dict[str, list[Row]] = {name: [] for name in stage.promised_tables}
            empty = Result(kind=stage.kind, tables=tables, findings=[absent])
            self._writer.add_result(stage_id, empty, {})
        except (Exception, SystemExit) as error:  # the user's code may call sys.exit
            _LOG.exception("stage %s failed", stage_id)
            record.status, record.reason = "failed", describe(error)
        record.seconds = time.perf_counter() - start
        return record
