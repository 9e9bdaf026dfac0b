"""The files that an analysis writes on request: TensorBoard histograms and dumped tensors."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from urllib.parse import quote

import numpy as np
from safetensors.torch import save_file
from torch import Tensor

from pipeline.analysis.ranges.tallies import Tally
from pipeline.core import plugins
from pipeline.core.errors import InputError, with_home
from pipeline.core.results import Row

_COMPARISON_BINS = 64


class Board:
    """Histograms under `tensorboard/`, with a run for each model."""

    def __init__(self, folder: str | Path | None) -> None:
        plugins.require_module("tensorboard.summary")
        self._folder = _made(
            folder, "tensorboard", "tensorboard", "*/events.out.tfevents.*.quantscope"
        )
        self._runs: dict[str, dict[str, Row]] = defaultdict(dict)

    def add(self, model: str, tag: str, figures: Row) -> None:
        if figures.get("histogram"):
            self._runs[model][tag] = figures

    def add_comparison(self, name: str, sides: Mapping[str, Tensor]) -> None:
        """`sides` holds the reference's tensor and then the candidate's, by model."""
        (first, reference), (second, candidate) = sides.items()
        # How a reference is folded depends on its candidate, so both go into the candidate's run.
        tensors = {first: reference, second: candidate, "error": candidate - reference}
        for side, tensor in tensors.items():
            if tensor.numel():
                tally = Tally()
                tally.add(tensor)
                tally.count(tensor, _COMPARISON_BINS)
                self.add(second, f"{name}/{side}", tally.figures()[0])

    def write(self) -> None:
        from torch.utils.tensorboard import SummaryWriter

        for model, histograms in self._runs.items():
            run = self._folder / _file_name(model)
            with SummaryWriter(str(run), filename_suffix=".quantscope") as writer:
                for tag, row in histograms.items():
                    counts, count, mean = row["histogram"], row["count"], row["mean"]
                    edges = np.linspace(
                        row["histogram_low"], row["histogram_high"], len(counts) + 1
                    )
                    writer.add_histogram_raw(
                        tag,
                        min=row["min"],
                        max=row["max"],
                        num=count,
                        sum=mean * count,
                        sum_squares=(row["var"] + mean * mean) * count,
                        bucket_limits=edges.tolist(),
                        bucket_counts=[0, *counts],
                        global_step=0,
                    )


class Dump:
    """Writes one model's tensors under `tensors/`, a file for each batch to keep memory low."""

    def __init__(self, folder: Path) -> None:
        self._folder = made_folder(folder)

    def write(self, batch: int | None, tensors: Mapping[str, Tensor]) -> None:
        """Writes one batch's tensors, or the weights if `batch` is None."""
        name = "weights" if batch is None else f"batch-{batch:05d}"
        if tensors:
            # safetensors refuses two names for one piece of memory.
            own = {key: tensor.contiguous().clone() for key, tensor in tensors.items()}
            save_file(own, self._folder / f"{name}.safetensors")


def dumps(folder: str | Path | None, models: Iterable[str]) -> dict[str, Dump]:
    root = _made(folder, "tensors", "dump", "*/*.safetensors")
    return {model: Dump(root / _file_name(model)) for model in models}


def _made(folder: str | Path | None, name: str, option: str, own_files: str) -> Path:
    if folder is None:
        raise InputError(f"`{option}` writes files, so it needs `folder`")
    made = made_folder(Path(folder) / name)
    if any(made.glob(own_files)):
        raise InputError(
            f"{made} holds the files of an earlier `{option}`, which would mix with the new ones. "
            "Give another `folder`, or remove them."
        )
    return made


def made_folder(path: Path) -> Path:
    path = with_home(path)
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot write to {path}: {error.strerror}") from error
    return path


def _file_name(model: str) -> str:
    return quote(model, safe="# ") if model.strip(".") else f"model{model}_"
