"""Reduces an ONNX model to the operators that a vendor's compiler would have to place."""

from __future__ import annotations

import math
from dataclasses import dataclass

import onnx
import onnx_ir as ir
from onnxscript import optimizer

from pipeline.analysis.placement.ops import Op, Operand
from pipeline.data.batch import Batch
from pipeline.models import onnx_graph as nodes
from pipeline.models.binding import assign
from pipeline.models.flow import Member
from pipeline.models.onnx_model import OnnxModel

_LARGEST_SETTING = 64  # elements; larger constants are weights, whose values no rule needs


@dataclass(frozen=True)
class LayerOp:
    op: Op
    members: tuple[Member, ...]
    has_float_weights: bool


def lower(model: OnnxModel, batch: Batch) -> list[LayerOp]:
    """In running order, at the batch's shapes. Quantizers only state precision, so they go."""
    shapes = _shapes_at(model, batch)
    data = set(nodes.real_inputs(model.graph))
    writers: dict[ir.Value, Op] = {}
    lowered = []
    for node, reads in nodes.data_nodes(model.graph):
        data.update(node.outputs)
        if nodes.is_quantizer(node):
            if reads[0] in writers:
                writers[node.outputs[0]] = writers[reads[0]]
            continue
        op = Op(
            node.op_type,
            [
                _operand(value, shapes, value not in data) if value else None
                for value in node.inputs
            ],
            [_operand(value, shapes, False) for value in node.outputs if value.name],
            {name: item.value for name, item in node.attributes.items()},
            writers=[writers[value] for value in reads if value in writers],
        )
        for writer in dict.fromkeys(op.writers):
            writer.readers.append(op)
        writers.update(dict.fromkeys(node.outputs, op))
        weight = nodes.input_of(node, 1) if node.op_type in nodes.WEIGHTED_OPS else None
        has_float_weights = (
            weight is not None and weight not in data and not nodes.has_quantized_weights(node)
        )
        lowered.append(LayerOp(op, nodes.stamp_of(node).members, has_float_weights))
    return lowered


def _shapes_at(model: OnnxModel, batch: Batch) -> dict[str, ir.Value]:
    """The values of a copy whose inputs are fixed, with the shape arithmetic folded away."""
    proto = onnx.ModelProto()
    proto.CopyFrom(model.proto)
    fixed = ir.from_proto(proto)
    names = [spec.name for spec in model.inputs]
    positions = assign(batch, names, names)
    for spec, value in zip(model.inputs, nodes.real_inputs(fixed.graph), strict=True):
        given = batch.inputs[positions[spec.name]].shape
        value.shape = ir.Shape(
            [own or n for own, n in zip(spec.shape or given, given, strict=False)]
        )
    values = ir.convenience.create_value_mapping(fixed.graph)
    for value in (value for node in fixed.graph for value in node.outputs):
        if value.shape is not None and not value.shape.is_static():
            value.shape = None
    optimizer.fold_constants(fixed, onnx_shape_inference=True, should_fold=_should_fold)
    # Folding drops the operators that turn out to do nothing, but has inferred their shapes.
    return values | ir.convenience.create_value_mapping(fixed.graph)


def _should_fold(node: ir.Node) -> bool | None:
    return False if nodes.is_quantizer(node) else None


def _operand(value: ir.Value, shapes: dict[str, ir.Value], is_constant: bool) -> Operand:
    fixed = shapes.get(str(value.name), value)
    tensor = ir.convenience.get_const_tensor(fixed)
    shape = fixed.shape if tensor is None else ir.Shape(tensor.shape.numpy())
    known = tuple(shape.numpy()) if shape is not None and shape.is_static() else None
    is_setting = tensor is not None and math.prod(known or ()) <= _LARGEST_SETTING
    values = tensor.numpy().reshape(-1).tolist() if tensor is not None and is_setting else None
    return Operand(
        known, fixed.dtype.numpy().name if fixed.dtype else "float32", is_constant, values
    )
