"""Reads each device's memory in use, and its peak over a stretch of code."""

from __future__ import annotations

import functools
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil

from pipeline.models.device_names import device_index, device_type

_STATUS, _CLEAR_REFS = Path("/proc/self/status"), Path("/proc/self/clear_refs")
_RESET_HIGH_WATER_MARK = "5"  # see proc(5)
_SAMPLE_SECONDS = 0.001
_LOCK = threading.RLock()
_OPEN: list[Watch] = []
_MAY_RESET = ContextVar("may_reset", default=False)
_sampler: threading.Thread | None = None


@dataclass(frozen=True)
class Mark:
    """A high-water mark that the system keeps, which catches even the shortest spike."""

    read: Callable[[], int]
    reset: Callable[[], object]


@dataclass(frozen=True, eq=False)
class Gauge:
    name: str
    in_use: Callable[[], int]
    mark: Mark | None  # without one, the peak has to be sampled


def gauge_of(device: str) -> Gauge:
    """The device's gauge, which is one object for all of its names. The CPU's needs no torch."""
    return _gauge(device_type(device), device_index(device))


def reserved_gauge_of(device: str) -> Gauge:
    """What torch holds of a GPU's memory, whether tensors use it or not."""
    return _reserved(device_type(device), device_index(device))


@functools.cache
def _reserved(kind: str, index: int) -> Gauge:
    from torch import mps

    if kind == "mps":
        return Gauge("MPS driver", mps.driver_allocated_memory, None)
    return _cuda("CUDA allocator's reserve", "reserved", index)


@functools.cache
def _gauge(kind: str, index: int) -> Gauge:
    if kind == "cuda":
        return _cuda("CUDA allocator", "allocated", index)
    return _resident() if kind == "cpu" else _mps()


def _resident() -> Gauge:
    mark = Mark(lambda: _status("VmHWM"), lambda: _CLEAR_REFS.write_text(_RESET_HIGH_WATER_MARK))
    try:
        _CLEAR_REFS.open("w").close()  # with nothing written, it resets nothing
        mark.read()
    except OSError:  # not Linux, or a sandbox that hides it
        return Gauge("resident set", lambda: psutil.Process().memory_info().rss, None)
    return Gauge("resident set", lambda: _status("VmRSS"), mark)


def _status(field: str) -> int:
    found = re.search(rf"^{field}:\s*(\d+) kB".encode(), _STATUS.read_bytes(), re.MULTILINE)
    if found is None:
        raise OSError(f"{_STATUS} has no {field}")
    return int(found[1]) * 1024


def _cuda(name: str, level: str, index: int) -> Gauge:
    from torch import cuda

    cuda.init()  # the statistics cannot be reset until CUDA is initialised
    now, most, reset = f"memory_{level}", f"max_memory_{level}", "reset_peak_memory_stats"
    in_use, *mark = (functools.partial(getattr(cuda, it), index) for it in (now, most, reset))
    return Gauge(name, in_use, Mark(*mark))


def _mps() -> Gauge:
    from torch import accelerator, mps

    mark = Mark(accelerator.max_memory_allocated, accelerator.reset_peak_memory_stats)
    try:
        mark.read()
    except RuntimeError:  # older versions of torch keep no statistics for it
        return Gauge("MPS allocator", mps.current_allocated_memory, None)
    return Gauge("MPS allocator", accelerator.memory_allocated, mark)


@contextmanager
def resetting_peaks(allowed: bool = True) -> Iterator[None]:
    """Allow the watches that are created inside this context to reset the high-water marks.

    A gauge has one mark, which the user's `max_memory_allocated()` or `ru_maxrss` reads too. So use
    this only in a process of our own, or when the user asks for it.
    """
    token = _MAY_RESET.set(allowed)
    try:
        yield
    finally:
        _MAY_RESET.reset(token)


def method_of(gauge: Gauge) -> str:
    """The name of the method by which a watch created now would find the peak."""
    return gauge.name if gauge.mark and _MAY_RESET.get() else f"{gauge.name}, sampled"


class Watch:
    """Finds a gauge's peak between `start` and `stop`. Watches may nest and overlap.

    All figures are levels of the gauge, which on the CPU covers the whole process. A mark that is
    not reset shows only a peak above the earlier ones, so lower peaks are sampled.
    """

    def __init__(self, gauge: Gauge) -> None:
        self.gauge = gauge
        self.start_bytes = self.end_bytes = self.peak_bytes = 0
        self._resets = gauge.mark is not None and _MAY_RESET.get()
        self._earlier_peak = 0

    @property
    def rise_bytes(self) -> int:
        return self.peak_bytes - self.start_bytes

    @property
    def ceiling_bytes(self) -> float:
        """The most that the true peak can be."""
        if self.gauge.mark is None:
            return float("inf")
        return self.peak_bytes if self._resets else max(self.peak_bytes, self._earlier_peak)

    @property
    def is_sampled(self) -> bool:
        return self.peak_bytes < self.ceiling_bytes

    def start(self) -> Self:
        global _sampler
        with _LOCK:
            if mark := self.gauge.mark:
                if self._resets:
                    # Save every gauge's mark, since one reset clears both of CUDA's marks.
                    for watch in _OPEN:
                        watch._take_in_mark()
                    mark.reset()
                self._earlier_peak = mark.read()
            self.start_bytes = self.peak_bytes = self.gauge.in_use()
            _OPEN.append(self)
            if not self._resets and not (_sampler and _sampler.is_alive()):
                _sampler = threading.Thread(target=_keep_sampling, daemon=True)
                _sampler.start()
        return self

    def stop(self) -> None:
        with _LOCK:
            self.end_bytes = self.gauge.in_use()
            self._take_in_mark()
            _share(self.gauge, self.end_bytes)
            _OPEN.remove(self)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *error: object) -> None:
        self.stop()

    def _take_in_mark(self) -> None:
        """Count the high-water mark if it has moved since this watch began, by a rise or a
        reset."""
        if self.gauge.mark and (high := self.gauge.mark.read()) != self._earlier_peak:
            self.peak_bytes = max(self.peak_bytes, high)


def _keep_sampling() -> None:
    global _sampler
    while True:
        time.sleep(_SAMPLE_SECONDS)
        with _LOCK:
            gauges = {watch.gauge for watch in _OPEN if not watch._resets}
            if not gauges:
                _sampler = None
                return
            for gauge in gauges:
                _share(gauge, gauge.in_use())


def _share(gauge: Gauge, level: int) -> None:
    for watch in _OPEN:
        if watch.gauge is gauge:
            watch.peak_bytes = max(watch.peak_bytes, level)


# Otherwise a loader's worker could inherit the lock while it is held.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_LOCK.acquire, after_in_parent=_LOCK.release, after_in_child=_LOCK.release
    )
