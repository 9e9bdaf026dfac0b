"""Runs a sweep's jobs through Hydra's launcher, into one report directory."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from types import FrameType

from hydra._internal.callbacks import Callbacks
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf

from pipeline.cli import launchers
from pipeline.cli.compose import composed, hydra_session, split_overrides, sweep_jobs
from pipeline.cli.config_source import Sources
from pipeline.cli.sweep.job import Job, thread_limits
from pipeline.cli.sweep.job_process import GRACE_SECONDS
from pipeline.core import interruption, scratch
from pipeline.core.errors import CannotWriteError, describe, lack_of_room
from pipeline.core.processes.parent import stop_jobs
from pipeline.core.redaction import masked_overrides
from pipeline.dag.check import ConfigError
from pipeline.report.decisions.choice import NAMING_KEYS, alike_jobs, deployed_files
from pipeline.report.store.files import JOBS_FOLDER, read_report
from pipeline.report.store.manifest import Manifest, swept_keys
from pipeline.report.writing.sweep_writer import SweepWriter

# Passed through the environment, since a path may hold characters that an override cannot.
_FOLDER_VARIABLE = "QUANTSCOPE_SWEEP_FOLDER"
_HYDRA_WRITES_NOTHING_ELSE = (
    f"hydra.sweep.dir=${{oc.env:{_FOLDER_VARIABLE}}}",
    f"hydra.sweep.subdir={JOBS_FOLDER}/${{hydra.job.num}}",
    "hydra.output_subdir=null",
    "hydra.job.chdir=false",
    "hydra/job_logging=none",
    "hydra/hydra_logging=none",
)


@dataclass(frozen=True)
class Plan:
    sources: Sources
    task_overrides: list[str]
    hydra_overrides: list[str]
    jobs: list[list[str]]  # each job's overrides
    launcher: DictConfig


def plan_sweep(sources: Sources, overrides: Sequence[str]) -> Plan:
    """How the jobs are to be launched, checked before one starts."""
    with hydra_session(sources, quiet=True):
        for_task, for_hydra = split_overrides(overrides)
        jobs = sweep_jobs(sources, for_task, for_hydra)
        config, _ = composed(sources, [*jobs[0], *for_hydra])
        if problems := list(launchers.problems(config.hydra.launcher)):
            raise ConfigError(problems)
    return Plan(sources, for_task, for_hydra, jobs, config.hydra.launcher)


def run_sweep(plan: Plan, writer: SweepWriter) -> Manifest:
    """Runs the sweep. The report accounts for every job, however the launcher ends."""
    os.environ[_FOLDER_VARIABLE] = str(writer.folder)
    sources, is_on_slurm = plan.sources, launchers.kind(plan.launcher) == "submitit_slurm"

    def stop(number: int, frame: FrameType | None) -> None:
        """Stops the jobs before a launcher hears of it, since joblib would kill them outright."""
        interruption.note(number)
        if is_on_slurm and signal.Signals(number).name == "SIGHUP":  # they outlive the terminal
            interruption.exit_now()
        interruption.on_stop_signals(_cut_wait_short)
        stop_jobs(GRACE_SECONDS)
        raise KeyboardInterrupt

    if writer.fault:
        return writer.finish()
    try:
        with (
            interruption.Interruptible(),
            interruption.handling(stop),
            hydra_session(sources, quiet=True),
        ):
            # Hydra would leave the swept groups out here, and then miss the keys that they bring.
            first = [*plan.jobs[0], *plan.hydra_overrides, *_HYDRA_WRITES_NOTHING_ELSE]
            config, _ = composed(sources, first)
            _launch(plan, config, writer)
    except Exception as error:
        if fault := lack_of_room(error):
            writer.give_up(CannotWriteError(Path(fault.filename or writer.folder), fault))
        else:
            writer.launcher_failed(describe(error))
    except BaseException:
        writer.finish(interrupted=True)
        raise
    return writer.finish()


def _cut_wait_short(number: int, frame: FrameType | None) -> None:
    if not interruption.is_echo():
        raise KeyboardInterrupt


def _launch(plan: Plan, config: DictConfig, writer: SweepWriter) -> None:
    sources = plan.sources
    config.hydra.mode = RunMode.MULTIRUN
    HydraConfig.instance().set_config(config)
    OmegaConf.set_readonly(config.hydra, False)
    launcher = launchers.kind(config.hydra.launcher)
    job = Job(
        sources=sources,
        sweep_folder=writer.folder,
        name=writer.manifest.name,
        working_folder=Path.cwd(),
        import_path=[str(folder) for folder in sys.path],
        shares_screen=launcher != "basic",
        thread_limits=thread_limits() if launcher == "joblib" else None,
        sweeps_runtimes=any(it in NAMING_KEYS for it in swept_keys(writer.manifest.jobs or [])),
    )
    watching: AbstractContextManager[None] = nullcontext()
    if launcher in launchers.SUBMITIT:
        from pipeline.cli.sweep.submitit_jobs import watching_submitit

        watching = watching_submitit(writer)
        config.hydra.launcher.submitit_folder = config.hydra.launcher.submitit_folder  # resolved
    callbacks = Callbacks(config)
    callbacks.on_multirun_start(config=config, config_name=sources.name)
    context = HydraContext(GlobalHydra.instance().config_loader(), callbacks)
    with watching, scratch.folder() as elsewhere:
        # The sweeper saves the whole config here, secrets and all. Jobs compose their own.
        config.hydra.sweep.dir = elsewhere
        sweeper = Plugins.instance().instantiate_sweeper(
            hydra_context=context, task_function=job, config=config
        )
        sweeper.sweep(list(plan.task_overrides))
        # Comparisons use the launcher too, so that they are timed on the jobs' hosts.
        if due := _comparisons(plan, writer.folder):
            parts = {len(plan.jobs) + at: it[1:] for at, it in enumerate(due)}
            task = replace(job, comparisons=parts)
            Plugins.instance().instantiate_launcher(
                hydra_context=context, task_function=task, config=config
            ).launch([it[0] for it in due], initial_job_idx=len(plan.jobs))
    callbacks.on_multirun_end(config=config, config_name=sources.name)


def _comparisons(plan: Plan, folder: Path) -> list[tuple[list[str], int, list[int]]]:
    """Each comparison to run: the overrides of one of its jobs, its number, and its jobs."""
    sweep, due = read_report(folder), []
    unmasked = {tuple(masked_overrides(it)): it for it in plan.jobs}
    for number, records in enumerate(alike_jobs(sweep)):
        if ready := [it for it in records if deployed_files(sweep.jobs.get(it.number))]:
            due.append((unmasked[tuple(ready[0].overrides)], number, [it.number for it in ready]))
    return due
