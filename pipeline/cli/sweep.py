"""Runs a sweep's jobs through Hydra's launcher, into one report directory."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from hydra._internal.callbacks import Callbacks
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf

from pipeline.cli import launchers
from pipeline.cli.compose import Sources, composed, hydra_session
from pipeline.cli.job import Job, thread_limits
from pipeline.cli.stopping import stopping_jobs_on_signals
from pipeline.cli.sweep_plan import Plan
from pipeline.core import scratch
from pipeline.core.errors import CannotWriteError, describe, lack_of_room
from pipeline.report.store.files import JOBS_FOLDER
from pipeline.report.store.manifest import Manifest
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


def run_sweep(sources: Sources, plan: Plan, writer: SweepWriter) -> Manifest:
    """However the launcher ends, the report accounts for every job."""
    os.environ[_FOLDER_VARIABLE] = str(writer.folder)
    is_on_slurm = launchers.kind(plan.launcher) == "submitit_slurm"
    if writer.fault:
        return writer.finish()
    try:
        with stopping_jobs_on_signals(is_on_slurm), hydra_session(sources, quiet=True):
            # Hydra would leave the swept groups out here, and then miss the keys that they bring.
            first = [*plan.jobs[0], *plan.hydra_overrides, *_HYDRA_WRITES_NOTHING_ELSE]
            config, _ = composed(sources, first)
            _launch(sources, config, plan.task_overrides, writer)
    except Exception as error:
        if fault := lack_of_room(error):
            writer.give_up(CannotWriteError(Path(fault.filename or writer.folder), fault))
        else:
            writer.launcher_failed(describe(error))
    except BaseException:
        writer.finish(interrupted=True)
        raise
    return writer.finish()


def _launch(
    sources: Sources, config: DictConfig, overrides: Sequence[str], writer: SweepWriter
) -> None:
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
    )
    watching: AbstractContextManager[None] = nullcontext()
    if launcher in launchers.SUBMITIT:
        from pipeline.cli.submitted import watching_submitit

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
        sweeper.sweep(list(overrides))
    callbacks.on_multirun_end(config=config, config_name=sources.name)
