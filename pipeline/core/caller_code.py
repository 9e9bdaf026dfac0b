"""Brings code that a notebook or a script defines into the processes of `quantscope.run`.

A config names it as `__main__.NAME`. When the config is checked, the caller pickles each such
object into a temporary folder. Every process of the run, a sweep's jobs included, loads it there.
"""

from __future__ import annotations

import functools
import os
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cloudpickle

from pipeline.core.errors import InputError, describe, did_you_mean

FOLDER_VARIABLE = "QUANTSCOPE_CALLER_CODE"
# Asks the caller to `store` a name. Only the process that the caller started has it.
request: Callable[[str], str | None] | None = None


def store(name: str, folder: Path) -> str | None:
    """Runs in the caller. Returns the reason if the object cannot be stored."""
    names = vars(sys.modules["__main__"])
    if name not in names:
        hint = did_you_mean(name, (key for key in names if not key.startswith("_")))
        return f"your notebook or script defines no '{name}'. {hint}"
    try:
        (folder / name).write_bytes(cloudpickle.dumps(names[name]))
    except Exception as error:
        return (
            f"'{name}', or a global variable that it uses, cannot be copied to the process that "
            f"runs the experiment ({describe(error)}). Create such objects inside the function."
        )
    return None


def stored_file(path: str) -> Path | None:
    """The pickle behind a dotted path. None if the path does not name the caller's code."""
    module, name, *_ = [*path.split("."), ""]
    if module != "__main__" or not (folder := os.environ.get(FOLDER_VARIABLE)):
        return None
    if not (file := Path(folder, name)).is_file():
        fault = request(name) if request else f"'{name}' cannot be reached from this job"
        if fault:
            raise InputError(fault)
    return file


def stored_files() -> list[Path]:
    folder = os.environ.get(FOLDER_VARIABLE)
    return sorted(Path(folder).glob("*")) if folder else []


@functools.cache
def load(file: Path) -> Any:
    return pickle.loads(file.read_bytes())
