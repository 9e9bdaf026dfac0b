"""Starting a Python process, stopping processes, and describing how a process ended."""

from __future__ import annotations

import json
import signal
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import psutil

WATCHDOG_VARIABLE = "QUANTSCOPE_WATCHDOG"  # the id of the process that cleans up after this run

_START = (
    "import importlib, json, signal, sys; sys.path[:], arguments = json.loads(sys.argv.pop()); "
    "signal.getsignal(2) is signal.SIG_IGN or signal.signal(2, signal.SIG_DFL); "  # no traceback
    "module, name = sys.argv.pop().split(':'); "
    "getattr(importlib.import_module(module), name)(*arguments)"
)
_KILL_SECONDS, _POLL_SECONDS = 10.0, 0.005


def python_command(function: Callable[..., object], *arguments: Any) -> list[str]:
    """Calls `function` in a new interpreter that has this one's import path."""
    terms = json.dumps([[str(path) for path in sys.path], arguments])
    return [sys.executable, "-c", _START, f"{function.__module__}:{function.__name__}", terms]


def how_it_ended(status: int) -> str:
    """The end of a sentence about a process. A negative status is a signal's number."""
    if status >= 0:
        return f"ended with status {status}"
    name = next((each.name for each in signal.Signals if each == -status), f"signal {-status}")
    hint = ", as happens when memory runs out" if name == "SIGKILL" else ""
    return f"was killed by {name}{hint}"


def stop_families(pids: Iterable[int], grace_seconds: float) -> None:
    """Ask processes to end, then kill what is left of them and of those that they started."""
    asked, descendants = [], []
    for pid in pids:
        with suppress(psutil.Error):
            asked.append(psutil.Process(pid))
            descendants += asked[-1].children(recursive=True)
    try:
        stop(asked, grace_seconds)
    finally:
        stop(descendants, 0)


def stop(processes: Iterable[psutil.Process], grace_seconds: float) -> None:
    """Ask processes to end, and kill those that have not in time."""
    asked = list(processes)
    try:
        if grace_seconds:
            _signal_and_wait(asked, "terminate", grace_seconds)
    finally:
        _signal_and_wait(asked, "kill", _KILL_SECONDS)


def _signal_and_wait(processes: list[psutil.Process], method: str, seconds: float) -> None:
    for process in processes:
        with suppress(psutil.Error):  # go on if one process cannot be signalled
            getattr(process, method)()
    # psutil's wait would consume the exit status, or time out on another parent's zombie.
    deadline = time.monotonic() + seconds
    while any(map(_is_at_work, processes)) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _is_at_work(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
