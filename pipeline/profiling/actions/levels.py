"""Follows the level of one memory gauge over the calls of an action."""

from __future__ import annotations

from dataclasses import dataclass

from pipeline.core.results import Row
from pipeline.profiling.memory.gauges import Gauge
from pipeline.profiling.memory.watch import Watch, method_of, resetting_peaks


@dataclass(frozen=True)
class Levels:
    """Over one call or many. Without a call, every figure is None."""

    peak_bytes: int | None = None  # the highest level
    rise_bytes: int | None = None  # the most that a call added to what it began with
    growth_bytes: int | None = None  # what the calls left behind, less what they freed
    end_bytes: int | None = None  # the level after the last
    ceiling_bytes: float = 0  # the most that a spike between two samples can have reached

    @property
    def is_sampled(self) -> bool | None:
        return None if self.peak_bytes is None else self.peak_bytes < self.ceiling_bytes

    def columns(self) -> Row:
        return {
            "peak_bytes": self.peak_bytes,
            "rise_bytes": self.rise_bytes,
            "growth_bytes": self.growth_bytes,
            "end_bytes": self.end_bytes,
            "sampled": self.is_sampled,
        }

    def with_call(self, call: Levels) -> Levels:
        return Levels(
            max(self.peak_bytes or 0, call.peak_bytes or 0),
            max(self.rise_bytes or 0, call.rise_bytes or 0),
            (self.growth_bytes or 0) + (call.growth_bytes or 0),
            call.end_bytes,
            max(self.ceiling_bytes, call.ceiling_bytes),
        )


class CallLevels:
    """One call's levels. What happens while a generator is suspended is not its doing."""

    def __init__(self, gauge: Gauge, reset_peaks: bool) -> None:
        self._gauge, self._reset_peaks = gauge, reset_peaks
        self.levels = Levels()

    def resume(self) -> None:
        with resetting_peaks(self._reset_peaks):
            self._watch = Watch(self._gauge).start()

    def pause(self) -> None:
        watch, held = self._watch, self.levels.growth_bytes or 0
        watch.stop()
        growth = watch.end_bytes - watch.start_bytes
        rise = held + watch.rise_bytes
        stretch = Levels(watch.peak_bytes, rise, growth, watch.end_bytes, watch.ceiling_bytes)
        self.levels = self.levels.with_call(stretch)


def method(gauge: Gauge, reset_peaks: bool) -> str:
    with resetting_peaks(reset_peaks):
        return method_of(gauge)
