"""Stops a sweep's jobs on a signal, leaving them time to close their reports."""

from __future__ import annotations

import signal
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

import psutil

from pipeline.core import interruption
from pipeline.core.child_processes import TAKE_PATH

JOB_START = TAKE_PATH + "from pipeline.cli.job_process import main; sys.exit(main())"

_GRACE_SECONDS, _POLL_SECONDS = 10.0, 0.02


@contextmanager
def stopping_jobs_on_signals(jobs_outlive_terminal: bool) -> Iterator[None]:
    """Stops the jobs before a launcher hears of it, since joblib would kill them outright."""

    def stop_jobs(number: int, frame: FrameType | None) -> None:
        interruption.note(number)
        if jobs_outlive_terminal and signal.Signals(number).name == "SIGHUP":
            interruption.exit_now()
        interruption.on_stop_signals(cut_wait_short)
        stop_families(
            child.pid for child in psutil.Process().children(recursive=True) if _is_job(child)
        )
        raise KeyboardInterrupt

    def cut_wait_short(number: int, frame: FrameType | None) -> None:
        if not interruption.is_echo():
            raise KeyboardInterrupt

    with interruption.Interruptible(), interruption.handling(stop_jobs):
        yield


def stop_families(pids: Iterable[int], grace_seconds: float = _GRACE_SECONDS) -> None:
    """Ask processes to end, then kill what is left of them and of those that they started."""
    asked, descendants = [], []
    for pid in pids:
        with suppress(psutil.Error):
            asked.append(psutil.Process(pid))
            descendants += asked[-1].children(recursive=True)
    try:
        stop(asked, grace_seconds)
    finally:
        _kill(descendants)


def stop(processes: Iterable[psutil.Process], grace_seconds: float) -> None:
    """Ask processes to end, and kill those that have not in time."""
    asked = list(processes)
    try:
        for process in asked:
            with suppress(psutil.Error):
                process.terminate()
        _wait(asked, grace_seconds)
    finally:
        _kill(asked)


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    _wait(processes, _GRACE_SECONDS)


def _wait(processes: list[psutil.Process], seconds: float) -> None:
    """psutil's own wait would sit out its time on a zombie that is another's to collect."""
    deadline = time.monotonic() + seconds
    while any(map(_is_at_work, processes)) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _is_at_work(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _is_job(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return JOB_START in process.cmdline()
    return False
