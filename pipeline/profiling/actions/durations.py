"""How long each action takes."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Unpack

from pipeline.core.errors import InputError
from pipeline.core.results import Result, Table
from pipeline.profiling.actions.base import CommonOptions, Folder
from pipeline.profiling.actions.calls import TALLY_LOCK, strand
from pipeline.profiling.actions.tallying import Tally, TallyingProfiler


@dataclass
class DurationRow:
    action: str
    count: int
    total_seconds: float | None = None
    mean_seconds: float | None = None
    std_seconds: float | None = None
    min_seconds: float | None = None
    max_seconds: float | None = None
    self_seconds: float | None = None  # outside the actions nested in it
    share: float | None = None
    reason: str | None = None


class DurationProfiler(TallyingProfiler["_Tally"]):
    """Wall time by action, in memory that does not grow with the number of calls.

    `synchronize` is a device to wait for at each start and end, or a function that waits.
    """

    kind = "durations"

    def __init__(
        self,
        dirpath: Folder = None,
        filename: str | None = None,
        *,
        warmup: int = 0,
        synchronize: str | Callable[[], object] | None = None,
        clock: Callable[[], float] = time.perf_counter,
        **common: Unpack[CommonOptions],
    ) -> None:
        super().__init__(dirpath, filename, warmup, **common)
        self._timeline = _Timeline(clock, _waiter(synchronize))

    def result(self) -> Result:
        with TALLY_LOCK:
            busy, wall = self._timeline.busy_seconds, self._timeline.wall_seconds
            rows = [tally.row(action, busy) for action, tally in self._tallies.items()]
        rows.sort(key=lambda row: -(row.total_seconds or 0))
        return Result(
            kind=self.kind,
            summary={"steps": self.steps or None, "recorded_seconds": busy, "wall_seconds": wall},
            tables={"actions": Table(DurationRow, rows)},
        )

    def _new_tally(self) -> _Tally:
        return _Tally()

    def _measurement(self, action: str, tally: _Tally) -> _Stopwatch:
        return _Stopwatch(self._timeline, tally)


@dataclass
class _Tally(Tally):
    total: float = 0.0
    own: float = 0.0
    squares: float = 0.0  # of the distances from the mean, by Welford's method
    least: float = math.inf
    most: float = 0.0

    def add(self, seconds: float, own: float) -> None:
        earlier_mean = self.total / self.count if self.count else seconds
        self.count += 1
        self.total += seconds
        self.own += own
        self.squares += (seconds - earlier_mean) * (seconds - self.total / self.count)
        self.least, self.most = min(self.least, seconds), max(self.most, seconds)

    def row(self, action: str, busy: float | None) -> DurationRow:
        if not self.count:
            return DurationRow(action, 0, reason=self.reason)
        spread = math.sqrt(max(self.squares, 0) / (self.count - 1)) if self.count > 1 else None
        return DurationRow(
            action,
            self.count,
            total_seconds=self.total,
            mean_seconds=self.total / self.count,
            std_seconds=spread,
            min_seconds=self.least,
            max_seconds=self.most,
            self_seconds=self.own,
            share=self.total / busy if busy else None,
        )


@dataclass
class _Strand:
    since: float
    running: list[_Stopwatch] = field(default_factory=list)


class _Timeline:
    """Gives each moment of a thread or task to the action that started last and still runs."""

    def __init__(self, clock: Callable[[], float], wait: Callable[[], object] | None) -> None:
        self._clock = clock
        self._wait = wait
        self._strands: dict[Hashable, _Strand] = {}
        self._first: float | None = None
        self._last = -math.inf
        self._busy = 0.0

    @property
    def busy_seconds(self) -> float | None:
        return None if self._first is None else self._busy

    @property
    def wall_seconds(self) -> float | None:
        return None if self._first is None else self._last - self._first

    def enter(self, watch: _Stopwatch, key: Hashable) -> float:
        now = self._now()
        with TALLY_LOCK:
            self._advance(key, now).running.append(watch)
        return now

    def leave(self, watch: _Stopwatch, key: Hashable) -> float:
        try:
            now = self._now()
        except BaseException:  # a fault on the device shows at the wait
            self._remove(watch, key)
            raise
        with TALLY_LOCK:
            self._advance(key, now)
            self._remove(watch, key)
        return now

    def _now(self) -> float:
        if self._wait is not None:
            self._wait()
        return self._clock()

    def _advance(self, key: Hashable, now: float) -> _Strand:
        line = self._strands.get(key) or self._strands.setdefault(key, _Strand(now))
        if line.running:
            line.running[-1].own += now - line.since
            self._busy += now - line.since
        line.since = now
        self._first = now if self._first is None else min(self._first, now)
        self._last = max(self._last, now)
        return line

    def _remove(self, watch: _Stopwatch, key: Hashable) -> None:
        self._strands[key].running.remove(watch)
        if not self._strands[key].running:
            del self._strands[key]


class _Stopwatch:
    def __init__(self, timeline: _Timeline, tally: _Tally) -> None:
        self._timeline = timeline
        self._tally = tally
        self._seconds = self.own = 0.0

    def resume(self) -> None:
        self._strand = strand()
        self._start = self._timeline.enter(self, self._strand)

    def pause(self) -> None:
        self._seconds += self._timeline.leave(self, self._strand) - self._start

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
