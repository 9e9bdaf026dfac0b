"""How much of the host's memory each action takes."""

from __future__ import annotations

import dataclasses
import threading
from typing import Unpack

import psutil

from pipeline.core.processes.parent import helper_pids
from pipeline.core.results import Result, Row
from pipeline.profiling.actions.base import CommonOptions, Folder
from pipeline.profiling.actions.calls import TALLY_LOCK
from pipeline.profiling.actions.levels import CallLevels, Levels, method
from pipeline.profiling.actions.tallying import Tally, TallyingProfiler
from pipeline.profiling.memory.gauges import gauge_of

_CHILDREN_SAMPLE_SECONDS = 0.05  # reading a process's private memory walks all its pages


@dataclasses.dataclass
class _Tally(Tally):
    levels: Levels = dataclasses.field(default_factory=Levels)
    children: int = 0
    children_peak: int = 0
    children_fault: str | None = None
    children_by_resident_set: bool = False


class CpuMemoryProfiler(TallyingProfiler[_Tally]):
    """The process's resident memory by action, whichever thread or library took it.

    With `children`, the private memory of the processes that it started is sampled too.
    `reset_peaks` makes every peak exact, by resetting the mark that `ru_maxrss` reads.
    """

    kind = "cpu_memory"

    def __init__(
        self,
        dirpath: Folder = None,
        filename: str | None = None,
        *,
        warmup: int = 0,
        children: bool = False,
        reset_peaks: bool = False,
        **common: Unpack[CommonOptions],
    ) -> None:
        super().__init__(dirpath, filename, warmup, **common)
        self._children = children
        self._reset_peaks = reset_peaks

    def result(self) -> Result:
        with TALLY_LOCK:
            rows = [self._row(action, tally) for action, tally in self._tallies.items()]
            is_rough = any(tally.children_by_resident_set for tally in self._tallies.values())
        rows.sort(key=lambda row: -(row["rise_bytes"] or 0))
        how = method(gauge_of("cpu"), self._reset_peaks)
        how += "; children sampled" if self._children else ""
        how += ", with the pages that they share" if is_rough else ""
        return Result(
            kind=self.kind,
            summary={"steps": self.steps or None, "method": how},
            tables={"actions": rows},
        )

    def _row(self, action: str, tally: _Tally) -> Row:
        row = {"action": action, "count": tally.count, **tally.levels.columns()}
        reason = tally.reason
        if self._children:
            reason = reason or tally.children_fault
            reason = reason or (None if tally.children else "no child process was seen")
            row["children"] = tally.children if tally.count else None
            row["children_peak_bytes"] = None if reason else tally.children_peak
        return {**row, "reason": reason}

    def _new_tally(self) -> _Tally:
        return _Tally()

    def _measurement(self, action: str, tally: _Tally) -> _Call:
        return _Call(tally, _Children() if self._children else None, self._reset_peaks)


class _Call:
    def __init__(self, tally: _Tally, children: _Children | None, reset_peaks: bool) -> None:
        self._tally = tally
        self._own = CallLevels(gauge_of("cpu"), reset_peaks)
        self._children = children

    def resume(self) -> None:
        if self._children:
            self._children.resume()
        self._own.resume()

    def pause(self) -> None:
        self._own.pause()
        if self._children:
            self._children.pause()

    def record(self) -> None:
        tally, children = self._tally, self._children
        with TALLY_LOCK:
            tally.count += 1
            tally.levels = tally.levels.with_call(self._own.levels)
            if children:
                tally.children = max(tally.children, children.most)
                tally.children_peak = max(tally.children_peak, children.peak_bytes)
                tally.children_fault = tally.children_fault or children.fault
                tally.children_by_resident_set |= children.by_resident_set


class _Children:
    """Counts private pages only: a forked worker's resident set holds the parent's over again."""

    def __init__(self) -> None:
        self.most = self.peak_bytes = 0
        self.fault: str | None = None
        self.by_resident_set = False

    def resume(self) -> None:
        self._paused = threading.Event()
        self._sampler = threading.Thread(target=self._keep_sampling, daemon=True)
        self._sampler.start()

    def pause(self) -> None:
        self._paused.set()
        self._sampler.join()
        self._sample()

    def _keep_sampling(self) -> None:
        while not self._paused.wait(_CHILDREN_SAMPLE_SECONDS):
            self._sample()

    def _sample(self) -> None:
        sizes = []
        for child in psutil.Process().children(recursive=True):
            if child.pid in helper_pids():
                continue
            try:
                sizes.append(self._bytes_of(child))
            except psutil.NoSuchProcess:  # it ended meanwhile
                continue
            except psutil.AccessDenied:
                self.fault = "the system does not let a child's memory be read"
        self.most, self.peak_bytes = max(self.most, len(sizes)), max(self.peak_bytes, sum(sizes))

    def _bytes_of(self, child: psutil.Process) -> int:
        try:
            return child.memory_full_info().uss
        except psutil.AccessDenied:  # macOS shows another process's pages only to root
            resident = child.memory_info().rss
            self.by_resident_set = True
            return resident
