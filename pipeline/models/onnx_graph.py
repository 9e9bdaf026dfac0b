"""Reads the nodes of an ONNX graph: stamps, quantizers and constants."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from pipeline.models.flow import Kind, Member, Parameters
from pipeline.models.stamps import STAMP_KEY, Stamp, parse_stamp

OUTPUTS_KEY = "quantscope.outputs"  # on a node: {position of its output: the layer's output path}
QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"
WEIGHTED_OPS = ("Conv", "ConvTranspose", "Gemm", "MatMul")

_KINDS = {
    "Conv": Kind.CONV,
    "ConvTranspose": Kind.CONV_TRANSPOSE,
    "Gemm": Kind.LINEAR,
    "BatchNormalization": Kind.BATCH_NORM,
    "Add": Kind.ADD,
    "Relu": Kind.RELU,
}
_SHAPE_READERS = ("Shape", "Size")


@dataclass(frozen=True)
class Grid:
    """The parameters of a QuantizeLinear or DequantizeLinear node, ready to broadcast."""

    scale: np.ndarray
    zero_point: np.ndarray
    axis: int

    def dequantize(self, values: np.ndarray) -> np.ndarray:
        scale, zero_point = self.shaped(values)
        return (values.astype(np.float32) - zero_point.astype(np.float32)) * scale

    def quantize(self, values: np.ndarray) -> np.ndarray:
        scale, zero_point = self.shaped(values)
        limits = np.iinfo(zero_point.dtype)
        steps = np.nan_to_num(np.rint(values / scale) + zero_point)
        return np.clip(steps, limits.min, limits.max).astype(zero_point.dtype)

    def shaped(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        def shape(vector: np.ndarray) -> np.ndarray:
            if vector.size == 1:
                return vector.reshape(())
            axis = self.axis % values.ndim
            return vector.reshape([-1 if i == axis else 1 for i in range(values.ndim)])

        return shape(self.scale), shape(self.zero_point)


def is_quantizer(node: ir.Node) -> bool:
    return node.op_type in (QUANTIZE, DEQUANTIZE)


def input_of(node: ir.Node, position: int) -> ir.Value | None:
    return node.inputs[position] if position < len(node.inputs) else None


def constant(value: ir.Value | None) -> np.ndarray | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def grid_of(node: ir.Node) -> Grid | None:
    """None when the parameters are worked out at run time, or are given per block."""
    scale, zero_point = constant(input_of(node, 1)), constant(input_of(node, 2))
    if input_of(node, 2) is None:
        integers = node.inputs[0] if node.op_type == DEQUANTIZE else node.outputs[0]
        zero_point = np.zeros(
            (), integers.dtype.numpy() if integers and integers.dtype else np.uint8
        )
    if scale is None or zero_point is None or scale.ndim > 1:
        return None
    return Grid(scale, zero_point, node.attributes.get_int("axis", 1))


def has_quantized_weights(node: ir.Node) -> bool:
    weight = input_of(node, 1) if node.op_type in WEIGHTED_OPS else None
    while weight is not None and (writer := weight.producer()):
        if writer.op_type != "Transpose":
            return writer.op_type == DEQUANTIZE
        weight = writer.inputs[0]
    return False


def readers(value: ir.Value) -> list[ir.Node]:
    """Users of a tensor's values, as opposed to its shape."""
    return [node for node in value.consumers() if node.op_type not in _SHAPE_READERS]


def real_inputs(graph: ir.Graph) -> list[ir.Value]:
    return [value for value in graph.inputs if not value.is_initializer()]


def data_nodes(graph: ir.Graph) -> Iterator[tuple[ir.Node, list[ir.Value]]]:
    """Each node that works on the model's data, with those of its inputs that carry the data."""
    data = set(real_inputs(graph))
    for node in graph:
        inner = ir.traversal.RecursiveGraphIterator([node]) if _has_subgraph(node) else [node]  # type: ignore[arg-type]
        reads = [value for part in inner for value in part.inputs if value in data and value]
        if reads and node.op_type not in _SHAPE_READERS:
            data.update(node.outputs)
            yield node, reads


def stamp_of(node: ir.Node) -> Stamp:
    """A node that we did not export is a layer of its own, under the node's name."""
    if STAMP_KEY in node.metadata_props:
        return parse_stamp(node.metadata_props[STAMP_KEY])
    member = Member(
        node.name or str(node.outputs[0].name),
        0,
        node.op_type,
        _KINDS.get(node.op_type, Kind.OTHER),
    )
    return Stamp((member,), parameters=_foreign_parameters(node))


def layer_outputs(node: ir.Node) -> dict[str, ir.Value]:
    """Those of a node's outputs that its layer returns, by path."""
    if STAMP_KEY in node.metadata_props:
        marks = json.loads(node.metadata_props.get(OUTPUTS_KEY, "{}"))
        return {path: node.outputs[int(position)] for position, path in marks.items()}
    if len(node.outputs) == 1:
        return {"": node.outputs[0]}
    return {str(position): value for position, value in enumerate(node.outputs) if value.name}


def _foreign_parameters(node: ir.Node) -> Parameters | None:
    if node.op_type not in ("Conv", "ConvTranspose", "Gemm", "BatchNormalization"):
        return None
    roles = zip(("weight", "bias", "mean", "var"), node.inputs[1:], strict=False)
    sources = {role: _stored_source(value) for role, value in roles if value is not None}
    names = {role: value.name for role, value in sources.items() if value.is_initializer()}
    eps = node.attributes.get_float("epsilon", 1e-5)
    return Parameters(**names, eps=eps, computed=len(names) < len(sources))


def _stored_source(value: ir.Value) -> ir.Value:
    while (node := value.producer()) and is_quantizer(node) and node.inputs[0]:
        value = node.inputs[0]
    return value


def _has_subgraph(node: ir.Node) -> bool:
    return any(item.type == ir.AttributeType.GRAPH for item in node.attributes.values())
