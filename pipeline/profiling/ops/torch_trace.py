"""Records torch's Chrome trace, and reads it as steps of operators with their costs."""

from __future__ import annotations

import bisect
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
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
_ON_DEVICE = ("kernel", "gpu_memcpy", "gpu_memset")
_LAUNCHES = ("cuda_runtime", "cuda_driver")
_PLUMBING = ("_call_impl", "_wrapped_call_impl")
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
DEVICE_WORK = "<launched outside torch>"


def is_profiled_on_gpu(device: str) -> bool:
    if device_type(device) == "mps":
        raise DeviceAbsentError("torch's profiler does not see the kernels that run on mps")
    return device_type(device) == "cuda"


class Recording:
    """A run of torch's profiler. It warms up once created, and records from `start` to `stop`."""

    _current: Recording | None = None  # torch does not report a profiler that is still warming up

    def __init__(self, detail: Detail, on_gpu: bool) -> None:
        if self.is_taken():
            raise InputError(
                "torch's profiler is already running, and a process can have only one. Close the "
                "other profiler first."
            )
        self.labels: list[Any] = []
        self.is_started = False
        self._profiler = torch.profiler.profile(
            activities=[ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if on_gpu else [])],
            record_shapes=detail.shapes or detail.flops,
            profile_memory=detail.memory,
            with_stack=detail.stacks,
        )
        # Kineto reads its log level once, and otherwise prints a line at every start and stop.
        is_set = _LOG_LEVEL in os.environ
        os.environ.setdefault(_LOG_LEVEL, "6")
        try:
            self._profiler.prepare_trace()
        finally:
            if not is_set:
                del os.environ[_LOG_LEVEL]
        Recording._current = self

    @staticmethod
    def is_taken() -> bool:
        return Recording._current is not None or torch.autograd._profiler_enabled()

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
        """Stop and return the trace. Each mark has its index in `labels` as the argument `mark`."""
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


@dataclass(eq=False)
class Span:
    """A stretch of one thread's time, in nanoseconds, with the stretches inside it."""

    name: str
    start: int
    end: int
    args: Mapping[str, Any] = field(default_factory=dict)
    children: list[Span] = field(default_factory=list)
    device_ns: int = 0  # the time of the kernels that it launched itself, not through children
    allocated_bytes: int = 0  # likewise without its children

    @property
    def host_ns(self) -> int:
        return self.end - self.start

    def walk(self) -> Iterator[Span]:
        yield self
        for child in self.children:
            yield from child.walk()


@dataclass(frozen=True)
class Call:
    """An operator that no other operator called."""

    op: Span
    marks: list[Span]  # the marks that it ran in, from its step inwards
    stack: tuple[str, ...]


@dataclass
class Step:
    mark: Span
    calls: list[Call] = field(default_factory=list)


def read_steps(trace: Mapping[str, Any], on_gpu: bool) -> list[Step]:
    """A step is an outermost mark. Operators of any thread are assigned to marks by their time,
    since a backward pass on a GPU has its own thread."""
    by_category: dict[str, list[Any]] = defaultdict(list)
    for event in trace["traceEvents"]:
        by_category[event.get("cat")].append(event)
    marks = _nested(filter(_is_mark, by_category["user_annotation"]))
    ops, frames = (_by_thread(by_category[name]) for name in ("cpu_op", "python_function"))
    for event in _allocations(by_category["cpu_instant_event"], on_gpu):
        for op in _containing(ops.get(event["tid"], []), _nanoseconds(event["ts"]))[-1:]:
            op.allocated_bytes += max(event["args"]["Bytes"], 0)
    strays = _add_device_time(ops, by_category)
    steps = {mark: Step(mark) for mark in marks}
    outermost = [(op, thread) for thread, own in ops.items() for op in own] + strays
    for op, thread in sorted(outermost, key=lambda item: item[0].start):
        if around := _marks_of(op, marks):
            stack = _stack(_containing(frames.get(thread, []), op.start), around[0])
            steps[around[0]].calls.append(Call(op, around, stack))
    return list(steps.values())


