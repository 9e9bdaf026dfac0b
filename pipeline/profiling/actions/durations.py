"""How long each action takes."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Unpack

from pipeline.core.errors import InputError
from pipeline.core.results import Result, Row
from pipeline.profiling.actions.base import Folder
from pipeline.profiling.actions.calls import TALLY_LOCK, strand
from pipeline.profiling.actions.tallying import Tally, TallyingProfiler, TallyOptions

_FIGURES = ("total", "mean", "std", "min", "max", "self")
_COLUMNS = (*(f"{name}_seconds" for name in _FIGURES), "share")


@dataclass
class _Tally(Tally):
    total: float = 0.0
    own: float = 0.0  # the time outside its nested actions
    squares: float = 0.0  # the sum of squared distances from the mean, by Welford's method
    least: float = math.inf
    most: float = 0.0

    def add(self, seconds: float, own: float) -> None:
        earlier_mean = self.total / self.count if self.count else seconds
        self.count += 1
        self.total += seconds
        self.own += own
        self.squares += (seconds - earlier_mean) * (seconds - self.total / self.count)
        self.least, self.most = min(self.least, seconds), max(self.most, seconds)

    def figures(self, busy: float) -> Row:
        if not self.count:
            return dict.fromkeys(_COLUMNS) | {"reason": self.reason}
        spread = math.sqrt(max(self.squares, 0) / (self.count - 1)) if self.count > 1 else None
        mean, share = self.total / self.count, self.total / busy if busy else None
        values = self.total, mean, spread, self.least, self.most, self.own, share
        return dict(zip(_COLUMNS, values, strict=True)) | {"reason": None}


class DurationProfiler(TallyingProfiler[_Tally]):
    """Measures the wall time of each action, in memory that does not grow with the number of calls.

    Each row has `count`, and the total, mean, std, min, max and self time in seconds. Self time
    leaves out nested actions. `share` is of the time in which any recorded action ran, summed over
    threads.

    A GPU runs behind its host, so by default only the launches are timed. `synchronize` is a device
    to wait for at each start and end, such as "cuda" or "auto", or a function that waits. `clock`
    replaces `time.perf_counter`.
    """

    kind = "durations"
    _tally_type = _Tally

    def __init__(
        self,
        dirpath: Folder = None,
        filename: str | None = None,
        *,
        synchronize: str | Callable[[], object] | None = None,
        clock: Callable[[], float] = time.perf_counter,
        **common: Unpack[TallyOptions],
    ) -> None:
        super().__init__(dirpath, filename, **common)
        self._timeline = _Timeline(clock, _waiter(synchronize))

    def result(self) -> Result:
        line = self._timeline
        with TALLY_LOCK:
            rows = self._rows(lambda tally: tally.figures(line.busy), "total_seconds")
            busy, wall = (
                (line.busy, line.last - line.first) if line.first <= line.last else [None] * 2
            )
        return Result(
            kind=self.kind,
            summary={"steps": self.steps or None, "recorded_seconds": busy, "wall_seconds": wall},
            tables={"actions": rows},
            columns={} if rows else {"actions": ["action", "count", *_COLUMNS, "reason"]},
        )

    def _measurement(self, action: str, tally: _Tally) -> _Stopwatch:
        return _Stopwatch(self._timeline, tally)


@dataclass
class _Timeline:
    """Assigns each moment of a thread or task to its innermost running action."""

    clock: Callable[[], float]
    wait: Callable[[], object] | None
    running: dict[Hashable, list[_Stopwatch]] = field(default_factory=dict)
    first: float = math.inf
    last: float = -math.inf
    busy: float = 0.0

    def advance(self, running: list[_Stopwatch]) -> float:
        """Add the time since the last event to the innermost action, and return the current
        time."""
        if self.wait is not None:
            self.wait()
        now = self.clock()
        with TALLY_LOCK:
            if running:
                running[-1].own += now - running[-1].since
                self.busy += now - running[-1].since
                running[-1].since = now
            self.first, self.last = min(self.first, now), max(self.last, now)
        return now


class _Stopwatch:
    def __init__(self, timeline: _Timeline, tally: _Tally) -> None:
        self._timeline, self._tally = timeline, tally
        self._seconds = self.own = self.since = 0.0

    def resume(self) -> None:
        line, self._strand = self._timeline, strand()
        self._start = self.since = line.advance(line.running.get(self._strand, []))
        line.running.setdefault(self._strand, []).append(self)

    def pause(self) -> None:
        running = self._timeline.running[self._strand]
        try:
            self._seconds += self._timeline.advance(running) - self._start
        finally:  # an error on the device is raised by the wait
            since = running[-1].since
            running.remove(self)
            if running:
                running[-1].since = since
            else:
                del self._timeline.running[self._strand]

    def record(self) -> None:
        with TALLY_LOCK:
            self._tally.add(self._seconds, self.own)


def _waiter(synchronize: Any) -> Callable[[], object] | None:
    if synchronize is None or callable(synchronize):
        return synchronize
    if not isinstance(synchronize, str):
        raise InputError(
            f"synchronize takes a device, such as 'cuda' or 'auto', or a function, "
            f"not {synchronize!r}"
        )
    from pipeline.models import devices

    device = devices.resolve(synchronize)
    devices.require_torch_device(device)
    return devices.synchronizer(device)
