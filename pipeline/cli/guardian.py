"""Starts the process that cleans up after a run that cannot: see `guardian_process`."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from pipeline.core import interruption, redaction
from pipeline.core.child_processes import python_command

GRACE_SECONDS = 5.0  # for a stage to end after a signal, and for a process after SIGTERM

_START = "from pipeline.cli.guardian_process import main; main(**json.loads(sys.argv[2]))"


class Guardian:
    def __init__(self, process: subprocess.Popen[bytes] | None) -> None:
        self._process = process
        self._copying = ExitStack()

    def copy_signals(self) -> None:
        """Python writes each signal's number to the pipe even while stuck in a native call."""
        if self._process is not None and self._process.stdin is not None:
            pipe = self._process.stdin.fileno()
            with suppress(AttributeError, OSError, ValueError):  # Windows, or not the main thread
                os.set_blocking(pipe, False)
                earlier = signal.set_wakeup_fd(pipe, warn_on_full_buffer=False)
                self._copying.callback(signal.set_wakeup_fd, earlier)

    def watch_report(self, folder: Path | None, name: str = "") -> None:
        """Say which report to close, should this process die. None once it is closed."""
        for secret in redaction.remembered().items() if folder else ():
            self._tell(secret=secret)  # for it to take out of the log
        self._tell(report=folder and [str(folder), name])

    def clean_up(self) -> None:
        """Have it do now what it would do at this process's death, and wait for that."""
        self._end(cause=interruption.cause())

    def dismiss(self) -> None:
        self._end(dismissed=True)

    def leave_to_parent(self) -> None:
        """In a forked child, whose copy of the pipe would hide the run's death."""
        if self._process is not None and self._process.stdin is not None:
            self._copying.close()
            self._tell(forked=[os.getpid(), time.time()])
            self._process.stdin.close()
            self._process.returncode, self._process = 0, None  # it is no child of this one

    def _tell(self, **message: Any) -> None:
        if self._process is not None and self._process.stdin is not None:
            with suppress(OSError):
                self._process.stdin.write(json.dumps(message).encode() + b"\n")

    def _end(self, **message: Any) -> None:
        if self._process is not None:
            self._copying.close()
            self._tell(**message)
            self._process.wait()


_present: Guardian | None = None


@contextmanager
def guarded(runs_stages: bool) -> Iterator[Guardian]:
    """Listens for signals, with a guardian standing by. A sweep's own process runs no stages."""
    global _present
    with ExitStack() as stack:
        stack.enter_context(interruption.listening(last_resort=lambda: guardian.clean_up()))
        process = _start(GRACE_SECONDS if runs_stages else 2 * GRACE_SECONDS)
        guardian = Guardian(process)
        if process is not None:
            stack.enter_context(process)
            stack.enter_context(_marking_children(process.pid))
        if runs_stages:
            guardian.copy_signals()
        earlier, _present = _present, guardian
        try:
            yield guardian
        except BaseException:
            guardian.clean_up()
            raise
        else:
            guardian.dismiss()
        finally:
            _present = earlier


def _start(grace_seconds: float) -> subprocess.Popen[bytes] | None:
    """Outside the run's process group, so that it outlives a kill of the whole group."""
    group = os.getpgrp() if hasattr(os, "getpgrp") else None
    orders = {"pid": os.getpid(), "group": group, "grace_seconds": grace_seconds}
    try:
        return subprocess.Popen(
            python_command(_START, json.dumps(orders)),
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
    except OSError as error:
        print(f"note: nothing will clean up if this run is killed: {error}", file=sys.stderr)
        return None


@contextmanager
def _marking_children(guardian_pid: int) -> Iterator[None]:
    outer = os.environ.get(interruption.GUARDIAN_VARIABLE)
    os.environ[interruption.GUARDIAN_VARIABLE] = str(guardian_pid)
    try:
        yield
    finally:
        os.environ.pop(interruption.GUARDIAN_VARIABLE, None)
        os.environ.update({interruption.GUARDIAN_VARIABLE: outer} if outer else {})


def _after_fork() -> None:
    if _present is not None:
        _present.leave_to_parent()
    _unblock()


def _block() -> None:
    """Or a signal for a child that is just born would reach the guardian as one for the run."""
    signal.pthread_sigmask(signal.SIG_BLOCK, interruption.STOP_SIGNALS)


def _unblock() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, interruption.STOP_SIGNALS)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_block, after_in_parent=_unblock, after_in_child=_after_fork)
