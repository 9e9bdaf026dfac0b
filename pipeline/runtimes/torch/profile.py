"""Profiles a torch model by layer, without touching the call that is measured.

Hooks and ranges around layers would cost time, and switch off fused kernels. So the steps are the
plain call that `latency` times. One more call, which is not timed, marks every torch function with
its layer. It runs the same operators in the same order, so its layers and shapes are copied over.
"""

from __future__ import annotations

import dataclasses
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from pipeline.core.errors import InputError
from pipeline.core.results import NO_LAYER
from pipeline.data.batch import Batch
from pipeline.models.base import Model
from pipeline.models.devices import synchronizer
from pipeline.models.scopes import Scope
from pipeline.models.state import torch_threads
from pipeline.profiling.ops.events import Detail, Event, Plan, Window
from pipeline.profiling.ops.torch_events import EventMaker, packed_macs
from pipeline.profiling.ops.torch_trace import (
    DEVICE_WORK,
    Call,
    Recording,
    Step,
    is_profiled_on_gpu,
    read_steps,
)

_NO_SCOPE = Scope(None)


def profile(model: Model, batch: Batch, plan: Plan) -> list[Window]:
    on_gpu, wait = is_profiled_on_gpu(model.device), synchronizer(model.device)
    with model.backend.timed_call(model, batch, plan.threads) as call:

        def step(count: int = 1) -> None:
            for _ in range(count):
                call()
                wait()

        plan = plan.skip(step, on_gpu)
        traces = [_record(step, plan, on_gpu) for _ in range(plan.repeat)]
    maker = EventMaker(plan.detail, on_gpu)
    with torch_threads(plan.threads):
        described = _describe(model, batch, maker)
    return [_window(trace, described, maker) for trace in traces]


def _record(step: Callable[[int], None], plan: Plan, on_gpu: bool) -> dict[str, Any]:
    step(plan.wait)
    with Recording(dataclasses.replace(plan.detail, flops=False), on_gpu) as recording:
        step(plan.warmup)
        recording.start()
        for number in range(plan.active):
            with recording.mark(f"step {number}"):
                step(1)
        return recording.stop()


def _describe(model: Model, batch: Batch, maker: EventMaker) -> list[Event]:
    packed: dict[int, Any] = {}  # by the number of the mark

    def around(scope: Scope, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        number = len(recording.labels)
        with recording.mark(scope):
            result = function(*args, **kwargs)
        packed[number] = packed_macs(function, args, result)
        return result

    with Recording(Detail(shapes=True), on_gpu=False) as recording:
        with _uncompiled(), model.scoped_call(batch, around) as call:
            call()  # a first call may fill caches
            recording.start()
            with recording.mark(_NO_SCOPE):
                call()
        [step] = read_steps(recording.stop(), on_gpu=False)
    marked = ((call.marks[-1].args["mark"], call.op) for call in step.calls)
    return [maker.describe(recording.labels[n], op, packed.get(n)) for n, op in marked]


def _uncompiled() -> AbstractContextManager[Any]:
    """Turn off `torch.compile`, which would compile the marks. It is not imported just for that."""
    is_loaded = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if is_loaded else nullcontext()


def _window(trace: dict[str, Any], described: Sequence[Event], maker: EventMaker) -> Window:
    window, on_gpu = Window([], trace), maker.on_gpu
    for step in read_steps(trace, on_gpu):
        if on_gpu and not any(span.device_ns for call in step.calls for span in call.op.walk()):
            raise InputError(
                "torch's profiler saw no kernel on the GPU. It needs CUPTI, which another profiler "
                "such as Nsight may be holding."
            )
        calls = list(_matched(step, described))
        events: list[Event] = []
        for call, known in calls:
            if known is None and call.op.name != DEVICE_WORK:
                window.not_measured["layer"] = (
                    f"the model runs different operators, such as {call.op.name}, when its layers "
                    "are observed. A compiled or random part of a model does that"
                )
            events += maker.measured(known or maker.describe(_NO_SCOPE, call.op), call)
        window.steps.append([*events, maker.remainder(NO_LAYER, step.mark.host_ns, events)])
        trace["traceEvents"] += _layer_track(calls)
    return window


def _matched(step: Step, described: Sequence[Event]) -> Iterator[tuple[Call, Event | None]]:
    """Pair the timed operators with the marked ones. If the two runs differ, only their common
    start and end are paired, since in between one conv cannot be told from the next."""
    own = [call for call in step.calls if call.op.name != DEVICE_WORK]
    pairs: dict[int, Event] = {}
    for calls, events in (own, described), (own[::-1], described[::-1]):
        room = min(len(own), len(described)) - len(pairs)
        for call, event in itertools.islice(zip(calls, events, strict=False), room):
            if call.op.name != event.kernel:
                break
            pairs[id(call)] = event
    return ((call, pairs.get(id(call))) for call in step.calls)


def _layer_track(calls: Sequence[tuple[Call, Event | None]]) -> Iterator[dict[str, Any]]:
    """Trace events that show the layers on a row of their own, above their operators."""
    for layer, group in itertools.groupby(calls, lambda pair: pair[1] and pair[1].layer):
        ops = [call.op for call, _ in group]
        if layer not in (None, NO_LAYER):
            times = {"ts": ops[0].start / 1000, "dur": (ops[-1].end - ops[0].start) / 1000}
            yield {"ph": "X", "cat": "layer", "name": layer, "pid": "Layers", "tid": 0, **times}
