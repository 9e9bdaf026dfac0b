"""Runs an experiment's stages in order, and stores each result as it comes."""

from __future__ import annotations

import logging
from collections import Counter
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pipeline.core import interruption
from pipeline.core.errors import (
    DeviceAbsentError,
    NoLayersError,
    ReportError,
    UnfitRuntimeError,
    describe,
    lack_of_room,
)
from pipeline.core.interruption import Interruptible
from pipeline.core.results import Finding, Result, Row, Severity
from pipeline.dag.check import Experiment
from pipeline.dag.display import Display
from pipeline.dag.hardware import runtime_facts
from pipeline.dag.host_lock import PLAIN_RUN_PATIENCE, WAIT_VARIABLE, HostLock, patience
from pipeline.dag.libraries import import_libraries
from pipeline.dag.output import RunLog, output_to_log
from pipeline.dag.reuse import Reuse
from pipeline.dag.shared_passes import SharedPasses
from pipeline.dag.stage_meter import metered
from pipeline.profiling.memory.heap import release_memory
from pipeline.report.store import disk_space
from pipeline.report.store.environment import versions_of
from pipeline.report.store.files import with_place
from pipeline.report.store.manifest import Manifest, StageRecord
from pipeline.report.writing.writer import LOG_FILE, RunWriter
from pipeline.stages.base import Context
from pipeline.stages.making import Maker

_LOG = logging.getLogger(__name__)
# The errors that skip a stage, with the finding that each leaves.
_Skips = dict[type[Exception], tuple[str, Severity]]
_SKIPS: _Skips = {
    DeviceAbsentError: ("device_absent", "warning"),
    NoLayersError: ("layers_not_read", "info"),
}
_AMONG_RUNTIMES: _Skips = {UnfitRuntimeError: ("not_measured", "info")}


@dataclass(frozen=True)
class HostShare:
    """How a run shares its host and its screen with others."""

    lock: HostLock
    label: str = ""  # starts each of its lines, where several runs write to one screen
    compute_threads: int | None = None  # its share of the cores. Timings use all of them
    among_runtimes: bool = False  # other jobs run the same experiment on other runtimes


def run_experiment(
    experiment: Experiment, folder: Path, overrides: list[str], host: HostShare | None = None
) -> Manifest:
    """Fill a report folder. A failed stage skips its dependants, and the rest go on.

    Raises a ReportError, with the report closed as far as can be, if it could not be written.
    """
    writer = RunWriter(folder, experiment.settings.name, experiment.stored_config, overrides)
    manifest = run_stages(experiment, writer, host)
    if writer.fault:
        raise writer.fault
    return manifest


def run_stages(
    experiment: Experiment, writer: RunWriter, host: HostShare | None = None
) -> Manifest:
    """Runs the stages, and always closes the report. A caller that gives `host` closes its lock."""
    if host is None:
        with closing(HostLock(patience(PLAIN_RUN_PATIENCE))) as lock:
            return run_stages(experiment, writer, HostShare(lock))
    settings, manifest = experiment.settings, writer.manifest
    manifest.needs = experiment.needs
    interrupted = False
    try:
        writer.expect({stage_id: stage.kind for stage_id, stage in experiment.stages.items()})
        if writer.fault is None:
            with output_to_log(writer.folder / LOG_FILE) as log:
                _Run(experiment, writer, log, host).run_all()
    except ReportError as error:
        writer.give_up(error)
    except BaseException as error:
        interrupted = isinstance(error, KeyboardInterrupt)
        if not interrupted and (fault := disk_space.shortage(writer.folder, None, error)):
            writer.give_up(fault)
        else:
            cause = interruption.cause() if interrupted else f"{describe(error)} ended it"
            manifest.reason = manifest.reason or with_place(cause, manifest)
            raise
    finally:
        manifest.waited_seconds = host.lock.waited_seconds
        writer.finish(settings.fail_on, interrupted, limits=settings.limits)
    return manifest


