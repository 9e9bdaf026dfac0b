"""The nodes of an ONNX graph that are left of a module, as a model of their own."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import onnx_ir as ir

from pipeline.data.batch import Batch
from pipeline.models.onnx import nodes, ops
from pipeline.models.onnx.model import OnnxModel
from pipeline.runtimes.parts import layers_under, with_helpers


class Cut(NamedTuple):
    """By the names of tensors, which hold in any process."""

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
    return Cut(tuple(str(v.name) for v in inputs), tuple(str(v.name) for v in outputs))


def cut_out(cut: Cut, model: OnnxModel, batch: Batch) -> tuple[OnnxModel, Batch]:
    """The part, and what it gets when the whole model runs the batch."""
    tensors, part = model.read_tensors(batch, cut.inputs), model.file.editable()
    part.graph = ir.convenience.extract(part.graph, *cut)
    # Kernels are chosen by what is known of shapes, so the part must know as much as the whole.
    for value, tensor in zip(part.graph.inputs, tensors, strict=True):
        value.dtype = ir.DataType.from_numpy(tensor.numpy().dtype)
        value.shape = ir.Shape([None] * tensor.ndim) if value.shape is None else value.shape
    part.metadata_props.clear()  # they describe the whole
    alone = OnnxModel(replace(model.file, proto=ir.to_proto(part))).with_runtime(model.backend)
    return alone.on(model.device), Batch(tuple(tensors), cut.inputs)


def _reads(node: ir.Node) -> Iterator[ir.Value]:
    """Also what its subgraphs read from around them."""
    for inner in ir.traversal.RecursiveGraphIterator([node]):  # type: ignore[arg-type]
        yield from (v for v in inner.inputs if v is not None and v.graph is node.graph)
