"""Finds the lines of one action that allocate memory, and those that never free it."""

from __future__ import annotations

import dataclasses
import tempfile
from pathlib import Path
from typing import Unpack

from pipeline.core import plugins, scratch
from pipeline.core.errors import describe, did_you_mean
from pipeline.core.results import Result, Row
from pipeline.profiling.actions.base import Folder
from pipeline.profiling.actions.calls import TALLY_LOCK, Measurement
from pipeline.profiling.actions.capture import BEGIN, END, Capture, Ledger, mark
from pipeline.profiling.actions.schedule import require_count
from pipeline.profiling.actions.tallying import Tally, TallyingProfiler, TallyOptions
from pipeline.profiling.actions.wrapping import require_action

_WHAT_LEAKS = (
    "Everything still held when recording stops counts as leaked, including results and caches"
)


class MemrayProfiler(TallyingProfiler[Tally]):
    """Finds the allocations and leaks of one action, line by line. It needs the extra `memray`.

    It follows up to `calls` calls of `action`, which defaults to the first action that starts.
    Recording stops at `result()`, at `close()`, or when one more call begins. A leak is a block
    that the action allocated, in any thread, and that is still held then. A returned value or a
    cache counts too, so use `warmup` to pass over caches.

    The tables `leaks` and `allocations` give your innermost line, and leave out lines under
    `min_bytes`. `small_objects=False` is much faster, but misses Python objects of up to 512 bytes.
    With a `dirpath`, the capture is kept for `memray flamegraph`, and `native=True` adds C and C++
    frames to it. Only one MemrayProfiler can record at a time.
    """

    kind = "memray"
    _tally_type = Tally

    def __init__(
        self,
        dirpath: Folder = None,
        filename: str | None = None,
        *,
        action: str | None = None,
        calls: int = 100,
        min_bytes: int = 1024,
        small_objects: bool = True,
        native: bool = False,
        **common: Unpack[TallyOptions],
    ) -> None:
        plugins.require_module("memray.Tracker")
        super().__init__(dirpath, filename, **common)
        self.action = None if action is None else require_action(action)
        self._calls_left = require_count("calls", calls, least=1)
        self._min_bytes = require_count("min_bytes", min_bytes, least=0)
        self._small_objects = small_objects
        self._native = native
        self._other_actions: set[str] = set()
        self._capture: Capture | None = None
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        self._files: list[Path] = []
        self._ledger: Ledger | None = None

    def measure(self, action: str) -> Measurement | None:
        with TALLY_LOCK:
            self.action = self.action or action
            if action != self.action:
                self._other_actions.add(action)
                return None
            is_over = self.schedule is not None and self.schedule.phase(self.steps) == "done"
            if is_over or not self._calls_left:
                self._stop_if_idle()
            return super().measure(action) if self._calls_left else None

    def result(self) -> Result:
        """Stops recording, since only a finished capture can be read. The next call resumes it."""
        with TALLY_LOCK:
            self._stop_if_idle()
        tally, ledger = self._tallies.get(self.action or ""), self._ledger
        rows = [
            dataclasses.asdict(place) | dataclasses.asdict(blocks)
            for place, blocks in (ledger.places if ledger else {}).items()
        ]
        summary = {
            "action": self.action,
            "calls": tally.count if tally else 0,
            "allocated_bytes": sum(row["allocated_bytes"] for row in rows) if ledger else None,
            "peak_bytes": ledger.peak_bytes if ledger else None,
            "leaked_bytes": sum(row["leaked_bytes"] for row in rows) if ledger else None,
            "reason": None if ledger else self._why_nothing(tally),
            "note": _WHAT_LEAKS if ledger else None,
            "files": self._files,
        }
        tables = {
            "leaks": self._largest(rows, "leaked_bytes", "leaks"),
            "allocations": self._largest(rows, "allocated_bytes", "allocations"),
        }
        return Result(kind=self.kind, summary=summary, tables=tables)

    def _largest(self, rows: list[Row], size: str, count: str) -> list[Row]:
        listed = (row for row in rows if row[count] and row[size] >= self._min_bytes)
        return [
            {key: row[key] for key in (size, count, "source", "function", "inside")}
            for row in sorted(listed, key=lambda row: -row[size])
        ]

    def _why_nothing(self, tally: Tally | None) -> str:
        if tally is not None:
            return tally.reason or "a call is still running"
        if self.action is None:
            return "no action was started"
        hint = did_you_mean(self.action, self._other_actions)
        return f"'{self.action}' was never started. {hint}".strip()

    def _measurement(self, action: str, tally: Tally) -> _Marks | None:
        if self._capture is None:
            try:
                self._capture = Capture(self._next_file(), self._native, self._small_objects)
            except RuntimeError as error:  # such as a second tracker, under `memray run`
                tally.excuse = f"memray could not start: {describe(error)}"
                return None
        self._calls_left -= 1
        return _Marks(tally)

    def _next_file(self) -> Path:
        if self.dirpath is None:
            self._scratch = scratch.folder()
            return Path(self._scratch.name, "capture.bin")
        return self.file(".bin", str(len(self._files) + 1) if self._files else "")

    def _stop_if_idle(self) -> None:
        if not self._running_actions & {self.action}:
            self._release()

    def _release(self) -> None:
        capture, self._capture = self._capture, None
        if capture is None:
            return
        capture.stop()
        self._ledger = self._ledger or Ledger()
        capture.add_to(self._ledger)
        if self._scratch is None:
            self._files.append(capture.path)
        else:
            self._scratch.cleanup()


class _Marks:
    def __init__(self, tally: Tally) -> None:
        self._tally = tally

    def resume(self) -> None:
        mark(BEGIN)

    def pause(self) -> None:
        mark(END)

    def record(self) -> None:
        with TALLY_LOCK:
            self._tally.count += 1