class _Run:
    def __init__(
        self, experiment: Experiment, writer: RunWriter, log: RunLog, host: HostShare
    ) -> None:
        self._experiment = experiment
        self._writer = writer
        self._log = log
        self._display = display = Display(log.screen, list(experiment.stages), host.label)
        self._host = host
        self._reuse = Reuse(experiment, display.note)
        self._passes = SharedPasses(experiment, self._context)
        self._values: dict[str, Any] = {}
        self._readers_left = Counter(need for needs in experiment.needs.values() for need in needs)

    def run_all(self) -> None:
        self._take_turn(alone=False)
        _LOG.info("the run starts")
        self._display.starting()
        self._log.require_written()
        # Imported late, so that the config is checked first and warnings reach the log. An
        # exception in the middle of the import can crash torch.
        with Interruptible(unwind=False):
            import_libraries(self._experiment)
            import torch

            from pipeline.models.state import torch_threads

        chosen = self._experiment.settings.threads
        all_threads = chosen or torch.get_num_threads()
        share = chosen or min(self._host.compute_threads or all_threads, all_threads)
        self._writer.manifest.environment |= runtime_facts(share)
        for stage_id, stage in self._experiment.stages.items():
            if self._leaves_out(stage_id):
                continue
            obstacle = self._obstacle(stage_id)
            if obstacle:
                record = StageRecord(kind=stage.kind, status="skipped", reason=obstacle)
                if gates := stage.unchecked_goals(stage_id, obstacle):
                    self._writer.add_result(stage_id, Result(kind=stage.kind, gates=gates), {})
            else:
                with torch_threads(all_threads if stage.measures_time else share):
                    record = self._run_in_turn(stage_id)
            self._log.scrub()
            self._writer.add_stage(stage_id, record)
            self._display.ended(stage_id, record, self._values.get(stage_id))
            if self._writer.fault:
                return
            self._log.require_written()
            self._readers_left.subtract(self._experiment.needs[stage_id])
            for done in [key for key in self._values if self._readers_left[key] == 0]:
                del self._values[done]
            release_memory()
        self._take_turn(alone=False)  # to render the report
        self._share_weights()

    def _share_weights(self) -> None:
        from pipeline.models.shared_weights import share_weights

        folders = [
            self._writer.stage_folder(stage_id)
            for stage_id, record in self._writer.manifest.stages.items()
            if record.succeeded and isinstance(self._experiment.stages[stage_id], Maker)
        ]
        with suppress(OSError):  # the files stay whole
            share_weights(folders)

    def _take_turn(self, alone: bool) -> float:
        with Interruptible():
            return self._host.lock.take(alone, self._display.note)

    def _run_in_turn(self, stage_id: str) -> StageRecord:
        stage = self._experiment.stages[stage_id]
        waited = self._take_turn(stage.measures_time)
        record = StageRecord(kind=stage.kind, status="ok", waited_seconds=waited, started=_now())
        is_measured = stage.measures_time or self._experiment.profiler is not None
        with self._display.running(stage_id, stage.kind, is_measured):
            self._run_one(stage_id, record)
        record.ended = _now()
        record.seconds = record.seconds and record.seconds + self._passes.seconds[stage_id]
        return record

    def _leaves_out(self, stage_id: str) -> bool:
        """Drops a stage that does not apply, as if the config had never listed it."""
        manifest, needs = self._writer.manifest, self._experiment.needs[stage_id]
        if manifest.stages.keys() >= set(needs) and (
            self._obstacle(stage_id)
            or not self._experiment.stages[stage_id].is_needless(self._context(stage_id))
        ):
            return False
        self._display.note(
            f"{stage_id} is left out, since it does not apply to this model or recipe"
        )
        self._readers_left.subtract(needs)
        del manifest.stages_left[stage_id]
        manifest.needs = {key: it for key, it in manifest.needs.items() if key != stage_id}
        return True

    def _obstacle(self, stage_id: str) -> str | None:
        for need in self._experiment.needs[stage_id]:
            status = self._writer.manifest.stages[need].status
            if status in ("failed", "skipped"):
                return (
                    f"it needs '{need}', which {'failed' if status == 'failed' else 'was skipped'}"
                )
        return None

    def _context(self, stage_id: str) -> Context:
        from pipeline.models.cut.pairing import with_networks

        experiment = self._experiment
        values = {n: self._values[n] for n in experiment.needs[stage_id] if n in self._values}
        return Context(
            stage_id=stage_id,
            written_options=list(experiment.config["stages"][stage_id]),
            folder=self._writer.stage_folder(stage_id),
            seed=experiment.settings.seed,
            device=experiment.settings.device.name,
            runtime=experiment.settings.runtime,
            values=with_networks(values),
            stages=experiment.stages,
            shared=self._passes.outcome,
        )

    def _run_one(self, stage_id: str, record: StageRecord) -> None:
        from pipeline.stages.seeding import seed_everything, stage_seed

        experiment, stage = self._experiment, self._experiment.stages[stage_id]
        context = self._context(stage_id)
        _LOG.info("stage %s (%s)", stage_id, stage.kind)
        self._log.require_written()
        seed_everything(stage_seed(experiment.settings.seed, stage_id))
        company = self._host.lock.company() if stage.measures_time else None
        skips = _SKIPS | (_AMONG_RUNTIMES if self._host.among_runtimes else {})
        try:
            with metered(record, context, experiment.profiler), Interruptible():
                stage.require_runtime(context)
                outcome = self._reuse.outcome(context, record)
            if company is not None:
                company |= self._host.lock.company() or set()
                record.alone = not company
            if company:
                outcome.result.findings.append(_shared_host(stage_id, company))
            self._writer.add_result(stage_id, outcome.result, outcome.inputs)
            self._values[stage_id] = outcome.value
            if runtime := getattr(outcome.value, "runtime", None):  # named after its package
                used = versions_of(runtime, experiment.settings.runtime["name"])
                self._writer.manifest.environment["packages"] |= used
        except tuple(skips) as error:
            record.status, record.reason = "skipped", describe(error)
            code, severity = next(it for kind, it in skips.items() if isinstance(error, kind))
            absent = Finding(
                code=code, severity=severity, message=f"{stage_id} was skipped: {error}"
            )
            tables: dict[str, list[Row]] = {name: [] for name in stage.promised_tables}
            gates = stage.unchecked_goals(stage_id, record.reason)
            empty = Result(kind=stage.kind, tables=tables, findings=[absent], gates=gates)
            self._writer.add_result(stage_id, empty, {})
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # the user's code may call sys.exit
            # Asked first, while the file that filled the disk is still there.
            if fault := disk_space.shortage(self._writer.folder, context.folder, error):
                self._writer.give_up(fault)
            _LOG.exception("stage %s failed", stage_id)
            record.status, record.reason = "failed", str(fault) if fault else _why_failed(error)


def _why_failed(error: BaseException) -> str:
    if lack_of_room(error) is None:
        return describe(error)
    return f"{describe(error)}. The report's disk has room. If TMPDIR is full, set another"


def _shared_host(stage_id: str, company: set[int]) -> Finding:
    return Finding(
        code="shared_host",
        severity="warning",
        message=f"another run was working on this host during the stage {stage_id!r} "
        f"(process {', '.join(map(str, sorted(company)))}), so the times may be too high",
        advice=f"Time it again when that run is over, or let both wait with {WAIT_VARIABLE}=inf.",
    )


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")
