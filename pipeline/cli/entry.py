"""Sets up the command's process, before anything slow is imported."""

from __future__ import annotations

import gc
import importlib
import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path

import pipeline
from pipeline.cli.exits import NEVER_BEGAN, exit_soon, exit_without_tracebacks
from pipeline.core.interruption import INTERRUPTED, on_stop_signals

_TOOLS = (
    "report",
    "cache",
)  # an override always has a `=`, or starts with `~`, so these cannot clash


def run_command() -> int:
    """The entry point of both `quantscope` and `python -m pipeline`."""
    if sys.argv[1:] and sys.argv[1] in _TOOLS:
        command = "python -m pipeline" if Path(sys.argv[0]).name == "__main__.py" else "quantscope"
        tool = importlib.import_module(f"pipeline.{sys.argv[1]}.__main__")
        return tool.main(sys.argv[2:], prog=f"{command} {sys.argv[1]}")
    exit_without_tracebacks(f"{NEVER_BEGAN}\n")
    _open_closed_streams()
    add_current_directory()

    gc.disable()  # imports leave little garbage, and the search for it is slow
    from pipeline.cli.main import main

    gc.freeze()
    gc.enable()
    status = main()
    on_stop_signals(lambda number, frame: os._exit(status))
    if status == INTERRUPTED:
        exit_soon(status)
    gc.freeze()  # otherwise the exit is slow, since it frees torch's objects one by one
    return status


def _open_closed_streams() -> None:
    """After `>&-`, the next file to be opened would take the closed stream's number and output."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            stream = open(os.devnull, mode)  # noqa: PTH123, SIM115 - for the life of the process
            os.set_inheritable(stream.fileno(), True)
            setattr(sys, name, stream)


def add_current_directory() -> None:
    """Lets the user's modules be imported, as `python -m` does and a console script does not."""
    here = str(Path.cwd())
    if "" in sys.path or here in sys.path:
        return
    namesake = getattr(PathFinder.find_spec(pipeline.__name__, [here]), "origin", None)
    if namesake is None or Path(namesake).samefile(pipeline.__file__):
        sys.path.insert(0, here)
        return
    # Our subprocesses inherit this path, and must find this package before the user's.
    sys.path.append(here)
    os.environ["PYTHONSAFEPATH"] = "1"  # submitit starts its own with `python -m`
    print(
        f"note: {namesake} cannot be imported, since quantscope's package has its name.",
        file=sys.stderr,
    )
