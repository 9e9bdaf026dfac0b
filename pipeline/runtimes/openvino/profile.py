"""Profiles a model by OpenVINO's own counters, under the shared layer names."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from pipeline.core.results import NO_LAYER
from pipeline.data.batch import Batch
from pipeline.models.onnx.macs import UncountableError, count_macs
from pipeline.models.onnx.model import OnnxModel
from pipeline.models.scopes import Scope
from pipeline.profiling.ops.events import RUNTIME, Detail, Event, Plan, Window
from pipeline.runtimes.openvino import library
from pipeline.runtimes.openvino.graph import Kernel, RunGraph

_PRODUCTS = {
    **dict.fromkeys(("Convolution", "GroupConvolution"), "Conv"),
    **dict.fromkeys(("ConvolutionBackpropData", "GroupConvolutionBackpropData"), "ConvTranspose"),
    **{"MatMul": "MatMul", "Einsum": "Einsum"},
}
_UNCOUNTED = "RNNSeq", "RNNCell", "DeformableConvolution", "BinaryConvolution"


def profile(model: OnnxModel, batch: Batch, plan: Plan) -> list[Window]:
    feed = model.feed(batch)
    graph = RunGraph(model, plan.threads, feed, PERF_COUNT=True)
    operations = graph.operations_at(feed) if plan.detail.flops or plan.detail.shapes else {}
    events = {it: _event(it, operations, plan.detail) for it in graph.kernels}
    steps = _steps(graph.compiled.create_infer_request(), feed, events)
    plan, windows = plan.skip(lambda: next(steps)), []
    gaps = {"stack": "OpenVINO runs no Python"} if plan.detail.stacks else {}
    gaps["allocated_bytes"] = "OpenVINO's kernels share buffers that are kept between runs"
    for _ in range(plan.repeat):
        own = [next(steps) for _ in range(plan.wait + plan.warmup + plan.active)][-plan.active :]
        windows.append(Window(own, {"traceEvents": list(_trace(own))}, gaps, graph.provider))
    return windows


def _steps(request: Any, feed: Any, events: Mapping[Kernel, Event]) -> Iterator[list[Event]]:
    """A counter gives only its mean over all runs so far, in whole microseconds. So a step's time
    is the increase in mean × runs."""
    call, runs, seen = library.bound_call(request, feed), 0, Counter[Any]()
    # A Reorder may share its name with another kernel.
    keys = [(it.op.friendly_name, it.type == "Reorder") for it in events]
    while runs := runs + 1:
        call()
        sums, step = Counter[Any](), []
        for it in request.profiling_info:
            sums[it.node_name, it.node_type == "Reorder"] += runs * it.real_time.total_seconds()
        for key, event in zip(keys, events.values(), strict=True):
            seconds = max(sums[key] - seen[key], 0)
            seen[key] += seconds
            step.append(replace(event, self_ms=1000 * seconds))
        between = max(request.latency - sum(it.self_ms for it in step), 0)
        yield [*step, Event(NO_LAYER, "", RUNTIME, "other", between)]


def _trace(steps: list[list[Event]]) -> Iterator[dict[str, Any]]:
    """The counters have no start times, so the kernels are laid end to end."""
    start = 0.0
    for it in (event for step in steps for event in step):
        where = {"ph": "X", "pid": 0, "tid": 0, "ts": start, "dur": 1000 * it.self_ms}
        yield {"name": it.kernel, "args": {"layer": it.layer, "role": it.role}, **where}
        start += 1000 * it.self_ms


def _event(kernel: Kernel, operations: Mapping[Any, list[Any]], detail: Detail) -> Event:
    scope = Scope.of(kernel.members)
    event = Event(scope.layer or NO_LAYER, scope.op or kernel.type, kernel.kernel, kernel.role, 0)
    event = replace(event, call=scope.call, covers=scope.covers)
    own = [op for node in kernel.products or kernel.work for op in operations.get(node, ())]
    products = [op for op in own if op.get_type_name() in _PRODUCTS]
    if detail.shapes and own:
        given = (_shapes(op.inputs()) for op in products or own)
        event = replace(event, shapes=json.dumps(max(given, key=lambda it: len(it[0] or ()))))
    hides_some = kernel.has_bodies or kernel.type in _UNCOUNTED
    hides_some |= any("Attention" in it.op_type for it in kernel.work)
    if detail.flops and (kernel.products or hides_some):
        try:
            if hides_some or len(products) < len(kernel.products):
                raise UncountableError(f"the products inside {event.op} cannot be counted")
            return replace(event, flops=2 * sum(map(_macs, products)))
        except UncountableError as error:
            return replace(event, uncounted=str(error))
    return event


def _shapes(ports: list[Any]) -> list[Any]:
    return [list(it.get_shape()) if it.get_partial_shape().is_static else None for it in ports]


def _macs(op: Any) -> int:
    kind, shapes, attributes = op.get_type_name(), _shapes(op.inputs()), op.get_attributes()
    if kind.startswith("Group") and shapes[1]:
        shapes[1] = shapes[1][1:]  # its first axis counts the groups
    if attributes.get("transpose_a") and shapes[0]:
        shapes[0] = shapes[0][:-1] or shapes[0]
    return count_macs(_PRODUCTS[kind], shapes, _shapes(op.outputs())[0], attributes)
