"""Follows the levels of memory gauges over the calls of an action."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from pipeline.core.results import Row
from pipeline.profiling.actions.calls import TALLY_LOCK
from pipeline.profiling.actions.tallying import Tally
from pipeline.profiling.memory.gauges import Gauge, Watch, method_of, resetting_peaks


@dataclass
class Levels:
    """The memory levels of one call, or of many calls together."""

    peak_bytes: int = 0  # the highest level
    rise_bytes: int = 0  # the most that a call added to what it began with
    growth_bytes: int = 0  # what the calls left behind, less what they freed
    end_bytes: int = 0  # the level after the last call
    ceiling: float = 0  # the most that a spike between two samples can have reached

    def add(self, later: Levels) -> None:
        self.peak_bytes = max(self.peak_bytes, later.peak_bytes)
        self.rise_bytes = max(self.rise_bytes, later.rise_bytes)
        self.growth_bytes += later.growth_bytes
        self.end_bytes, self.ceiling = later.end_bytes, max(self.ceiling, later.ceiling)


@dataclass
class LevelsTally(Tally):
    used: Levels = field(default_factory=Levels)
    reserved: Levels = field(default_factory=Levels)

    def figures(self, **more: int) -> Row:
        """Each figure is None until a call has been recorded."""
        figures = dict(vars(self.used))
        figures["sampled"] = self.used.peak_bytes < figures.pop("ceiling")
        return {key: value if self.count else None for key, value in (figures | more).items()}


class LevelsCall:
    """Follows the levels during one call, but not while a generator is suspended.

    The keys of `gauges` are the names of the tally's fields.
    """

    def __init__(self, tally: LevelsTally, gauges: Mapping[str, Gauge], reset_peaks: bool) -> None:
        self._tally, self._gauges, self._reset_peaks = tally, gauges, reset_peaks
        self._levels = {name: Levels() for name in gauges}

    def resume(self) -> None:
        with resetting_peaks(self._reset_peaks):
            self._watches = {name: Watch(gauge).start() for name, gauge in self._gauges.items()}

    def pause(self) -> None:
        for name, watch in reversed(self._watches.items()):
            watch.stop()
            own, growth = self._levels[name], watch.end_bytes - watch.start_bytes
            rise = own.growth_bytes + watch.rise_bytes
            own.add(Levels(watch.peak_bytes, rise, growth, watch.end_bytes, watch.ceiling_bytes))

    def record(self) -> None:
        with TALLY_LOCK:
            self._tally.count += 1
            for name, levels in self._levels.items():
                getattr(self._tally, name).add(levels)


def method(gauge: Gauge, reset_peaks: bool) -> str:
    with resetting_peaks(reset_peaks):
        return method_of(gauge)