def live_bytes(trace: Mapping[str, Any], on_gpu: bool) -> tuple[int, dict[int, tuple[int, int]]]:
    """The peak of the live bytes that were allocated during the trace. Also, for each mark's
    number, the live bytes at the mark's end and their peak inside it."""
    events = trace["traceEvents"]
    blocks: dict[int, int] = {}
    moments, levels = [], [0]
    for event in sorted(_allocations(events, on_gpu), key=lambda event: event["ts"]):
        address, size = event["args"]["Addr"], max(event["args"]["Bytes"], 0)
        moments.append(_nanoseconds(event["ts"]))
        levels.append(levels[-1] - blocks.get(address, 0) + size)
        blocks[address] = size
    by_mark = {}
    for mark in map(_span, filter(_is_mark, events)):
        first, last = (bisect.bisect_right(moments, moment) for moment in (mark.start, mark.end))
        by_mark[mark.args["mark"]] = levels[last], max(levels[first : last + 1])
    return max(levels), by_mark


def _is_mark(event: Mapping[str, Any]) -> bool:
    return event.get("cat") == "user_annotation" and "mark" in event.get("args", {})


def _allocations(events: Iterable[Any], on_gpu: bool) -> Iterator[Any]:
    """The memory events of the device. A release has negative `Bytes`."""
    own = (event for event in events if event.get("name") == "[memory]")
    return (event for event in own if (event["args"]["Device Type"] != 0) == on_gpu)


def _span(event: Mapping[str, Any]) -> Span:
    start = _nanoseconds(event["ts"])
    return Span(event["name"], start, start + _nanoseconds(event["dur"]), event.get("args", {}))


def _nanoseconds(microseconds: float) -> int:
    return round(microseconds * 1000)


def _by_thread(events: Iterable[Mapping[str, Any]]) -> dict[Any, list[Span]]:
    threads = defaultdict(list)
    for event in events:
        threads[event["tid"]].append(event)
    return {thread: _nested(own) for thread, own in threads.items()}


def _nested(events: Iterable[Mapping[str, Any]]) -> list[Span]:
    roots: list[Span] = []
    unfinished: list[Span] = []
    for span in sorted(map(_span, events), key=lambda span: (span.start, -span.end)):
        while unfinished and unfinished[-1].end <= span.start:
            unfinished.pop()
        (unfinished[-1].children if unfinished else roots).append(span)
        unfinished.append(span)
    return roots


def _containing(spans: Sequence[Span], moment: int) -> list[Span]:
    """The spans that contain the moment, outermost first."""
    position = bisect.bisect_right(spans, moment, key=lambda span: span.start)
    if position and moment < (span := spans[position - 1]).end:
        return [span, *_containing(span.children, moment)]
    return []


def _marks_of(op: Span, marks: Sequence[Span]) -> list[Span]:
    """The marks that an operator belongs to. An autograd Function lies around its marks instead."""
    around = _containing(marks, op.start)
    if len(around) == 1:
        inner = around[0].children
        position = bisect.bisect_left(inner, op.start, key=lambda span: span.start)
        around += [mark for mark in inner[position : position + 1] if mark.end <= op.end]
    return around


def _stack(frames: Sequence[Span], step: Span) -> tuple[str, ...]:
    """The Python calls, without those that last the whole step, which every operator shares."""
    own = (frame for frame in frames if frame.start >= step.start or frame.end < step.end)
    return tuple(_ADDRESS.sub("", f.name) for f in own if not f.name.endswith(_PLUMBING))


def _add_device_time(
    ops: Mapping[Any, list[Span]], by_category: Mapping[str, list[Any]]
) -> list[tuple[Span, Any]]:
    """Add each GPU kernel's time to the operator that launched it. A kernel that no operator
    launched, as in a CUDA graph's replay, is returned as a span of its own, with its thread."""
    spans = (span for own in ops.values() for op in own for span in op.walk())
    by_id = {span.args["External id"]: span for span in spans if "External id" in span.args}
    launches = {e["args"]["correlation"]: e for name in _LAUNCHES for e in by_category[name]}
    strays = []
    for kernel in (event for name in _ON_DEVICE for event in by_category[name]):
        op = by_id.get(kernel["args"].get("External id"))
        if op is None:
            launch = launches.get(kernel["args"].get("correlation"), kernel)
            moment = _nanoseconds(launch["ts"])
            around = _containing(ops.get(launch["tid"], []), moment)
            op = around[-1] if around else Span(DEVICE_WORK, moment, moment)
            strays += [] if around else [(op, launch["tid"])]
        op.device_ns += _nanoseconds(kernel["dur"])
    return strays
