"""Profiles an ONNX model with onnxruntime's own profiler, under the shared layer names."""

from __future__ import annotations

import json
import math
from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from pipeline.core.errors import InputError
from pipeline.core.results import NO_LAYER
from pipeline.data.batch import Batch
from pipeline.models.onnx import ops
from pipeline.models.onnx.macs import OPS_WITH_MACS, UncountableError, count_macs
from pipeline.models.onnx.model import OnnxModel
from pipeline.models.onnx.quant_params import stored_tensor
from pipeline.models.onnx.raising import unpacking
from pipeline.models.onnx.units import stored_source
from pipeline.models.scopes import Scope
from pipeline.profiling.ops.events import RUNTIME, Detail, Event, Plan, Window
from pipeline.runtimes.onnxruntime.running.graph import RunGraph, RunNode, running
from pipeline.runtimes.onnxruntime.sessions import CPU, end_profile

_NODE_SUFFIX = "_kernel_time"


@dataclass
class NodeEvent:
    node: RunNode | None  # None for a part of the graph that a provider has compiled
    args: dict[str, Any]  # the arguments of its Chrome trace event
    end_us: float
    self_us: float  # without the nodes of its subgraphs

    def shapes(self, side: str) -> list[list[int]]:
        """The shapes of its inputs or outputs. Weights that the kernel has packed are left out."""
        typed = self.args.get(f"{side}_type_shape", [])
        return [shape for each in typed for shape in each.values()]


@dataclass
class ProfiledRun:
    total_us: float
    nodes: list[NodeEvent] = field(default_factory=list)  # in the order that they started
    raw: list[dict[str, Any]] = field(default_factory=list)  # all of its trace events


def read_profile(graph: RunGraph, runs: int) -> list[ProfiledRun]:
    """End the profiling of a session that has run that many times."""
    # An event is written when it ends, so if two start together, the later contains the earlier.
    events = end_profile(graph.session)[::-1]
    events.sort(key=lambda event: (event["ts"], -event["dur"]))
    whole = [event for event in events if event["name"] == "model_run"]
    if len(whole) < runs:
        raise InputError(
            f"onnxruntime's profiler reached its event limit after {len(whole)} of {runs} runs. "
            "Profile fewer steps."
        )
    found, starts = [ProfiledRun(event["dur"]) for event in whole], [event["ts"] for event in whole]
    open_on_thread: dict[int, list[NodeEvent]] = defaultdict(list)
    for event in (event for event in events if starts and event["ts"] >= starts[0]):
        run, start, length = found[bisect_right(starts, event["ts"]) - 1], event["ts"], event["dur"]
        run.raw.append(event)
        if event["cat"] == "Node" and event["name"].endswith(_NODE_SUFFIX):
            node = graph.by_name.get(event["name"].removesuffix(_NODE_SUFFIX))
            run.nodes.append(NodeEvent(node, event["args"], start + length, length))
            outer = open_on_thread[event["tid"]]
            while outer and outer[-1].end_us <= start:
                outer.pop()
            if outer:  # a loop or a branch
                outer[-1].self_us = max(outer[-1].self_us - length, 0)
            outer.append(run.nodes[-1])
        event["name"] = graph.tags.untagged(event["name"])
    return found


def profile(model: OnnxModel, batch: Batch, plan: Plan) -> list[Window]:
    """This profiler cannot pause, so it records every step, and the inactive steps are dropped."""
    feed = model.feed(batch)
    with running(model, plan.threads, profile=True) as graph:
        plan = plan.skip(lambda: graph.run(feed), on_gpu=model.device != "cpu")
        cycle = plan.wait + plan.warmup + plan.active
        steps = plan.skip_first + plan.repeat * cycle
        for _ in range(plan.skip_first, steps):
            graph.run(feed)
        runs = read_profile(graph, steps)
    ends = range(plan.skip_first + cycle, len(runs) + 1, cycle)
    return [_window(runs[end - plan.active : end], plan.detail, graph) for end in ends]


