"""What a runtime's profiler is asked to record, and what it reports. Stage options read this, so
it needs no torch."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

Preset = Literal["light", "standard", "detailed"]
# integer: computes on quantized values. float: computes on floats. conversion: quantizes,
# dequantizes or finds a range. other: moves data, or is the runtime's own work between kernels.
Role = Literal["integer", "float", "conversion", "other"]

RUNTIME = "<runtime>"  # the kernel name for the time between kernels
_SLOW_SECONDS = 0.05


@dataclass(frozen=True)
class Event:
    """One kernel's work in one step. A figure that was not measured is None."""

    layer: str  # the shared name. A fused group has that of its last member
    op: str  # the layer's type, such as `Conv2d`, or else the runtime's operator
    kernel: str  # as the runtime calls it: `aten::mkldnn_convolution`, `QLinearConv`
    role: Role
    self_ms: float  # on the device that is profiled, without the kernels that it calls
    call: int = 0
    covers: tuple[str, ...] = ()  # every member of a fused group; empty means the layer alone
    host_ms: float | None = None  # on a GPU: the host's time in launching it
    allocated_bytes: int | None = None  # what it allocates, freed later or not
    flops: int | None = None  # twice the multiply-accumulates of a conv or a matrix product
    uncounted: str | None = None  # why a conv or a matrix product has no `flops`
    shapes: str | None = None  # its input shapes: `[[1, 3, 8, 8], [4, 3, 3, 3]]`
    stack: tuple[str, ...] = ()  # the Python calls that led to it, outermost first


@dataclass
class Window:
    """The active steps of one repeat of the schedule. A step is one call of the model."""

    steps: list[list[Event]]
    trace: dict[str, Any]  # the runtime's own Chrome trace
    # Why a field of Event that was asked for is None throughout: {"stack": "..."}.
    not_measured: dict[str, str] = field(default_factory=dict)
    provider: str | None = None  # the provider that really ran it


@dataclass(frozen=True)
class Detail:
    """What is recorded besides time. Each of these slows the profiled run."""

    shapes: bool = False
    flops: bool = False
    memory: bool = False
    stacks: bool = False

    @classmethod
    def of(cls, preset: Preset, **overrides: bool | None) -> Detail:
        """The preset's settings, replaced by any overrides that are not None."""
        some, most = preset != "light", preset == "detailed"
        given = {name: value for name, value in overrides.items() if value is not None}
        return replace(cls(shapes=most, flops=some, memory=some, stacks=most), **given)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """How a model is profiled, in the terms of a `Schedule`. A step is one call."""

    skip_first: int = 2
    wait: int = 0
    warmup: int = 1
    active: int = 5
    repeat: int = 2
    may_shorten: bool = False
    threads: int = 1
    detail: Detail = Detail()

    def skip(self, step: Callable[[], object], on_gpu: bool = False) -> Plan:
        """Run the skipped steps, and return the plan for the rest. A slow model gets fewer steps,
        since its time varies little. On a GPU it keeps one warm-up step, as that profiler starts
        slowly."""
        seconds = 0.0
        for _ in range(self.skip_first):
            start = time.perf_counter()
            step()
            seconds = time.perf_counter() - start
        is_slow = self.may_shorten and seconds > _SLOW_SECONDS
        return replace(self, warmup=int(on_gpu), active=3, repeat=1) if is_slow else self
