"""Reduces an ONNX model to the operators that a vendor's compiler would have to place."""

from __future__ import annotations

import math
from dataclasses import dataclass

import onnx_ir as ir
from onnxscript import optimizer

from pipeline.analysis.placement.ops import Op, Operand
from pipeline.data.batch import Batch
from pipeline.models.binding import assign
from pipeline.models.flow import Member
from pipeline.models.onnx import nodes, ops
from pipeline.models.onnx.model import OnnxModel
from pipeline.models.onnx.units import Unit, read_units

_LARGEST_SETTING = 64  # elements; larger constants are weights, whose values no rule needs


@dataclass(frozen=True)
class LayerOp:
    op: Op
    members: tuple[Member, ...]
    has_float_weights: bool


def lower(model: OnnxModel, batch: Batch) -> list[LayerOp]:
    """In running order, at the batch's shapes. Quantizers only state precision, so they go."""
    shapes = _shapes_at(model, batch)
    data = {*nodes.real_inputs(model.graph)}
    data.update(value for node, _ in nodes.data_nodes(model.graph) for value in node.outputs)
    lowered: dict[Unit, LayerOp] = {}
    for unit in read_units(model.graph):
        node = unit.main
        inputs = [operand.value for operand in ops.operands(node)]
        op = Op(
            node.op_type if _scales_at_run_time(node) else ops.plain_op(node),
            [_operand(value, shapes, value not in data) if value else None for value in inputs],
            [_operand(value, shapes, False) for value in node.outputs if value.name],
            {name: item.value for name, item in node.attributes.items()},
            writers=[lowered[writer].op for writer in unit.writers if writer is not None],
        )
        for writer in op.writers:
            writer.readers.append(op)
        weight = unit.weight.value if unit.op in nodes.WEIGHTED_OPS else None
        has_float_weights = (
            weight is not None and weight not in data and not nodes.has_quantized_weights(node)
        )
        lowered[unit] = LayerOp(op, nodes.stamp_of(node).members, has_float_weights)
    return list(lowered.values())


def _scales_at_run_time(node: ir.Node) -> bool:
    """Dynamic quantization keeps its own operator names, since no accelerator's table has it."""
    return ops.is_integer_op(node) and ops.rounded_result(node) is None and node.op_type != "QGemm"


def _shapes_at(model: OnnxModel, batch: Batch) -> dict[str, ir.Value]:
    """The values of a copy whose inputs are fixed, with the shape arithmetic folded away."""
    fixed = model.file.editable()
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
    # Shape inference does not know onnxruntime's own operators, so a run tells their shapes.
    opaque = [value for node in fixed.graph if node.domain for value in node.outputs if value.name]
    for value, (shape, dtype) in zip(opaque, model.measure(batch, opaque), strict=True):
        value.shape, value.dtype = ir.Shape(shape), ir.DataType.from_numpy(dtype)
    optimizer.fold_constants(fixed, onnx_shape_inference=True, should_fold=_should_fold)
    # Folding drops the operators that turn out to do nothing, but has inferred their shapes.
    return values | ir.convenience.create_value_mapping(fixed.graph)


def _should_fold(node: ir.Node) -> bool | None:
    return False if ops.is_quantizer(node) else None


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
