"""The memory of a model. OpenVINO keeps no statistics, so its buffers are counted on the heap."""

from __future__ import annotations

import math
from typing import Any

from pipeline.data.batch import Batch
from pipeline.models.layer_graph import Key
from pipeline.models.onnx.model import OnnxModel
from pipeline.models.scopes import Scope
from pipeline.profiling.memory.heap import heap_rise
from pipeline.profiling.memory.peak import gauge_rise, with_resident
from pipeline.runtimes.openvino import library
from pipeline.runtimes.openvino.graph import RunGraph
from pipeline.runtimes.readings import LayerUsage, Usage


def memory(model: OnnxModel, batch: Batch, threads: int) -> Usage:
    runtime: Any = model.backend
    feed = model.feed(batch, fill=False)
    given = sum(array.nbytes for array in feed.values())
    graph = RunGraph(model, threads, feed)

    def run(compiled: Any) -> Any:
        """Run once. The result keeps the buffers alive, along with a copy of the batch."""
        (call := library.bound_call(compiled.create_infer_request(), feed))()
        return compiled, call

    run(graph.compiled)  # the first run packs the weights and generates the kernels
    graph.compiled.release_memory()
    made = heap_rise(lambda: run(graph.compiled))
    call = library.bound_call(graph.compiled.create_infer_request(), feed)
    graph.compiled.release_memory()
    activations = with_resident(made and max(made - given, 0), "heap", gauge_rise(call, "cpu"))
    layers = _layers(graph, graph.operations_at(feed))
    usage = Usage(sum(it.weight_bytes for it in layers), given, activations, layers)
    held = heap_rise(lambda: run(runtime.compile(model.file, threads, feed)))
    usage.default_peak_bytes = held and max(held, usage.peak_bytes or 0)
    return usage


def _layers(graph: RunGraph, operations: dict[Any, list[Any]]) -> list[LayerUsage]:
    """Weights count in the type that the kernel reads."""
    rows: dict[Key, LayerUsage] = {}
    seen: set[int] = set()
    for kernel in graph.kernels:
        scope = Scope.of(kernel.members)
        key = Key(scope.layer or kernel.name, scope.call)
        new = LayerUsage(*key, list(scope.covers) or [kernel.name], scope.op or kernel.kernel)
        rows[key] = row = rows.pop(key, new)
        row.reason = "OpenVINO does not show which tensors share a buffer"
        seen.update(it.op.get_instance_id() for it in kernel.inputs)
        for value in kernel.op.input_values():
            if (writer := value.get_node().get_instance_id()) not in seen:
                seen.add(writer)
                row.weight_bytes += _bytes(value, value) or 0
        own = [op for node in kernel.sources for op in operations.get(node, ())]
        row.weight_bytes += sum(map(_bytes_inside, own))
        if own and kernel.has_data and kernel.role != "conversion":
            sizes = [_bytes(port, kernel.op.output(0)) for port in own[-1].outputs()]
            row.output_bytes = None if None in sizes else sum(filter(None, sizes))
    return list(rows.values())


def _bytes_inside(op: Any, is_inner: bool = False) -> int:
    """The bytes of the weights inside a branch or a loop."""
    bodies = [op.get_function()] if op.get_type_name() in ("Loop", "TensorIterator") else []
    bodies += map(op.get_function, (0, 1)) if op.get_type_name() == "If" else ()
    own = op.get_byte_size() if is_inner and op.get_type_name() == "Constant" else 0
    return own + sum(_bytes_inside(it, True) for body in bodies for it in body.get_ops())


def _bytes(shaped: Any, typed: Any) -> int | None:
    if shaped.get_partial_shape().is_dynamic:
        return None
    return math.prod(shaped.get_shape()) * typed.get_element_type().bitwidth // 8
