"""Runs an experiment's stages in order, and stores each result as it comes."""

from __future__ import annotations

import logging
from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pipeline.dag.check import Experiment
from pipeline.dag.display import Display
from pipeline.dag.hardware import runtime_facts
from pipeline.dag.host_lock import PLAIN_RUN_PATIENCE, WAIT_VARIABLE, HostLock, patience
from pipeline.dag.reuse import Reuse
from pipeline.dag.run_log import output_to_log
from pipeline.dag.stage_meter import metered
from pipeline.errors import DeviceAbsentError, describe
from pipeline.report.manifest import Manifest, StageRecord
from pipeline.report.writer import LOG_FILE, RunWriter
from pipeline.results import Finding, Result, Row
from pipeline.stages.base import Context

_LOG = logging.getLogger(__name__)


@dataclass(frozen=True)
class Seat:
    """How a run shares its host and its screen with others."""

    lock: HostLock
    label: str = ""  # starts each of its lines, where several runs write to one screen
    compute_threads: int | None = None  # its share of the cores, for all but its timings


def run_experiment(
    experiment: Experiment, folder: Path, overrides: list[str], seat: Seat | None = None
) -> Manifest:
    """Fill a report folder. A failed stage skips its dependants, and the rest go on.

    Whoever gives a `seat` ends its last turn on the host.
    """
    if seat is None:
        with closing(HostLock(patience(PLAIN_RUN_PATIENCE))) as lock:
            return run_experiment(experiment, folder, overrides, Seat(lock))
    settings = experiment.settings
    writer = RunWriter(folder, settings.name, experiment.config, overrides)
    writer.manifest.needs = experiment.needs
    try:
        writer.expect({stage_id: stage.kind for stage_id, stage in experiment.stages.items()})
        with output_to_log(folder / LOG_FILE) as screen:
            display = Display(screen, list(experiment.stages), seat.label)
            seat.lock.take(alone=False, say=display.note)
            _Run(experiment, writer, display, seat).run_all()
            seat.lock.take(alone=False, say=display.note)  # to render the report
    except BaseException:
        writer.manifest.waited_seconds = seat.lock.waited_seconds
        writer.finish(settings.fail_on, interrupted=True, limits=settings.limits)
        raise
    writer.manifest.waited_seconds = seat.lock.waited_seconds
    return writer.finish(settings.fail_on, limits=settings.limits)


class _Run:
    def __init__(
        self, experiment: Experiment, writer: RunWriter, display: Display, seat: Seat
    ) -> None:
        self._experiment = experiment
        self._writer = writer
        self._display = display
        self._seat = seat
        self._reuse = Reuse(experiment, display.note)
        self._values: dict[str, Any] = {}
        self._readers_left = Counter(need for needs in experiment.needs.values() for need in needs)

    def run_all(self) -> None:
        # Imported here, so that the config is checked first and warnings reach the log.
        import torch

        from pipeline.models.state import torch_threads

        chosen = self._experiment.settings.threads
        all_threads = chosen or torch.get_num_threads()
        share = chosen or min(self._seat.compute_threads or all_threads, all_threads)
        self._writer.manifest.environment |= runtime_facts(share)
        for stage_id, stage in self._experiment.stages.items():
            obstacle = self._obstacle(stage_id)
            if obstacle:
                record = StageRecord(kind=stage.kind, status="skipped", reason=obstacle)
            else:
                with torch_threads(all_threads if stage.measures_time else share):
                    record = self._run_in_turn(stage_id)
            self._writer.add_stage(stage_id, record)
            self._display.ended(stage_id, record)
            self._readers_left.subtract(self._experiment.needs[stage_id])
            for done in [key for key in self._values if self._readers_left[key] == 0]:
                del self._values[done]

    def _run_in_turn(self, stage_id: str) -> StageRecord:
        stage = self._experiment.stages[stage_id]
        waited = self._seat.lock.take(stage.measures_time, self._display.note)
        record = StageRecord(kind=stage.kind, status="ok", waited_seconds=waited, started=_now())
        with self._display.running(stage_id, stage.kind):
            self._run_one(stage_id, record)
        record.ended = _now()
        return record

    def _obstacle(self, stage_id: str) -> str | None:
        for need in self._experiment.needs[stage_id]:
            status = self._writer.manifest.stages[need].status
            if status in ("failed", "skipped"):
                return (
                    f"it needs '{need}', which {'failed' if status == 'failed' else 'was skipped'}"
                )
        return None

    def _run_one(self, stage_id: str, record: StageRecord) -> None:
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
        company = self._seat.lock.company() if stage.measures_time else None
        try:
            with metered(record, context, experiment.profiler):
                outcome = self._reuse.outcome(context, record)
            if company is not None:
                company |= self._seat.lock.company() or set()
                record.alone = not company
            if company:
                outcome.result.findings.append(_shared_host(stage_id, company))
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


def _shared_host(stage_id: str, company: set[int]) -> Finding:
    return Finding(
        code="shared_host",
        severity="warning",
        message=f"{stage_id} timed while another run worked on this host "
        f"(process {', '.join(map(str, sorted(company)))})",
        advice=f"Time it again when that run is over, or let both wait with {WAIT_VARIABLE}=inf.",
    )


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")
