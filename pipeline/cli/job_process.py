"""The process of one job. It imports little until it has a turn on the host."""

from __future__ import annotations

import faulthandler
import os
import pickle
import signal
import sys
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.cli.entry import exit_soon, leave_on_early_signals, print_crash
from pipeline.cli.guardian import guarded
from pipeline.core import redaction
from pipeline.core.errors import InputError, ReportError, describe, lack_of_room
from pipeline.core.interruption import INTERRUPTED, Interruptible
from pipeline.dag.host_lock import HostLock, patience
from pipeline.dag.streams import forgiving_output

OUT_OF_ROOM = 74  # EX_IOERR


@dataclass(frozen=True)
class Request:
    values: dict[str, Any]  # the resolved config
    references: Mapping[redaction.Place, str]
    secrets: Mapping[str, str]
    config_folders: tuple[Path, ...]
    folder: Path
    name: str
    overrides: list[str]
    label: str
    compute_threads: int | None


def main() -> int:
    faulthandler.enable()  # a native crash leaves its stack in run.log
    leave_on_early_signals()
    sys.excepthook = print_crash
    # What starts a job records how it ended, so its guardian gets no report to close.
    with forgiving_output(), guarded(runs_stages=True) as guardian:
        try:
            _run(_receive())
        except KeyboardInterrupt:
            status = INTERRUPTED
        except ReportError as error:
            status = OUT_OF_ROOM if lack_of_room(error) else 1
        else:
            return 0
        guardian.clean_up()
    exit_soon(status)
    return status


def _run(request: Request) -> None:
    redaction.adopt(request.secrets)
    # Never closed: unloading torch is work too, and the turn ends with the process.
    lock = HostLock(patience())
    with Interruptible():
        lock.take(alone=False, say=lambda text: print(f"{request.label}{text}", file=sys.stderr))

    from pipeline.dag.check import check
    from pipeline.dag.runner import Seat, run_experiment
    from pipeline.report.writing.recovery import end_job

    try:
        experiment = check(request.values, request.config_folders, request.references)
    except InputError as error:  # a file has gone since the sweep was checked, or is not here
        reason = f"it was refused: {' '.join(describe(error).split())}"
        end_job(request.folder, request.name, request.overrides, "failed", reason)
        return
    seat = Seat(lock, request.label, request.compute_threads)
    run_experiment(experiment, request.folder, request.overrides, seat)


def _receive() -> Request:
    """The pipe stays open for as long as the process that started this one lives."""
    request: Request = pickle.load(sys.stdin.buffer)
    pipe = os.dup(0)
    with Path(os.devnull).open("rb") as nothing:
        os.dup2(nothing.fileno(), 0)

    def stop_when_it_closes() -> None:
        os.read(pipe, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=stop_when_it_closes, daemon=True).start()
    return request
