"""Profilers that keep running figures for each action."""

from __future__ import annotations

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar, Unpack

from pipeline.core.results import Row
from pipeline.profiling.actions.base import CommonOptions, Folder, Profiler
from pipeline.profiling.actions.calls import TALLY_LOCK, Measurement
from pipeline.profiling.actions.schedule import require_count


class TallyOptions(CommonOptions, total=False):
    warmup: int


@dataclass
class Tally:
    begun: int = 0
    count: int = 0  # the calls that were recorded
    excuse: str | None = None  # why the latest call was not recorded

    @property
    def reason(self) -> str | None:
        """Why there are no figures, if there are none."""
        return None if self.count else self.excuse


Kept = TypeVar("Kept", bound=Tally)


class TallyingProfiler(Profiler, Generic[Kept]):
    """Leaves out the first `warmup` calls of each action, and the steps outside the schedule."""

    _tally_type: type[Kept]

    def __init__(
        self,
        dirpath: Folder = None,
        filename: str | None = None,
        *,
        warmup: int = 0,
        **common: Unpack[CommonOptions],
    ) -> None:
        super().__init__(dirpath, filename, **common)
        self._warmup = require_count("warmup", warmup, least=0)
        self._tallies: dict[str, Kept] = {}

    def measure(self, action: str) -> Measurement | None:
        with TALLY_LOCK:
            tally = self._tallies.get(action) or self._tallies.setdefault(
                action, self._tally_type()
            )
            tally.begun += 1
            if tally.begun <= self._warmup:
                tally.excuse = f"every call so far was within warmup={self._warmup}"
                return None
            if not self.is_recording:
                forgotten = "" if self.steps else ", and step() was never called"
                tally.excuse = f"no call fell in an active step of the schedule{forgotten}"
                return None
            tally.excuse = "no recorded call has ended"
        return self._measurement(action, tally)

    @abc.abstractmethod
    def _measurement(self, action: str, tally: Kept) -> Measurement | None: ...

    def _rows(self, figures: Callable[[Kept], Row], order: str) -> list[Row]:
        """A row for each action, sorted by the column `order` from the largest down."""
        with TALLY_LOCK:
            rows = [
                {"action": action, "count": tally.count, **figures(tally)}
                for action, tally in self._tallies.items()
            ]
        return sorted(rows, key=lambda row: -(row[order] or 0))
