"""Starts the process that cleans up after a killed or stuck run. See `watchdog_process`."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from pipeline.cli import watchdog_process
from pipeline.core import interruption, redaction
from pipeline.core.processes.system import WATCHDOG_VARIABLE, python_command

GRACE_SECONDS = 5.0  # for a stage to end after a signal, and for a process after SIGTERM

_present: Watchdog | None = None


class Watchdog:
    def __init__(self, runs_stages: bool) -> None:
        """Starts it outside the run's process group, so that it survives a kill of the group."""
        group = os.getpgrp() if hasattr(os, "getpgrp") else None
        grace_seconds = GRACE_SECONDS if runs_stages else 2 * GRACE_SECONDS
        self._process = subprocess.Popen(
            python_command(watchdog_process.main, os.getpid(), group, grace_seconds),
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        assert self._process.stdin is not None
        self._undo = ExitStack()
        self._pipe = self._undo.enter_context(self._process.stdin)
        os.environ[WATCHDOG_VARIABLE] = str(self._process.pid)  # marks the programs that we start
        if runs_stages:  # Python writes each signal's number there, even from a native call
            with suppress(AttributeError, OSError, ValueError):  # Windows, or not the main thread
                os.set_blocking(self._pipe.fileno(), False)
                earlier = signal.set_wakeup_fd(self._pipe.fileno(), warn_on_full_buffer=False)
                self._undo.callback(signal.set_wakeup_fd, earlier)

    def watch_report(self, folder: Path | None, name: str = "") -> None:
        """Says which report to close if this process dies. Pass None once the report is closed."""
        for secret in redaction.remembered().items() if folder else ():
            self._tell(secret=secret)  # so that it can remove them from the log
        self._tell(report=folder and [str(folder), name])

    def clean_up(self) -> None:
        """Makes the watchdog clean up now, as if this process had died, and waits for it."""
        self.end(cause=interruption.cause())

    def end(self, **message: Any) -> None:
        self._tell(**message)
        self._undo.close()
        self._process.wait()

    def leave_to_parent(self) -> None:
        """Closes a forked child's copy of the pipe, which would hide the run's death."""
        self._tell(forked=[os.getpid(), time.time()])
        self._undo.close()
        self._process.returncode = 0  # the watchdog is not this process's child

    def _tell(self, **message: Any) -> None:
        with suppress(OSError, ValueError):  # it has ended
            self._pipe.write(json.dumps(message).encode() + b"\n")


@contextmanager
def watched(runs_stages: bool) -> Iterator[Watchdog]:
    """Listens for signals, with a watchdog standing by. A sweep's own process runs no stages."""
    global _present
    with interruption.listening(last_resort=lambda: watchdog.clean_up()):
        watchdog = Watchdog(runs_stages)
        earlier, _present = _present, watchdog
        try:
            yield watchdog
            watchdog.end(dismissed=True)
        finally:
            watchdog.clean_up()
            _present = earlier


def _after_fork_in_child() -> None:
    if _present is not None:
        _present.leave_to_parent()
    _unblock()


if hasattr(os, "register_at_fork"):
    # Otherwise a signal to a newly forked child would reach the watchdog as a signal to the run.
    _block = partial(signal.pthread_sigmask, signal.SIG_BLOCK, interruption.STOP_SIGNALS)
    _unblock = partial(signal.pthread_sigmask, signal.SIG_UNBLOCK, interruption.STOP_SIGNALS)
    os.register_at_fork(
        before=_block, after_in_parent=_unblock, after_in_child=_after_fork_in_child
    )
