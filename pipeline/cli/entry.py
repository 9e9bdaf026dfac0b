"""The first and the last moments of the command's process. It imports little, to be there early."""

from __future__ import annotations

import gc
import importlib
import os
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path
from types import FrameType

from pipeline.core.interruption import INTERRUPTED, has_listened, on_stop_signals
from pipeline.core.redaction import redact

REFUSED_OR_FAILED, GATE_FAILED = 1, 3
NEVER_BEGAN = "Interrupted before the run began. Nothing was written."

_SECONDS_TO_EXIT = 10.0
_TOOLS = ("report", "cache")  # no override is a bare word, so these names are free


def run_command() -> int:
    """Both `quantscope` and `python -m pipeline`."""
    if sys.argv[1:] and sys.argv[1] in _TOOLS:
        return _run_tool(sys.argv[1], sys.argv[2:])
    leave_on_early_signals(f"{NEVER_BEGAN}\n")
    _open_closed_streams()
    sys.excepthook = print_crash

    gc.disable()  # imports leave little garbage, and the search for it is slow
    from pipeline.cli.main import main

    gc.freeze()
    gc.enable()
    status = main()
    on_stop_signals(lambda number, frame: os._exit(status))
    if status == INTERRUPTED:
        exit_soon(status)
    return status


def _run_tool(name: str, arguments: list[str]) -> int:
    command = "python -m pipeline" if Path(sys.argv[0]).name == "__main__.py" else "quantscope"
    tool = importlib.import_module(f"pipeline.{name}.__main__")
    return tool.main(arguments, prog=f"{command} {name}")


def print_crash(kind: type[BaseException], error: BaseException, trace: object) -> None:
    sys.stderr.write(redact("".join(traceback.format_exception(error))))


def exit_soon(status: int) -> None:
    """A thread that a broken-off stage left running would keep the process for ever."""
    deadline = threading.Timer(_SECONDS_TO_EXIT, os._exit, [status])
    deadline.daemon = True
    deadline.start()


def leave_on_early_signals(words: str = "") -> None:
    """A KeyboardInterrupt in the middle of an import would end in a traceback."""

    def leave(number: int, frame: FrameType | None) -> None:
        if not has_listened():  # or else the run is over, and its status on its way
            with suppress(OSError):
                os.write(2, words.encode())
            os._exit(INTERRUPTED)

    on_stop_signals(leave)


def _open_closed_streams() -> None:
    """After `>&-`, the next file to be opened would get all that is printed."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            stream = open(os.devnull, mode)  # noqa: PTH123, SIM115 - for the life of the process
            os.set_inheritable(stream.fileno(), True)
            setattr(sys, name, stream)
