"""Timing, memory and traces, of models and of the user's own code.

The names in `__all__` are public. They load on first use, so importing this package does not
import torch.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from pipeline.core.lazy import lazy_names

if TYPE_CHECKING:
    from pipeline.profiling.actions.allocations import MemrayProfiler
    from pipeline.profiling.actions.base import NoOpProfiler, Profiler
    from pipeline.profiling.actions.calls import Measurement
    from pipeline.profiling.actions.cpu_memory import CpuMemoryProfiler
    from pipeline.profiling.actions.durations import DurationProfiler
    from pipeline.profiling.actions.gpu_memory import GpuMemoryProfiler
    from pipeline.profiling.actions.schedule import Schedule
    from pipeline.profiling.memory.peak import Peak, peak_memory
    from pipeline.profiling.ops.torch_profiler import TorchProfiler
    from pipeline.profiling.timing.calls import compare_calls, time_call
    from pipeline.profiling.timing.figures import Timing

_HOMES = {
    "CpuMemoryProfiler": "actions.cpu_memory",
    "DurationProfiler": "actions.durations",
    "GpuMemoryProfiler": "actions.gpu_memory",
    "Measurement": "actions.calls",
    "MemrayProfiler": "actions.allocations",
    "NoOpProfiler": "actions.base",
    "Peak": "memory.peak",
    "Profiler": "actions.base",
    "Schedule": "actions.schedule",
    "Timing": "timing.figures",
    "compare_calls": "timing.calls",
    "peak_memory": "memory.peak",
    "time_call": "timing.calls",
    "TorchProfiler": "ops.torch_profiler",
}
# Written out, since type checkers cannot compute it.
__all__ = [
    "CpuMemoryProfiler",
    "DurationProfiler",
    "GpuMemoryProfiler",
    "Measurement",
    "MemrayProfiler",
    "NoOpProfiler",
    "Peak",
    "Profiler",
    "Schedule",
    "Timing",
    "TorchProfiler",
    "compare_calls",
    "peak_memory",
    "time_call",
]

__getattr__, __dir__ = lazy_names(__name__, _HOMES)
