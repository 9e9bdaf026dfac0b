"""Reduces an ONNX model to the operators that a target has to place, and the tensors between."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import onnx
import onnx_ir as ir

from pipeline.analysis.placement.ops import Op, Operand, Unfolded, bits_of
from pipeline.analysis.placement.qdq_groups import group_of, way_to_quantizer
from pipeline.analysis.placement.shapes import (
    following_open_axes,
    input_shapes,
    open_axes,
    shapes_at,
)
from pipeline.analysis.placement.target import Target
from pipeline.data.batch import Batch
from pipeline.models.onnx import nodes, ops
from pipeline.models.onnx.macs import OPS_WITH_MACS, UncountableError, count_macs
from pipeline.models.onnx.model import OnnxModel
from pipeline.models.onnx.quant_params import operand_qparams, qparams_of
from pipeline.models.onnx.units import read_units
from pipeline.runtimes.onnxruntime.offered import Offered, offered

_LARGEST_SETTING = 64  # elements; larger constants are weights, whose values no rule needs
_FUSED = {"FusedConv": "Conv", "FusedGemm": "Gemm"}
# Name endings of onnxruntime's own operators that contain no conv or matrix product.
_WITHOUT_MACS = ("Gelu", "Normalization", "Softmax", "uantizeLinear", "RotaryEmbedding")


@dataclass(frozen=True)
class Edge:
    """One use of a tensor. The writer is None for a model input, and the reader for an output."""

    tensor: str
    writer: Op | None
    reader: Op | None
    operand: Operand


@dataclass
class Lowered:
    input_shapes: dict[str, list[int]]
    open_axes: dict[str, list[int]]
    ops: list[Op] = field(default_factory=list)  # in running order
    edges: list[Edge] = field(default_factory=list)


def lower(model: OnnxModel, batch: Batch, target: Target) -> Lowered:
    """For a vendor's compiler, quantizers only state a precision. For a provider they are ordinary
    nodes, which must be placed too."""
    model.require_onnx("estimating the placement on a target")
    inputs = input_shapes(model, batch)
    lowered = Lowered(inputs, open_axes(model, inputs))
    fixed = {name: it if target.fixes_input_shapes else it[:1] for name, it in inputs.items()}
    with offered(model, fixed) if target.is_provider else nullcontext(Offered(model)) as source:
        return _Lowering(source, batch, target, lowered).result


class _Lowering:
    def __init__(self, source: Offered, batch: Batch, target: Target, result: Lowered) -> None:
        model, self._members_of = source.model, source.members_of
        self._graph, self._target = model.written_graph, target
        self._reads = dict(nodes.data_nodes(self._graph))
        self._data = {*nodes.real_inputs(self._graph)}
        self._data.update(value for node in self._reads for value in node.outputs)
        self._shapes = shapes_at(model, batch, self._data)
        is_fixed = target.fixes_input_shapes
        self._open = {} if is_fixed else following_open_axes(model, batch)
        self._batch = model.fixed_batch_size or len(batch)
        self._removed = set(target.removed) - target.listed
        self._owners: dict[ir.Node | None, Op] = {}
        has_groups = target.is_provider and target.accelerates(ops.DEQUANTIZE)
        self._qdq = {node: group_of(node) for node in self._reads} if has_groups else {}
        self._unfolded = self._made_at_run_time() if target.is_provider else {}
        self.result = result
        for main, group in self._groups():
            if main.op_type not in self._removed:
                self._add(main, group)
        for value in self._graph.outputs:
            if value in self._data:
                self._connect(value, None)
        for main, group in self._qdq.items():
            for node in self._owners.keys() & group:
                self._owners[node].goes_with = self._owners.get(main)

    def _made_at_run_time(self) -> dict[ir.Value, Unfolded]:
        """The values that the runtime cannot fold into constants: dequantized weights, and the
        lengths of dynamic axes."""
        grouped = {node for group in self._qdq.values() for node in group}
        found: dict[ir.Value, Unfolded] = {}
        for node in (node for node in self._graph if node not in self._reads):
            cause = next((found[value] for value in node.inputs if value in found and value), None)
            if any(value and value.name in self._open for value in node.inputs):
                cause = "open axis"
            elif node.op_type == ops.DEQUANTIZE and node not in grouped:
                cause = "quantizer"
            if cause is not None:
                found.update(dict.fromkeys(node.outputs, cause))
        return found

    def _groups(self) -> Iterator[tuple[ir.Node, list[ir.Node]]]:
        if self._target.is_provider:
            return ((node, [node]) for node in self._reads)
        return ((unit.main, unit.nodes) for unit in read_units(self._graph))

    def _add(self, node: ir.Node, group: list[ir.Node]) -> None:
        opset = self._graph.opset_imports.get(node.domain, 1)
        reads = [value for part in group for value in self._reads.get(part, ())]
        op = Op(
            node.op_type if _scales_at_run_time(node) else ops.plain_op(node),
            [self._read(item.value) if item.value else None for item in ops.operands(node)],
            [self._written(value) for value in node.outputs if value.name],
            _default_attributes(node.op_type, opset, node.domain)
            | {name: item.value for name, item in node.attributes.items()},
            integer_type=node.op_type if ops.is_integer_op(node) else None,
            domain=node.domain,
            opset=opset,
            model_batch=self._batch,
            members=self._members_of(node),
            is_quantizer=ops.is_quantizer(node),
            has_open_axis=any(value.name in self._open for value in reads),
        )
        if self._target.is_provider:
            _add_params(op, node, self._qdq.get(node, []))
        weight = ops.operand(node, 1).value if ops.plain_op(node) in nodes.WEIGHTED_OPS else None
        if weight is not None and weight not in self._data:
            op.has_float_weights = not nodes.has_quantized_weights(node)
        try:
            op.macs = _macs(node, op)
        except UncountableError as error:
            op.macs, op.why_uncounted = None, str(error)
        self._owners.update(dict.fromkeys(group, op))
        self.result.ops.append(op)
        for value in reads:
            self._connect(value, op)

    def _connect(self, value: ir.Value, reader: Op | None) -> None:
        source = self._chain(value)[-1]
        writer = self._owners.get(source.producer())
        if writer is reader or _is_scale(value, self._target):
            return
        self.result.edges.append(Edge(str(source.name), writer, reader, self._read(value)))
        if writer is not None and reader is None:
            writer.is_output = True
        elif writer is not None and reader is not None and writer not in reader.writers:
            reader.writers.append(writer)
            writer.readers.append(reader)

    def _passes_on(self, node: ir.Node) -> bool:
        is_precision = ops.is_quantizer(node) and not self._target.is_provider
        return is_precision or node.op_type in self._removed

    def _chain(self, value: ir.Value) -> list[ir.Value]:
        """The value and its earlier forms, back to the operator that wrote it."""
        chain = [value]
        while (node := chain[-1].producer()) and self._passes_on(node) and node.inputs[0]:
            chain.append(node.inputs[0])
        return chain

    def _read(self, value: ir.Value) -> Operand:
        return self._operand(value, self._chain(value)[1:])

    def _written(self, value: ir.Value) -> Operand:
        quantizers = (node for node in value.consumers() if self._passes_on(node))
        return self._operand(value, [node.outputs[0] for node in quantizers])

    def _operand(self, value: ir.Value, other_forms: Collection[ir.Value]) -> Operand:
        fixed = self._shapes.get(str(value.name), value)
        tensor = ir.convenience.get_const_tensor(fixed)
        shape = fixed.shape if tensor is None else ir.Shape(tensor.shape.numpy())
        known = tuple(shape.numpy()) if shape is not None and shape.is_static() else None
        is_setting = tensor is not None and math.prod(known or ()) <= _LARGEST_SETTING
        values = tensor.numpy().reshape(-1).tolist() if tensor is not None and is_setting else None
        types = (self._dtype(form) for form in other_forms)
        quantized = next((name for name in types if "int" in name or bits_of(name) <= 8), None)
        return Operand(
            known,
            self._dtype(value),
            value not in self._data,
            values,
            quantized,
            unfolded_by=self._unfolded.get(value),
            open_axes=self._open.get(str(value.name), ()),
        )

    def _dtype(self, value: ir.Value) -> str:
        dtype = self._shapes.get(str(value.name), value).dtype
        return dtype.numpy().name if dtype else "float32"


def _add_params(op: Op, node: ir.Node, group: Collection[ir.Node]) -> None:
    """Attach quantization parameters to the operands that this node reads or writes as integers."""
    for position, (operand, item) in enumerate(zip(op.inputs, ops.operands(node), strict=True)):
        writer = item.value.producer() if item.value else None
        own = node if node.op_type == ops.DEQUANTIZE and not position else None
        quantizer = writer if writer in group else own
        qparams = qparams_of(quantizer) if quantizer else operand_qparams(item)
        op.inputs[position] = operand and replace(operand, params=qparams)
    way = way_to_quantizer(node.outputs[0]) if group else [node] * (node.op_type == ops.QUANTIZE)
    result = ops.rounded_result(node)
    qparams = qparams_of(way[-1]) if way else result and operand_qparams(result)
    op.outputs[0] = replace(op.outputs[0], params=qparams)


def _macs(node: ir.Node, op: Op) -> int:
    if _is_opaque(node):
        raise UncountableError(
            f"the work of {node.op_type}, from the domain {node.domain}, cannot be counted"
        )
    if any(_is_opaque(it) or _float_type(it) in OPS_WITH_MACS for it in nodes.inner_nodes(node)):
        raise UncountableError(
            f"the number of times that the body of {node.op_type} runs is known only at run time"
        )
    inputs = [operand.known_shape if operand else None for operand in op.inputs]
    output = op.outputs[0].known_shape if op.outputs else None
    return count_macs(_float_type(node), inputs, output, op.attributes)


def _float_type(node: ir.Node) -> str:
    return _FUSED.get(node.op_type) or ops.plain_op(node)


def _is_opaque(node: ir.Node) -> bool:
    is_known = ops.is_integer_op(node) or node.op_type.endswith((*_FUSED, *_WITHOUT_MACS))
    return bool(node.domain) and not is_known


def _is_scale(value: ir.Value, target: Target) -> bool:
    """Whether this is a dynamic quantizer's scale or zero point, which a compiler treats as part of
    the operator that reads it."""
    node = value.producer()
    return not target.is_provider and bool(node and ops.is_quantizer(node) and value.index())


def _scales_at_run_time(node: ir.Node) -> bool:
    """Whether this is a dynamically quantized operator. Such an operator keeps its own name, since
    no accelerator's table lists it."""
    return ops.is_integer_op(node) and ops.rounded_result(node) is None and node.op_type != "QGemm"


@cache
def _default_attributes(op_type: str, opset: int, domain: str) -> dict[str, Any]:
    if not onnx.defs.has(op_type, opset, domain):
        return {}
    declared = onnx.defs.get_schema(op_type, opset, domain).attributes
    defaults = (item.default_value for item in declared.values() if item.default_value.name)
    return {item.name: ir.serde.deserialize_attribute(item).value for item in defaults}