def _window(runs: list[ProfiledRun], detail: Detail, graph: RunGraph) -> Window:
    steps, not_measured = [], {}
    for run in runs:
        events = [_event(item, detail) for item in run.nodes]
        for item, event in zip(run.nodes, events, strict=True):
            item.args |= {"layer": event.layer, "role": event.role}
        between = max(run.total_us - sum(item.self_us for item in run.nodes), 0)
        steps.append([*events, Event(NO_LAYER, "", RUNTIME, "other", between / 1000)])
    if graph.file is None:
        not_measured["role"] = (
            "a provider compiles its part of the graph, so its kernels cannot be seen"
        )
    if detail.stacks:
        not_measured["stack"] = "onnxruntime runs no Python"
    providers = sorted({item.args["provider"] for run in runs for item in run.nodes})
    if set(providers) - {CPU}:
        not_measured["device_ms"] = (
            "onnxruntime times nodes on the host, which may not wait for the device"
        )
    trace = {"traceEvents": [event for run in runs for event in run.raw]}
    return Window(steps, trace, not_measured, ", ".join(providers))


def _event(item: NodeEvent, detail: Detail) -> Event:
    try:
        flops, uncounted = _flops(item) if detail.flops else None, None
    except UncountableError as error:
        flops, uncounted = None, str(error)
    node, args = item.node, item.args
    scope = node.scope if node else Scope(None)
    return Event(
        layer=scope.layer or NO_LAYER,
        op=scope.op or args["op_name"],
        kernel=node.kernel if node and node.node.op_type == args["op_name"] else args["op_name"],
        role=node.role if node else "other",
        self_ms=item.self_us / 1000,
        call=scope.call,
        covers=scope.covers,
        allocated_bytes=int(args["output_size"]) if detail.memory else None,
        flops=flops,
        uncounted=uncounted,
        shapes=json.dumps(item.shapes("input")) if detail.shapes else None,
    )


def _flops(item: NodeEvent) -> int | None:
    """The FLOPs of the layer as written, without the channels that a blocked layout adds as
    padding."""
    node = item.node
    if node is None:
        raise UncountableError("a provider has compiled a part of the graph")
    if node.node.domain == "com.microsoft" and "Attention" in node.kernel:
        raise UncountableError(f"the matrix products inside {node.kernel} cannot be counted")
    heavy = [source for source in node.sources if _plain_op(source) in OPS_WITH_MACS]
    if not heavy:
        return None
    if len(heavy) > 1 or not item.shapes("output"):
        raise UncountableError(f"the shapes of the products inside {node.kernel} are not known")
    source, given, output = heavy[0], item.shapes("input"), item.shapes("output")[0]
    op = _plain_op(source)
    if op in ("MatMul", "Gemm"):
        return 2 * count_macs("MatMul", [[_summed_length(node, given[0])]], output)
    # The profile lists a stored weight only if the kernel has not packed it.
    shapes = [_stored_shape(operand.value) for operand in ops.operands(source)]
    # The runtime may have folded the weights into a constant.
    if node.node.op_type == source.op_type and not node.node.domain:
        shapes = [own or _stored_shape(ops.input_of(node.node, n)) for n, own in enumerate(shapes)]
    if not any(shapes) or len(given) == len(shapes):
        shapes = [own or shape for own, shape in zip(shapes, given, strict=False)]
    shapes[0] = given[0]
    if node.kernel == "nchwc.Conv" and shapes[1]:
        output = [output[0], shapes[1][0], *output[2:]]
    equation = source.attributes.get_string("equation")
    return 2 * count_macs(op, shapes, output, {"equation": equation})


def _plain_op(source: ir.Node) -> str:
    return ops.plain_op(source).removeprefix("Fused")  # a file may be saved already optimised


def _summed_length(node: RunNode, first: list[int]) -> int:
    attributes = node.node.attributes
    if not attributes.get_int("transA", 0) or len(first) < 2:
        return first[-1]
    return first[0 if attributes.get_int("transBatchA", 0) else -2]


def _stored_shape(value: ir.Value | None) -> list[int] | None:
    if value and (parts := unpacking(value.producer())):
        value = parts[0]
    tensor = None if value is None else stored_tensor(stored_source(value))
    if value is None or tensor is None:
        return None
    is_known = value.shape is not None and value.shape.is_static()
    shape = list((value.shape if is_known and value.shape else tensor.shape).numpy())
    return shape if math.prod(shape) else None
