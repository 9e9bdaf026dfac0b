"""Timing, memory and traces, of models and of the user's own code.

A profiler measures the actions that you name: `with profiler.profile("step")`, `start` and `stop`,
the decorators `profile` and `profile_methods`, or `profile_iterable`. `result()` gives a `Result`,
`summary()` gives text, and `describe()` prints that or writes it. `close()` writes the files.

- Actions may nest and overlap. Each thread and asyncio task must stop the actions that it starts.
- A recursive call is part of the outermost call, and a call that raises is counted. A generator's
  time excludes its consumer's, and a coroutine's includes what it awaits.
- Put an action around a `torch.compile`d call, since one inside it breaks the graph.
- Files go to `dirpath`, named after `filename` and `worker`, which is the process's rank.
- `warmup` leaves out each action's first calls. `schedule` takes a `Schedule(skip_first, wait,
  warmup, active, repeat)`, as in `torch.profiler`. A step ends at `step()`, or when the action
  `step_on` ends. `summary_every` sends a summary to `output` every so many steps.

| profiler | gives | options |
|---|---|---|
| `DurationProfiler` | `count`, `share`, and the `total`, `mean`, `std`, `min`, `max` and `self` time as `*_seconds`. Self time excludes nested actions | `synchronize="cuda"` waits for the GPU; without it you time only the launches. `clock` |
| `CpuMemoryProfiler` | The whole process's resident memory: `peak_bytes`, `rise_bytes`, `growth_bytes`, `end_bytes`. A peak that is `sampled` may be too low | `children` adds `children_peak_bytes`. `reset_peaks` makes peaks exact, but resets `ru_maxrss` |
| `GpuMemoryProfiler` | The same for torch's allocator, with `reserved_peak_bytes` and `reserved_growth_bytes`. MPS is untried on hardware | `device`, `reset_peaks`. On CUDA, `snapshots`, `snapshot_every` and `snapshot(label)` save the last `history` events |
| `MemrayProfiler` | The tables `leaks` and `allocations` by line, for one `action`. A returned value or a cache counts as a leak | `calls`, `min_bytes`, `small_objects`, `native`. Needs the extra `memray` |

The root key `profiler` puts one on an experiment's stages, as in `profiler.kind=memray
'profiler.stages=[calib]' +profiler.native=true`. Its files go to `stages/ID/profiler/`. The kinds
are `cpu_memory`, `gpu_memory`, `memray`, `torch`, or the dotted path of your subclass of
`Profiler`, which defines `kind`, `result`, and a `measure` that returns this package's
`Measurement`. Stages that measure time cannot be profiled.
"""  # noqa: E501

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
