"""Finds and ends the processes that a run has started, also once the run itself is gone."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress

import psutil

from pipeline.cli.stopping import stop
from pipeline.core.interruption import GUARDIAN_VARIABLE

_CLOCK_SLACK_SECONDS = 2.0


def end_leftovers(
    run: int, group: int | None, forked: Mapping[int, float], grace_seconds: float
) -> None:
    """Call it in the run's guardian. `forked` has the time by which each forked child existed.

    A process that has left the run's group, as a daemon does, is meant to outlive it.
    """
    guardian = psutil.Process()
    spared = {run, guardian.pid, os.getppid()}
    found: set[psutil.Process] = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            is_new = process.create_time() >= guardian.create_time()
            if not is_new or process.pid in spared or not _is_in(group, process):
                continue
            if _was_started_by(run, process, forked):
                found |= {process, *process.children(recursive=True)}
    stop((each for each in found if _is_to_end(group, each)), grace_seconds)


def _was_started_by(run: int, process: psutil.Process, forked: Mapping[int, float]) -> bool:
    """A script's other commands are in its group as well, and orphans have lost their parent."""
    return (
        process.ppid() == run
        or process.create_time() < forked.get(process.pid, 0) + _CLOCK_SLACK_SECONDS
        or process.environ().get(GUARDIAN_VARIABLE) == str(os.getpid())
    )


def _is_in(group: int | None, process: psutil.Process) -> bool:
    return group is None or os.getpgid(process.pid) == group


def _is_to_end(group: int | None, process: psutil.Process) -> bool:
    """multiprocessing's tracker frees shared memory once the others are gone, and then exits."""
    with suppress(psutil.Error, OSError):
        return _is_in(group, process) and "resource_tracker" not in " ".join(process.cmdline())
    return False
