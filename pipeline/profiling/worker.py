"""The measuring process. It only reads files that its parent has just written."""

from __future__ import annotations

import functools
import gc
import os
import pickle
import threading
import traceback
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from pipeline.core.errors import DeviceAbsentError, InputError, describe
from pipeline.models.base import Model
from pipeline.models.loading import take_over
from pipeline.profiling import journal
from pipeline.profiling.isolation import AbandonedError, CannotHandOverError
from pipeline.profiling.memory.watch import resetting_peaks

_SECONDS_TO_EXIT = 10


def main(folder: str) -> None:
    with suppress(OSError):  # when memory runs out, Linux then ends this process and not the run
        Path("/proc/self/oom_score_adj").write_text("1000")
    journal.open_in(Path(folder))
    try:
        task, files, arguments, settings = pickle.loads(Path(folder, journal.JOB_FILE).read_bytes())
        _apply(settings)
        journal.doing(None)
        loaders = {name: functools.partial(_load, name, path) for name, path in files.items()}
        with resetting_peaks():
            journal.write("returned", task(loaders, *arguments))
    except (CannotHandOverError, DeviceAbsentError) as error:
        journal.write("raised", error)
    except AbandonedError as error:
        journal.write("raised", str(error))
    except InputError as error:
        journal.write("raised", InputError(str(error)))  # a subclass may hold a whole model
    except Exception as error:
        traceback.print_exc()
        journal.write("raised", describe(error))
    # A thread that the model left running must not keep the parent waiting.
    deadline = threading.Timer(_SECONDS_TO_EXIT, os._exit, [0])
    deadline.daemon = True
    deadline.start()
    gc.freeze()  # or else the interpreter takes torch apart, object by object


def _load(name: str, path: Path) -> Model:
    try:
        return take_over(path)
    except Exception as error:
        raise CannotHandOverError(f"{name} cannot be loaded there: {describe(error)}") from None


def _apply(settings: Mapping[str, Any]) -> None:
    for path, value in settings.items():
        *owners, name = path.split(".")
        owner = functools.reduce(getattr, owners, torch.backends)
        if getattr(owner, name) != value:
            setattr(owner, name, value)
