"""Puts a stage's model, files and result into the store, and takes them out again."""

from __future__ import annotations

import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pipeline.cache.entry import Entry
from pipeline.cache.snapshots import read_snapshot, write_snapshot
from pipeline.core import progress
from pipeline.core.results import Result
from pipeline.models.base import Model

_SNAPSHOT = "model.snapshot"
_SAVED = "saved"  # the stage's folder


@dataclass(frozen=True)
class Taken:
    model: Model
    result: Result
    has_files: bool


def fill(draft: Path, made: Model, given: Model, stage_folder: Path) -> None:
    progress.announce("storing in the cache")
    write_snapshot(made, given, draft / _SNAPSHOT)
    if stage_folder.is_dir():
        shutil.copytree(stage_folder, draft / _SAVED, copy_function=shutil.copyfile)


def take(entry: Entry, given: Model, stage_folder: Path | None) -> Taken:
    """The folder, if one is given, gets copies of the saved files. It gets none on a failure."""
    progress.announce("reading from the cache")
    names = [name for name in entry.record.files if name != _SNAPSHOT]
    copies = {n: stage_folder / Path(n).relative_to(_SAVED) for n in names} if stage_folder else {}
    try:
        for name, target in copies.items():
            entry.copy(name, target)
        with entry.open(_SNAPSHOT) as file:
            model = read_snapshot(file, given)
        return Taken(model, Result.model_validate(entry.record.result), bool(copies))
    except BaseException:
        for target in copies.values():
            with suppress(OSError):
                target.unlink()
        raise
