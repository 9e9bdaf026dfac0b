"""Cleans up after a run that is killed, crashes or will not stop.

It ends the processes that the run started, removes its temporary folders, and closes its report.
Until then it sleeps on a pipe, with almost nothing imported, so it disturbs no timing.
If it is killed too, the manifest still says `running`. Readers on the same host then show the run
as `interrupted`, but another host cannot tell.
"""

from __future__ import annotations

import json
import os
import signal
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from pipeline.core import redaction, scratch
from pipeline.core.interruption import STOP_SIGNALS, on_stop_signals, stopped_by
from pipeline.core.processes.system import WATCHDOG_VARIABLE, stop

if TYPE_CHECKING:
    from pipeline.report.store.manifest import Manifest

_CLOCK_SLACK_SECONDS = 2.0
_SHOW_CURSOR = "\r\x1b[2K\x1b[?25h"  # in place of the progress bar, which hid it


def main(pid: int, group: int | None, grace_seconds: float) -> None:
    on_stop_signals(signal.SIG_IGN)  # a scheduler signals every process of a job
    report: list[str] | None = None
    forked: dict[int, float] = {}
    cause: str | None = None
    is_over = threading.Event()
    for message in _messages():
        if "dismissed" in message:
            return
        if "cause" in message:
            cause = message["cause"]
            break
        if message.get("signal") in STOP_SIGNALS and cause is None:
            cause = stopped_by(message["signal"])
            terms = pid, message["signal"], grace_seconds, is_over
            threading.Thread(target=_insist, args=terms, daemon=True).start()
        forked.update([message["forked"]] if "forked" in message else [])
        redaction.adopt(dict([message["secret"]] if "secret" in message else []))
        report = message.get("report", report)
    is_over.set()

    stop(_started_by(pid, group, forked), grace_seconds)
    scratch.clear_abandoned(also_of=pid)
    if report is not None:
        _close_report(report[0], report[1], cause)


def _messages() -> Iterator[dict[str, Any]]:
    """Reads JSON lines from the run, with a single byte for each signal, until the run dies."""
    pipe = sys.stdin.buffer
    while first := pipe.read(1):
        with suppress(ValueError):
            yield json.loads(first + pipe.readline()) if first == b"{" else {"signal": first[0]}


def _insist(pid: int, number: int, grace_seconds: float, is_over: threading.Event) -> None:
    """Repeats the signal, in case a stage swallowed it. Then kills a run stuck in native code."""
    kill = getattr(signal, "SIGKILL", signal.SIGTERM)  # on Windows, that one kills
    for patience, blow in ((grace_seconds, number), (2 * grace_seconds, kill)):
        if is_over.wait(patience):
            return
        with suppress(OSError):
            os.kill(pid, blow)


def _started_by(run: int, group: int | None, forked: Mapping[int, float]) -> list[psutil.Process]:
    """The processes that the run started. `forked` has a time by which each fork existed.

    A script's other commands are in the run's group as well, and orphans have lost their parent.
    A process that has left the group, as a daemon does, is meant to outlive the run.
    """

    def is_in_group(process: psutil.Process) -> bool:
        return group is None or os.getpgid(process.pid) == group

    watchdog, found, ended = psutil.Process(), set(), []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            born = process.create_time()
            if born < watchdog.create_time() or process.pid in (run, watchdog.pid, os.getppid()):
                continue
            if is_in_group(process) and (
                process.ppid() == run
                or born < forked.get(process.pid, 0) + _CLOCK_SLACK_SECONDS
                or process.environ().get(WATCHDOG_VARIABLE) == str(watchdog.pid)
            ):
                found |= {process, *process.children(recursive=True)}
    for process in found:
        with suppress(psutil.Error, OSError):
            # multiprocessing's tracker frees shared memory once the others are gone, then exits.
            is_tracker = "resource_tracker" in " ".join(process.cmdline())
            if not is_tracker and is_in_group(process):
                ended.append(process)
    return ended


def ended_early(folder: Path, manifest: Manifest) -> str:
    """The message for the user about a run that did not finish."""
    from pipeline.report.formats import counted, printable

    reason = printable(manifest.reason or "the sweep was stopped").removesuffix(".")
    if manifest.jobs is None:
        kept = counted(sum(r.succeeded for r in manifest.stages.values()), "stage")
    else:
        kept = counted(sum(job.status == "ok" for job in manifest.jobs), "job")
    page = folder / "index.html"
    return (
        f"{'Interrupted' if manifest.status == 'interrupted' else 'error'}: {reason}.\n"
        f"{kept} had finished. Report: {page if page.is_file() else folder}\n"
    )


def _close_report(path: str, name: str, cause: str | None) -> None:
    from pipeline.core.errors import describe
    from pipeline.report.index.page import write_index
    from pipeline.report.store.files import JOBS_FOLDER, PROCESS_GONE
    from pipeline.report.writing.recovery import end_abandoned
    from pipeline.report.writing.writer import LOG_FILE

    folder = Path(path)
    if not folder.is_dir():
        return
    for log in (folder / LOG_FILE, *folder.glob(f"{JOBS_FOLDER}/*/{LOG_FILE}")):
        redaction.scrub(log)
    try:
        manifest = end_abandoned(folder, name, cause or PROCESS_GONE)
        write_index(folder.parents[1])
        words = ended_early(folder, manifest) if manifest else ""
    except Exception as error:
        words = f"error: the report in {folder} could not be closed: {describe(error)}\n"
    with suppress(OSError):
        sys.stderr.write(_SHOW_CURSOR * sys.stderr.isatty() + words)
        sys.stderr.flush()
