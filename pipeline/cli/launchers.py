"""Identifies and checks Hydra's launchers before a sweep starts."""

from __future__ import annotations

import shutil
from collections.abc import Iterator

from omegaconf import DictConfig

SUBMITIT = ("submitit_local", "submitit_slurm")
EXTRAS = {"joblib": "joblib"} | dict.fromkeys(SUBMITIT, "submitit")

_CLASSES = {
    "BasicLauncher": "basic",
    "JoblibLauncher": "joblib",
    "LocalLauncher": "submitit_local",
    "SlurmLauncher": "submitit_slurm",
}


def kind(launcher: DictConfig) -> str:
    """The launcher's usual name, from its class, since the user's own file may have any name."""
    name = str(launcher.get("_target_")).rpartition(".")[2]
    return _CLASSES.get(name, name)


def problems(launcher: DictConfig) -> Iterator[str]:
    if "_target_" not in launcher:
        yield (
            "hydra/launcher: the file names no launcher. Start it with "
            "`defaults: [submitit_slurm]`, or another launcher."
        )
    if kind(launcher) in SUBMITIT:
        for key in ("nodes", "tasks_per_node"):
            if launcher.get(key, 1) != 1:
                yield f"hydra.launcher.{key}: must be 1, or each job would run several times."
    if kind(launcher) == "submitit_slurm" and not shutil.which("sbatch"):
        yield (
            "hydra/launcher: Slurm's sbatch is not on the PATH. Start the sweep on a login node, "
            "or use hydra/launcher=joblib."
        )


def hides_gpus(launcher: DictConfig) -> bool:
    """submitit sets CUDA_VISIBLE_DEVICES for its local jobs, by default to none."""
    return kind(launcher) == "submitit_local" and not launcher.get("gpus_per_node")
