"""What is timed, and its clock: the host's, or events on a CUDA stream."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from pipeline.core.errors import InputError, describe
from pipeline.models import devices
from pipeline.profiling.timing.settings import Launch, Sync

Call = Callable[[], Any]
_CALLS_BEFORE_CAPTURE = 3  # first calls choose kernels and allocate, which capture forbids
_HIGH_PRIORITY = -1


class Timer:
    """Times by the host's clock. `synchronize` waits for the device, if the call itself does
    not."""

    name = "wall"

    def __init__(
        self, synchronize: Call | None = None, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self.sync: str | None = "each" if synchronize else None
        self._synchronize, self._clock = synchronize, clock

    def active(self) -> AbstractContextManager[Any]:
        """The context that timed calls must be made in."""
        return nullcontext()

    def time(self, call: Call, most: int) -> list[float]:
        """Time between one and `most` calls, up to the next wait for the device. Returns their
        seconds."""
        return [self.on_host(call)]

    def on_host(self, call: Call) -> float:
        synchronize, clock = self._synchronize, self._clock
        if synchronize:
            synchronize()  # work that was queued earlier must not count
        start = clock()
        call()
        if synchronize:
            synchronize()
        return clock() - start


@dataclass
class Subject:
    calls: Sequence[Call]  # one for each input of a pool, made in rotation
    timer: Timer = field(default_factory=Timer)
    # Runs after the first call, and returns the calls to time, such as a CUDA graph's replays.
    prepare: Callable[[Sequence[Call]], Sequence[Call]] = list
    facts: dict[str, Any] = field(default_factory=dict)  # fields of its Timing
    is_rough: bool = False  # its time is not to be quoted, so a few slow calls are enough


def torch_subject(calls: Sequence[Call], launch: Launch) -> Subject:
    """A subject for torch calls, which may return before their device is done."""
    device = launch.device
    if not launch.on_cuda:
        return Subject(calls, Timer(devices.synchronizer(device) if device == "mps" else None))
    timer = EventTimer(stream_for(launch.stream, device), launch.sync)
    return Subject(calls, timer, partial(captured, device=device) if launch.replays else list)


def stream_for(choice: Any, device: str) -> torch.cuda.Stream:
    if choice == "default":
        return torch.cuda.current_stream(device)
    if isinstance(choice, str):
        return torch.cuda.Stream(device, _HIGH_PRIORITY if choice == "high_priority" else 0)
    if choice.device != torch.cuda.current_stream(device).device:
        raise InputError(f"the stream belongs to {choice.device}, not to {device}")
    return choice


class EventTimer(Timer):
    name = "cuda_events"

    def __init__(self, stream: torch.cuda.Stream, sync: Sync) -> None:
        super().__init__(partial(torch.cuda.synchronize, stream.device))
        self.sync = sync
        self._stream = stream
        self._events: list[Any] = []

    @contextmanager
    def active(self) -> Iterator[None]:
        with torch.cuda.device(self._stream.device), torch.cuda.stream(self._stream):
            yield

    def time(self, call: Call, most: int) -> list[float]:
        count = most if self.sync == "end" else 1
        while len(self._events) <= count:
            self._events.append(torch.cuda.Event(enable_timing=True))
            self._events[-1].record(self._stream)  # an event is only made when first recorded
        marks = self._events[: count + 1]
        torch.cuda.synchronize(self._stream.device)  # work that was queued earlier must not count
        marks[0].record(self._stream)
        for mark in marks[1:]:
            call()
            mark.record(self._stream)
        torch.cuda.synchronize(self._stream.device)
        return [start.elapsed_time(end) / 1000 for start, end in itertools.pairwise(marks)]


def captured(calls: Sequence[Call], device: str) -> list[Call]:
    """Each call as the replay of a CUDA graph, which holds its output buffers."""
    with torch.cuda.device(device):
        side, pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            for _ in range(_CALLS_BEFORE_CAPTURE):
                calls[0]()
            return [_replay(call, side, pool) for call in calls]


def _replay(call: Call, stream: torch.cuda.Stream, pool: Any) -> Call:
    graph = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.graph(graph, pool, stream):
            # Keep the tensors alive, since the graph holds only their addresses.
            held = call(), call
    except Exception as error:
        cause = describe(error.__context__ or error)  # ending a broken capture fails too
        raise InputError(
            "the call cannot be captured as a CUDA graph, which forbids waiting for the GPU, as "
            f"`.item()` does. Set `cuda_graph` to false. {cause}"
        ) from error

    def replay() -> Any:
        graph.replay()
        return held[0]

    return replay
