"""The process of one job. It imports little until it has a turn on the host."""

from __future__ import annotations

import gc
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.cli.exits import exit_soon, exit_without_tracebacks
from pipeline.cli.watchdog import watched
from pipeline.core import redaction
from pipeline.core.errors import ReportError, lack_of_room
from pipeline.core.interruption import INTERRUPTED, Interruptible
from pipeline.dag.host_lock import HostLock, patience
from pipeline.dag.output import safe_output

GRACE_SECONDS = 10.0  # for a job that is stopped to close its report
OUT_OF_ROOM = 74  # EX_IOERR


@dataclass(frozen=True)
class Request:
    values: dict[str, Any]  # the resolved config
    references: Mapping[redaction.Place, str]
    config_folders: tuple[Path, ...]
    folder: Path
    overrides: list[str]
    label: str
    compute_threads: int | None
    among_runtimes: bool


def run_job(request: Request) -> int:
    """Returns a status that tells why the report is not closed, or 0."""
    exit_without_tracebacks()
    # The parent process records how a job ended, so this watchdog gets no report to close.
    with safe_output(), watched(runs_stages=True) as watchdog:
        try:
            _run(request)
        except KeyboardInterrupt:
            status = INTERRUPTED
        except ReportError as error:
            status = OUT_OF_ROOM if lack_of_room(error) else 1
        else:
            gc.freeze()  # otherwise the interpreter slowly frees torch's objects one by one
            return 0
        watchdog.clean_up()
    exit_soon(status)
    return status


def _run(request: Request) -> None:
    # Never closed: unloading torch is work too, and the turn ends with the process.
    lock = HostLock(patience())
    with Interruptible():
        lock.take(alone=False, say=lambda text: print(f"{request.label}{text}", file=sys.stderr))

    from pipeline.dag.check import check
    from pipeline.dag.runner import HostShare, run_experiment

    experiment = check(request.values, request.config_folders, request.references)
    host = HostShare(lock, request.label, request.compute_threads, request.among_runtimes)
    run_experiment(experiment, request.folder, request.overrides, host)
