"""The nodes of an ONNX graph that are left of a module, as a model of their own."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import onnx
import onnx_ir as ir

from pipeline.data.batch import Batch
from pipeline.models.onnx import nodes, ops
from pipeline.models.onnx.model import OnnxModel
from pipeline.runtimes.parts import layers_under, with_helpers


@dataclass(frozen=True)
class Cut:
    """By the names of tensors, which hold in any process, unlike a foreign file's layer names."""

    written: tuple[str, ...]  # the first output of each node, in running order
    read: frozenset[str]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


def find_cut(model: OnnxModel, path: str, call: int, batch: Batch) -> Cut:
    graph, layers = model.graph, layers_under(model, path, call, batch)
    constants: set[ir.Node] = set()
    for node in graph:
        if all(value.is_initializer() or value.producer() in constants for value in _reads(node)):
            constants.add(node)
    inside = [
        node
        for node in graph
        if not ops.is_quantizer(node) and nodes.layer_id_of(node).key in layers
    ]
    order = with_helpers(
        list(graph),
        lambda node: filter(None, (value.producer() for value in _reads(node))),
        inside,
        feeds=lambda node: node in constants or ops.is_quantizer(node),
        rounds=lambda node: node.op_type in (ops.QUANTIZE, ops.DEQUANTIZE),
    )
    chosen = set(order)
    read = dict.fromkeys(value for node in order for value in _reads(node))
    wanted = {*graph.outputs, *(v for node in graph if node not in chosen for v in _reads(node))}
    inputs = (v for v in read if not v.is_initializer() and v.producer() not in chosen)
    outputs = (v for node in order if node not in constants for v in node.outputs if v in wanted)
    return Cut(
        tuple(str(node.outputs[0].name) for node in order),
        frozenset(str(value.name) for value in read),
        tuple(str(value.name) for value in inputs),
        tuple(str(value.name) for value in outputs),
    )


def cut_out(cut: Cut, model: OnnxModel, batch: Batch) -> tuple[OnnxModel, Batch]:
    """The part, and what it gets when the whole model runs the batch."""
    tensors = model.read_tensors(batch, cut.inputs)
    whole = model.file.proto
    by_output = {node.output[0]: node for node in whole.graph.node}
    # Kernels are chosen by what is known of shapes, so the part must know as much as the whole.
    known = {value.name: value for value in (*whole.graph.value_info, *whole.graph.input)}
    inputs = []
    for name, tensor in zip(cut.inputs, tensors, strict=True):
        element = onnx.helper.np_dtype_to_tensor_dtype(tensor.numpy().dtype)
        by_rank = onnx.helper.make_tensor_value_info(name, element, [None] * tensor.ndim)
        has_shape = name in known and known[name].type.tensor_type.HasField("shape")
        inputs.append(known[name] if has_shape else by_rank)
    graph = onnx.helper.make_graph(
        [by_output[name] for name in cut.written],
        whole.graph.name,
        inputs,
        [onnx.ValueInfoProto(name=name) for name in cut.outputs],
        [tensor for tensor in whole.graph.initializer if tensor.name in cut.read],
        value_info=[
            v for v in whole.graph.value_info if v.name in cut.read - {*cut.inputs, *cut.outputs}
        ],
    )
    proto = onnx.helper.make_model(
        graph,
        opset_imports=whole.opset_import,
        ir_version=whole.ir_version,
        functions=whole.functions,
    )
    part = OnnxModel(replace(model.file, proto=proto)).with_runtime(model.backend)
    return part.on(model.device), Batch(tuple(tensors), cut.inputs)


def _reads(node: ir.Node) -> Iterator[ir.Value]:
    """Also what its subgraphs read from around them."""
    for inner in ir.traversal.RecursiveGraphIterator([node]):  # type: ignore[arg-type]
        yield from (v for v in inner.inputs if v is not None and v.graph is node.graph)
