"""The most memory that one call holds at once, over what was held before it."""

import gc
import mmap
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic import NonNegativeInt

from pipeline.core.configs.keywords import checks_keywords
from pipeline.core.errors import InputError
from pipeline.models import devices
from pipeline.models.device_names import device_type
from pipeline.profiling.memory.gauges import Watch, gauge_of, method_of, resetting_peaks
from pipeline.profiling.memory.heap import large_blocks_from_the_system
from pipeline.profiling.ops.events import Detail
from pipeline.profiling.ops.torch_trace import Recording, live_bytes

Call = Callable[[], Any]

_PAGE_ROUNDING = 1.05  # a large block ends in a page that it only partly fills
_LEAST_RESOLUTION = 2**20


@dataclass(frozen=True)
class Peak:
    """`peak_bytes` is None where nothing could be measured, and `reason` then says why."""

    device: str
    peak_bytes: int | None
    method: str | None
    resident_bytes: int | None = None  # the rise of the process's resident set, on the CPU
    reason: str | None = None


@checks_keywords
def peak_memory(
    function: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    device: str = "cpu",
    warmup: NonNegativeInt = 1,
    reset_peaks: bool = False,
) -> Peak:
    """The most memory that `function(*args, **kwargs)` adds on a device, its result included.

    The arguments and a module's weights do not count. The function is called `warmup` times first,
    so what a library sets up once is left out. It is then called once for each meter, in this
    process: twice on the CPU. If no meter saw anything, `peak_bytes` is None, with a `reason`.

    By default your own `max_memory_allocated()` and `ru_maxrss` are left alone, so the resident set
    and a GPU's allocator are sampled, and `method` says so. `reset_peaks=True` resets those
    counters and misses no spike. glibc's `M_MMAP_THRESHOLD` is left at 32 MiB. Raises
    DeviceAbsentError if the device is not available.
    """
    if not callable(function):
        raise InputError(f"peak_memory needs a function to call, not a {type(function).__name__}")
    if not isinstance(args, tuple | list):
        raise InputError(
            f"args should be a tuple of arguments, not a {type(args).__name__}. Write (x,) for one."
        )
    device = devices.resolve(device)
    devices.require_torch_device(device)
    call = partial(function, *args, **(kwargs or {}))
    with resetting_peaks(reset_peaks):
        peak = measure_peak(lambda: call, device, warmup)
    if peak.peak_bytes == 0:
        reason = (
            f"no allocation on {device} was seen during the call. It may run on another device, "
            "allocate too little outside torch, or reuse a memory pool of its own. warmup=0 would "
            "show the first use of such a pool."
        )
        return Peak(device, None, None, reason=reason)
    return peak


def measure_peak(prepare: Callable[[], Call], device: str, warmup: int = 1) -> Peak:
    """`prepare` returns a fresh call each time. What `prepare` itself allocates does not count."""
    for _ in range(warmup):
        prepare()()
    gauge, rise, counted = gauge_of(device), gauge_rise(prepare(), device), None
    is_cpu = device_type(device) == "cpu"
    if gauge.mark and not is_cpu:
        return Peak(device, rise, method_of(gauge))
    if not Recording.is_taken():
        call = prepare()
        with Recording(Detail(memory=True), on_gpu=False) as recording:
            recording.start()
            call()
            counted, _ = live_bytes(recording.stop(), on_gpu=not is_cpu)
    if is_cpu:
        return with_resident(counted, "torch allocator", rise)
    if counted and counted >= rise:
        return Peak(device, counted, gauge.name)
    if not rise:
        return Peak(device, None, None, reason=f"no sample saw an allocation on {device}")
    return Peak(device, rise, method_of(gauge))


def gauge_rise(call: Call, device: str) -> int:
    gc.collect()  # otherwise older garbage could be freed during the call
    wait = devices.synchronizer(device)
    wait()
    with large_blocks_from_the_system(), Watch(gauge_of(device)) as watch:
        result = call()  # held until the last reading, which may be the sampler's only one
        wait()
    del result
    return watch.rise_bytes


def with_resident(counted: int | None, allocator: str, rise: int) -> Peak:
    """Choose between an allocator's count and the resident set. The count is exact, but misses what
    a kernel or numpy allocates elsewhere. The resident set sees that too, but coarsely, so it is
    used only where it is clearly higher."""
    # Linux counts pages on each core, and adds them up in batches.
    cores = os.cpu_count() or 1
    resolution = _LEAST_RESOLUTION + min(cores, 16) * max(32, 2 * cores) * mmap.PAGESIZE
    resident = rise if rise > resolution else None
    if rise > (counted or 0) * _PAGE_ROUNDING + resolution:
        return Peak("cpu", rise, method_of(gauge_of("cpu")), resident)
    if counted is None:
        reason = (
            f"the {allocator} cannot be read here, and the resident set rose by less than its "
            f"resolution of {resolution / 1e6:.1f} MB"
        )
        return Peak("cpu", None, None, reason=reason)
    return Peak("cpu", counted, allocator, resident)
