"""What each device tells of the memory in use, and of the most that was in use."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

from pipeline.models.device_names import device_index, device_type

_STATUS, _CLEAR_REFS = Path("/proc/self/status"), Path("/proc/self/clear_refs")
_RESET_HIGH_WATER_MARK = "5"  # see proc(5)


@dataclass(frozen=True)
class Mark:
    """A high-water mark that the system keeps, so that no spike is too short for it."""

    read: Callable[[], int]
    reset: Callable[[], object]


@dataclass(frozen=True, eq=False)
class Gauge:
    name: str
    in_use: Callable[[], int]
    mark: Mark | None  # without one, the peak has to be sampled


def gauge_of(device: str) -> Gauge:
    """The same object for every name of one device. The CPU's needs no torch."""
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

    cuda.init()  # the statistics cannot be reset before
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
