"""What one torch call holds during each named range of it, and as the range ends."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

from torch.profiler import record_function

from pipeline.models.device_names import device_type
from pipeline.profiling.memory.allocations import record_allocations
from pipeline.profiling.memory.gauges import Gauge, gauge_of
from pipeline.profiling.memory.watch import Watch

Levels = Mapping[str, tuple[int, int | None]]  # by range: at its end, and the most inside it


class LayerMeter(Protocol):
    def range(self, name: str) -> AbstractContextManager[Any]: ...

    def run(self, call: Callable[[], Any]) -> Levels: ...


def layer_meter(device: str) -> LayerMeter:
    # On a GPU the profiler misses releases between operators, and the allocator keeps a count.
    return _FromProfiler() if device_type(device) == "cpu" else FromGauge(gauge_of(device))


class _FromProfiler:
    def range(self, name: str) -> AbstractContextManager[Any]:
        return record_function(name)

    def run(self, call: Callable[[], Any]) -> Levels:
        ledger = record_allocations(call, "cpu")
        return ledger.ranges if ledger is not None and ledger.peak_bytes else {}


class FromGauge:
    def __init__(self, gauge: Gauge) -> None:
        self._gauge = gauge
        self._before = 0
        self._levels: dict[str, tuple[int, int | None]] = {}

    @contextmanager
    def range(self, name: str) -> Iterator[None]:
        with Watch(self._gauge) as watch:
            yield
        at_end, inside = self._levels.get(name, (0, 0))
        most = max(inside or 0, watch.peak_bytes - self._before)
        # Samples would miss the scratch memory of a short layer.
        known = None if watch.is_sampled or inside is None else most
        self._levels[name] = max(at_end, watch.end_bytes - self._before), known

    def run(self, call: Callable[[], Any]) -> Levels:
        gc.collect()  # or garbage from before could be freed in the middle of the call
        self._before, self._levels = self._gauge.in_use(), {}
        call()
        return self._levels
