"""One window of torch's profiler, from its warm-up to its Chrome trace."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import torch
from torch.profiler import ProfilerActivity, record_function

from pipeline.core import scratch
from pipeline.core.errors import DeviceAbsentError, InputError
from pipeline.models.device_names import device_type
from pipeline.profiling.ops.events import Detail

_MARK = "quantscope mark "
_LOG_LEVEL = "KINETO_LOG_LEVEL"


@contextmanager
def quiet_kineto() -> Iterator[None]:
    """Around a profiler's start. Kineto reads its log level once, at the first in a process, and
    otherwise prints a line at every start and stop."""
    is_set = _LOG_LEVEL in os.environ
    os.environ.setdefault(_LOG_LEVEL, "6")
    try:
        yield
    finally:
        if not is_set:
            del os.environ[_LOG_LEVEL]


def is_profiled_on_gpu(device: str) -> bool:
    if device_type(device) == "mps":
        raise DeviceAbsentError("torch's profiler does not see the kernels that run on mps")
    return device_type(device) == "cuda"


class Recording:
    """It warms up from when it is made, and keeps what happens between `start` and `stop`."""

    _current: Recording | None = None  # torch does not tell of one that is still warming up

    def __init__(self, detail: Detail, on_gpu: bool) -> None:
        if Recording._current is not None or torch.autograd._profiler_enabled():
            raise InputError(
                "torch's profiler is running already, and a process has only one. Close the other "
                "profiler first."
            )
        self.labels: list[Any] = []
        self.is_started = False
        self._profiler = torch.profiler.profile(
            activities=[ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if on_gpu else [])],
            record_shapes=detail.shapes or detail.flops,
            profile_memory=detail.memory,
            with_stack=detail.stacks,
        )
        with quiet_kineto():
            self._profiler.prepare_trace()
        Recording._current = self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: object) -> None:
        self.discard()

    def start(self) -> None:
        if not self.is_started:
            self._profiler.start_trace()
        self.is_started = True

    def mark(self, label: Any) -> record_function:
        """A range in the trace, named `str(label)`. It is recorded under a number, since Kineto
        does not escape every name for JSON."""
        self.labels.append(label)
        return record_function(f"{_MARK}{len(self.labels) - 1}")

    def stop(self) -> dict[str, Any]:
        """The trace. Each mark has its place in `labels` as `mark` among its `args`."""
        self.discard()
        with scratch.folder() as folder:
            path = Path(folder) / "trace.json"
            self._profiler.export_chrome_trace(str(path))
            trace = json.loads(path.read_text(encoding="utf-8", errors="replace"), strict=False)
        trace.pop("traceName", None)
        for event in trace["traceEvents"]:
            if event.get("name", "").startswith(_MARK):
                number = int(event["name"].removeprefix(_MARK))
                event["name"] = str(self.labels[number])
                event.setdefault("args", {})["mark"] = number
        return trace

    def discard(self) -> None:
        """Stop the profiler, unless that has been done."""
        if Recording._current is self:
            Recording._current = None
            self.start()  # torch can only stop what it has started
            self._profiler.stop_trace()
