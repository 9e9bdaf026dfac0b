"""How much of the host's memory each action takes."""

from __future__ import annotations

import dataclasses
import threading
from typing import Unpack

import psutil

from pipeline.core.processes.parent import helper_pids
from pipeline.core.results import Result, Row
from pipeline.profiling.actions.base import Folder
from pipeline.profiling.actions.levels import LevelsCall, LevelsTally, method
from pipeline.profiling.actions.tallying import TallyingProfiler, TallyOptions
from pipeline.profiling.memory.gauges import gauge_of

_CHILDREN_SAMPLE_SECONDS = 0.05  # reading a process's private memory walks all its pages


@dataclasses.dataclass
class _Tally(LevelsTally):
    children: int = 0
    children_peak: int = 0
    children_fault: str | None = None
    children_by_resident_set: bool = False


class CpuMemoryProfiler(TallyingProfiler[_Tally]):
    """Measures the process's resident memory during each action, whichever thread took it.

    `peak_bytes` is the highest level during any call, and `rise_bytes` is the most that one call
    added. `growth_bytes` is what the calls left behind, and `end_bytes` is the level after the
    last. Concurrent actions see each other's memory, and memory that malloc reuses does not show.

    On Linux, a peak above all earlier ones is exact. Any other is sampled every millisecond, and
    `sampled` says so. `reset_peaks=True` makes every peak exact, but resets your own `ru_maxrss`.
    `children=True` also samples the private memory of child processes, every 50 ms.
    """

    kind = "cpu_memory"
    _tally_type = _Tally

    def __init__(
        self,
        dirpath: Folder = None,
        filename: str | None = None,
        *,
        children: bool = False,
        reset_peaks: bool = False,
        **common: Unpack[TallyOptions],
    ) -> None:
        super().__init__(dirpath, filename, **common)
        self._children = children
        self._reset_peaks = reset_peaks

    def result(self) -> Result:
        rows = self._rows(self._figures, "rise_bytes")
        how = method(gauge_of("cpu"), self._reset_peaks)
        how += "; children sampled" if self._children else ""
        if any(tally.children_by_resident_set for tally in list(self._tallies.values())):
            how += ", including the pages that they share"
        summary = {"steps": self.steps or None, "method": how}
        return Result(kind=self.kind, summary=summary, tables={"actions": rows})

    def _figures(self, tally: _Tally) -> Row:
        if not self._children:
            return tally.figures() | {"reason": tally.reason}
        unseen = None if tally.children else "no child process was seen"
        reason = tally.reason or tally.children_fault or unseen
        peak = None if reason else tally.children_peak
        own = {"children_peak_bytes": peak, "reason": reason}
        return tally.figures(children=tally.children) | own

    def _measurement(self, action: str, tally: _Tally) -> LevelsCall:
        call = _CallWithChildren if self._children else LevelsCall
        return call(tally, {"used": gauge_of("cpu")}, self._reset_peaks)


class _CallWithChildren(LevelsCall):
    _tally: _Tally

    def resume(self) -> None:
        self._paused = threading.Event()
        self._sampler = threading.Thread(target=self._keep_sampling, daemon=True)
        self._sampler.start()
        super().resume()

    def pause(self) -> None:
        super().pause()
        self._paused.set()
        self._sampler.join()
        self._sample()

    def _keep_sampling(self) -> None:
        while not self._paused.wait(_CHILDREN_SAMPLE_SECONDS):
            self._sample()

    def _sample(self) -> None:
        tally, sizes = self._tally, []
        for child in psutil.Process().children(recursive=True):
            try:
                sizes += [] if child.pid in helper_pids() else [self._bytes_of(child)]
            except psutil.NoSuchProcess:  # it ended meanwhile
                continue
            except psutil.AccessDenied:
                tally.children_fault = "the system does not allow reading a child process's memory"
        tally.children = max(tally.children, len(sizes))
        tally.children_peak = max(tally.children_peak, sum(sizes))

    def _bytes_of(self, child: psutil.Process) -> int:
        """The child's private memory. A forked worker's resident set would count the parent's
        again."""
        try:
            return child.memory_full_info().uss
        except psutil.AccessDenied:  # macOS shows another process's pages only to root
            resident = child.memory_info().rss
            self._tally.children_by_resident_set = True
            return resident
