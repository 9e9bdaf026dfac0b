"""The run that ends a sweep over runtimes: it scores and times the jobs' files side by side."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from omegaconf import OmegaConf

from pipeline.dag.check import Experiment
from pipeline.dag.settings import Settings
from pipeline.models.runtime_names import RUNTIME_OF_SUFFIX
from pipeline.report.decisions.choice import deployed_files, entry_id
from pipeline.report.decisions.figures import figures_of
from pipeline.report.store.files import CONFIG_FILE, Report

_DEFAULT_RUNTIME = Settings.model_fields["runtime"].default["name"]
_READERS = _DEFAULT_RUNTIME, *RUNTIME_OF_SUFFIX.values()  # each is some format's own runtime


def comparison_config(experiment: Experiment, jobs: Mapping[int, Report]) -> dict[str, Any]:
    """Builds the config from one job's `experiment`: its data, first `evaluate` and `latency`."""
    stages, entries = experiment.stages, []
    for number, job in jobs.items():
        config: Any = OmegaConf.load(job.folder / CONFIG_FILE)
        group: Any = OmegaConf.to_container(config.runtime, resolve=True)
        for model, file in deployed_files(job).items():
            path = job.manifest.inputs[model]["path"] if job.is_given(model) else job.folder / file
            runtime = getattr(stages[model], "runtime", None) or group
            ran = next((it.conditions.get("runtime") for it in figures_of(job, "speed", model)), "")
            if ran in _READERS and ran != runtime["name"]:  # the job's runtime cannot take it
                runtime = {"name": ran}
            options = {"kind": "load_model", "path": str(path), "runtime": runtime}
            # The first is the baseline, and each runtime's first is its own baseline.
            rank = job.is_quantized(model), runtime["name"] != _DEFAULT_RUNTIME
            entries.append((rank, entry_id(number, model), options))
    models = {name: options for _, name, options in sorted(entries, key=lambda it: it[0])}
    # A detector's network needs the module that it was cut from, for its post-processing.
    whole = [job.path_to(model)[0]] if job.results[model].summary.get("cut") else []
    firsts = {it.kind: stage_id for stage_id, it in reversed(stages.items())}
    analyses = {firsts[kind] for kind in ("evaluate", "latency") if kind in firsts}
    kept, made = {*analyses, *whole}, {}
    for stage_id, stage in reversed(stages.items()):
        if stage_id in kept or stage.kind in ("load_data", "load_model"):
            edges = {key: it for key in stage.takes if (it := getattr(stage, key))}
            edges |= {"models": [*whole, *models]} if stage_id in analyses else {}
            kept |= {it for it in edges.values() if isinstance(it, str)}
            made[stage_id] = experiment.config["stages"][stage_id] | edges
    judging = {"limits": None, "fail_on": "never", "profiler": None}  # the jobs did this
    return experiment.config | judging | {"stages": dict(reversed(made.items())) | models}
