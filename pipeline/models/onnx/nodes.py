"""Reads the nodes of an ONNX graph: which work on data, and the layers that they belong to."""

from __future__ import annotations

import json
from collections.abc import Iterator

import onnx_ir as ir

from pipeline.models.flow import Kind, Member
from pipeline.models.onnx import ops
from pipeline.models.stamps import STAMP_KEY, Stamp, parse_stamp

OUTPUTS_KEY = "quantscope.outputs"  # on a node: {position of its output: the layer's output path}
WEIGHTED_OPS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def has_quantized_weights(node: ir.Node) -> bool:
    if ops.plain_op(node) not in WEIGHTED_OPS:
        return False
    weight = ops.operand(node, 1).value
    while weight is not None and (writer := weight.producer()) and not ops.is_integer_op(node):
        if writer.op_type != "Transpose":
            return writer.op_type == ops.DEQUANTIZE
        weight = writer.inputs[0]
    return ops.is_integer_op(node)


def readers(value: ir.Value) -> list[ir.Node]:
    """Users of a tensor's values, as opposed to its shape."""
    return [node for node in value.consumers() if node.op_type not in ops.SHAPE_READERS]


def real_inputs(graph: ir.Graph) -> list[ir.Value]:
    return [value for value in graph.inputs if not value.is_initializer()]


def data_nodes(graph: ir.Graph) -> Iterator[tuple[ir.Node, list[ir.Value]]]:
    """Each node that works on the model's data, with those of its inputs that carry the data."""
    data = set(real_inputs(graph))
    for node in graph:
        inner = ir.traversal.RecursiveGraphIterator([node]) if _has_subgraph(node) else [node]  # type: ignore[arg-type]
        reads = [value for part in inner for value in part.inputs if value in data and value]
        if reads and node.op_type not in ops.SHAPE_READERS:
            data.update(node.outputs)
            yield node, reads


def stamp_of(node: ir.Node) -> Stamp:
    """A node that belongs to no layer stands for itself, under its own name."""
    if STAMP_KEY in node.metadata_props:
        return parse_stamp(node.metadata_props[STAMP_KEY])
    return Stamp((Member(node.name or str(node.outputs[0].name), 0, node.op_type, Kind.OTHER),))


def layer_outputs(node: ir.Node) -> dict[str, ir.Value]:
    """Those of a node's outputs that its layer returns, by path."""
    marks = json.loads(node.metadata_props.get(OUTPUTS_KEY, "{}"))
    return {path: node.outputs[int(position)] for position, path in marks.items()}


def _has_subgraph(node: ir.Node) -> bool:
    return any(item.type == ir.AttributeType.GRAPH for item in node.attributes.values())
