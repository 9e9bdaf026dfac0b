"""Timing, memory and traces, of models and of the user's own code.

The names in `__all__` are public. They load on first use, so importing this package does not
import torch.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from pipeline.core.lazy import lazy_names

if TYPE_CHECKING:
    from pipeline.profiling.actions.allocations import MemrayProfiler as MemrayProfiler
    from pipeline.profiling.actions.base import NoOpProfiler as NoOpProfiler
    from pipeline.profiling.actions.base import Profiler as Profiler
    from pipeline.profiling.actions.calls import Measurement as Measurement
    from pipeline.profiling.actions.cpu_memory import CpuMemoryProfiler as CpuMemoryProfiler
    from pipeline.profiling.actions.durations import DurationProfiler as DurationProfiler
    from pipeline.profiling.actions.gpu_memory import GpuMemoryProfiler as GpuMemoryProfiler
    from pipeline.profiling.actions.schedule import Schedule as Schedule
    from pipeline.profiling.memory.peak import Peak as Peak
    from pipeline.profiling.memory.peak import peak_memory as peak_memory
    from pipeline.profiling.ops.torch_profiler import TorchProfiler as TorchProfiler
    from pipeline.profiling.timing.calls import compare_calls as compare_calls
    from pipeline.profiling.timing.calls import time_call as time_call
    from pipeline.profiling.timing.figures import Timing as Timing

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
__all__ = list(_HOMES)

__getattr__, __dir__ = lazy_names(__name__, _HOMES)
