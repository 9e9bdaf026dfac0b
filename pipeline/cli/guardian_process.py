"""Outlives a run that is killed, crashes or will not stop, and does what the run could not.

It ends the processes that the run started, removes its temporary folders, and closes its report.
Until then it sleeps on a pipe, with next to nothing imported, and so disturbs no timing.
"""

from __future__ import annotations

import json
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pipeline.core import redaction
from pipeline.core.interruption import STOP_SIGNALS, on_stop_signals, stopped_by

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

    from pipeline.cli.leftovers import end_leftovers
    from pipeline.core import scratch

    end_leftovers(pid, group, forked, grace_seconds)
    scratch.clear_abandoned(also_of=pid)
    if report is not None:
        _close_report(report[0], report[1], cause)


def _messages() -> Iterator[dict[str, Any]]:
    """Lines of JSON, and between them single bytes for the run's signals. Ends at its death."""
    pipe = sys.stdin.buffer
    while first := pipe.read(1):
        with suppress(ValueError):
            yield json.loads(first + pipe.readline()) if first == b"{" else {"signal": first[0]}


def _insist(pid: int, number: int, grace_seconds: float, is_over: threading.Event) -> None:
    """A stage that swallowed the signal yields to a second. One in a native call hears neither."""
    kill = getattr(signal, "SIGKILL", signal.SIGTERM)  # on Windows, that one kills
    for patience, blow in ((grace_seconds, number), (2 * grace_seconds, kill)):
        if is_over.wait(patience):
            return
        with suppress(OSError):
            os.kill(pid, blow)


def _close_report(path: str, name: str, cause: str | None) -> None:
    from pathlib import Path

    from pipeline.cli.last_words import ended_early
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
