"""Profiles an ONNX model with onnxruntime's own profiler, under the shared layer names."""

from __future__ import annotations

import json
import math
from dataclasses import replace

import onnx_ir as ir

from pipeline.core.results import NO_LAYER
from pipeline.data.batch import Batch
from pipeline.models.onnx import ops
from pipeline.models.onnx.macs import OPS_WITH_MACS, UncountableError, count_macs
from pipeline.models.onnx.model import OnnxModel
from pipeline.models.onnx.quant_params import stored_tensor
from pipeline.models.onnx.units import stored_source
from pipeline.profiling.ops.events import RUNTIME, Detail, Event, Plan, Window
from pipeline.runtimes.onnxruntime.providers import CPU
from pipeline.runtimes.onnxruntime.running.graph import RunGraph, RunNode, running
from pipeline.runtimes.onnxruntime.running.profile import NodeEvent, ProfiledRun, read_profile


def profile(model: OnnxModel, batch: Batch, plan: Plan) -> list[Window]:
    """This profiler cannot pause, so it is on for every step, and those not active are dropped."""
    feed = model.feed(batch)
    with running(model, plan.threads, profile=True) as graph:
        done, rest = plan.skip_first, plan.skip(lambda: graph.run(feed))
        if rest is not plan:  # it is slow, and its last skipped step is on record
            plan = replace(rest, skip_first=done - 1)
        cycle = plan.wait + plan.warmup + plan.active
        steps = plan.skip_first + plan.repeat * cycle
        for _ in range(done, steps):
            graph.run(feed)
        runs = read_profile(graph, steps)
    ends = range(plan.skip_first + cycle, len(runs) + 1, cycle)
    return [_window(runs[end - plan.active : end], plan.detail, graph) for end in ends]


def _window(runs: list[ProfiledRun], detail: Detail, graph: RunGraph) -> Window:
    steps, not_measured = [], {}
    for run in runs:
        events = [_event(item, detail) for item in run.nodes]
        for item, event in zip(run.nodes, events, strict=True):
            item.raw["args"] |= {"layer": event.layer, "role": event.role}
        between = max(run.total_us - sum(item.self_us for item in run.nodes), 0)
        steps.append([*events, Event(NO_LAYER, "", RUNTIME, "other", between / 1000)])
    if graph.file is None:
        not_measured["role"] = "a provider compiles its share, so its kernels cannot be seen"
    if detail.stacks:
        not_measured["stack"] = "onnxruntime runs no Python"
    providers = sorted({item.args["provider"] for run in runs for item in run.nodes})
    if set(providers) - {CPU}:
        not_measured["device_ms"] = "onnxruntime times nodes on the host, which may not wait"
    trace = json.dumps([event for run in runs for event in run.raw]).encode()
    return Window(steps, trace, not_measured, ", ".join(providers))


def _event(item: NodeEvent, detail: Detail) -> Event:
    try:
        flops, uncounted = _flops(item) if detail.flops else None, None
    except UncountableError as error:
        flops, uncounted = None, str(error)
    node, args = item.node, item.args
    members = node.members if node else ()
    return Event(
        layer=members[-1].layer if members else NO_LAYER,
        op="+".join(member.type for member in members) or args["op_name"],
        kernel=node.kernel if node and node.node.op_type == args["op_name"] else args["op_name"],
        role=node.role if node else "other",
        self_ms=item.self_us / 1000,
        call=members[-1].call if members else 0,
        covers=tuple(member.layer for member in members),
        allocated_bytes=int(args["output_size"]) if detail.memory else None,
        flops=flops,
        uncounted=uncounted,
        shapes=json.dumps(item.shapes("input")) if detail.shapes else None,
    )


def _flops(item: NodeEvent) -> int | None:
    """Those of the layer as it is written, without the channels that a layout pads it with."""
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
    tensor = None if value is None else stored_tensor(stored_source(value))
    if value is None or tensor is None:
        return None
    is_known = value.shape is not None and value.shape.is_static()
    shape = list((value.shape if is_known and value.shape else tensor.shape).numpy())
    return shape if math.prod(shape) else None
