"""Runs a sweep's jobs through Hydra's launcher, into one report directory."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from pipeline.cli.compose import HYDRA_VERSION, Sources, experiment_of
from pipeline.cli.config_source import reading_configs
from pipeline.dag.runner import run_experiment
from pipeline.errors import InputError
from pipeline.report.manifest import Manifest
from pipeline.report.store import JOBS_FOLDER
from pipeline.report.writer import SweepWriter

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


def run_sweep(sources: Sources, overrides: Sequence[str], writer: SweepWriter) -> Manifest:
    folder = writer.folder

    def job(config: DictConfig) -> None:
        details = HydraConfig.get()
        own = list(details.overrides.task)
        print(f"Job {details.job.num}: {' '.join(own)}", file=sys.stderr, flush=True)
        try:
            experiment = experiment_of(config, own, sources)
        except InputError as error:  # a file that went missing since the sweep was checked
            print(f"error: {error}", file=sys.stderr)
            return
        run_experiment(experiment, folder / JOBS_FOLDER / str(details.job.num), own)

    os.environ[_FOLDER_VARIABLE] = str(folder)
    try:
        call_hydra(sources, ["--multirun"], [*overrides, *_HYDRA_WRITES_NOTHING_ELSE], job)
    except KeyboardInterrupt:
        writer.finish(interrupted=True)
        raise
    except SystemExit:  # Hydra has printed why. The jobs that it lost show in the summary.
        pass
    return writer.finish()


def call_hydra(
    sources: Sources,
    flags: Sequence[str],
    overrides: Sequence[str],
    task: Callable[[DictConfig], None],
) -> None:
    """Hydra's own entry point, for its launchers and its --help, --cfg and --info."""
    own_arguments, sys.argv = sys.argv, [sys.argv[0], *overrides, sources.search_path, *flags]
    try:
        with reading_configs(sources.own_folders):
            hydra.main(str(sources.root), sources.name, version_base=HYDRA_VERSION)(task)()
    finally:
        sys.argv = own_arguments
