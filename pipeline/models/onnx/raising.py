"""Rewrites integer weights behind a Cast and a Mul as the equivalent DequantizeLinear.

The scales and channel factors of block-quantized weights are likewise moved into their operator.
Files use the spelled-out forms because they run faster on onnxruntime. Every tensor that remains
keeps its name, so it can still be read.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np
import onnx_ir as ir

from pipeline.models.layer_ids import LAYER_ID_KEY
from pipeline.models.onnx import nodes, ops
from pipeline.models.onnx.quant_params import constant, store, stored_tensor
from pipeline.models.rescaling import FACTORS

_WIDER = {ir.DataType.INT4: ir.DataType.INT8, ir.DataType.UINT4: ir.DataType.UINT8}


def raised(graph: ir.Graph) -> ir.Graph:
    """A copy with those weights behind DequantizeLinear, or the graph itself if it has none."""
    rules = _is_barrier, _widens, unpacking, _codes_of, _factors_of
    if not any(rule(node) for node in graph for rule in rules):
        return graph
    graph, replaced = graph.clone(), set[ir.Node]()
    for node in list(graph):
        if _is_barrier(node):
            node.outputs[0].replace_all_uses_with(node.inputs[0])  # type: ignore[arg-type]
            replaced.add(node)
        elif _widens(node):
            _narrow(graph, node)
            replaced.add(node)
        elif parts := unpacking(node):
            replaced.update(_raise(graph, node, *parts))
        elif parts := _codes_of(node):
            replaced.add(_store_scales(graph, node, *parts))
        elif parts := _factors_of(node):
            replaced.add(_take_in_factors(node, *parts))
    for node in reversed(graph):
        if node in replaced and not node.outputs[0].uses():
            replaced.update(node.predecessors())
            graph.remove(node, safe=True)
    return graph


def with_layer_ids(written: ir.Graph, named: ir.Graph) -> ir.Graph:
    """A copy of the file's graph, with the layer ids that its rewritten form was given."""
    graph = written.clone()
    notes = {node.outputs[0].name: node.metadata_props for node in named.all_nodes()}
    for node in reversed(list(graph.all_nodes())):
        if (own := notes.get(node.outputs[0].name)) is not None:
            node.metadata_props.update(own)
        elif node.successors() and (found := node.successors()[0].metadata_props.get(LAYER_ID_KEY)):
            node.metadata_props[LAYER_ID_KEY] = found
    return graph


def unpacking(node: ir.Node | None) -> tuple[Any, ...] | None:
    """If a Mul dequantizes a weight or a table's rows: the integers, scales, zero points and
    rows."""
    if node is None or node.op_type != "Mul":
        return None
    value, scale = node.inputs
    value, zero_point = _inputs(value, "Sub") or (value, None)
    (levels,) = _inputs(value, "Cast") or (None,)
    levels, rows = _inputs(levels, "Gather") or (levels, None)
    stored = stored_tensor(levels)
    if stored is None or not stored.dtype.is_integer() or stored.dtype.bitwidth > 16:
        return None
    if len(stored.shape) < 2 or (rows is None and not _is_weight(node.outputs[0])):
        return None
    arrays = []
    for part in filter(None, (scale, zero_point)):
        part, own_rows = _inputs(part, "Gather") or (part, None)
        array = constant(part)
        if array is None or array.dtype != np.float32 or array.size not in (1, *array.shape):
            return None
        if array.size > 1 and (own_rows is not rows or array.ndim != len(stored.shape)):
            return None
        arrays.append(array)
    if zero_point is not None and (arrays[1].size > arrays[0].size or (arrays[1] % 1).any()):
        return None
    return levels, arrays[0], arrays[1] if zero_point else np.zeros(()), rows


def _codes_of(node: ir.Node) -> tuple[Any, ...] | None:
    """If a Mul computes block scales: their integer codes, and the unit of each row."""
    if node.op_type != "Mul" or not _only_read_by(node, ops.PACKED_WEIGHTS, 2):
        return None
    parts = *(_inputs(node.inputs[0], "Cast") or [None]), node.inputs[1]
    return parts if None not in map(stored_tensor, parts) else None


def _store_scales(graph: ir.Graph, node: ir.Node, *parts: Any) -> ir.Node:
    codes, units = (part.const_value for part in parts)
    name, dtype = f"{node.outputs[0].name}::stored", units.dtype
    scales = ir.LazyTensor(lambda: ir.tensor(codes.numpy() * units.numpy()), dtype, codes.shape)
    graph.register_initializer(value := ir.val(name, dtype, codes.shape, const_value=scales))
    node.outputs[0].replace_all_uses_with(value)
    return node


def _factors_of(node: ir.Node) -> tuple[Any, ...] | None:
    """If a Mul applies activation-aware scaling: the factors, and any table lookup before it."""
    factors = stored_tensor(node.inputs[1]) if node.op_type == "Mul" else None
    if factors is None or FACTORS not in str(factors.name) or len(factors.shape) != 1:
        return None
    if _only_read_by(node, ["MatMulNBits"], 0):
        return factors, None
    lookup = node.inputs[0].producer()  # type: ignore[union-attr]
    return (factors, lookup) if lookup and lookup.op_type == "GatherBlockQuantized" else None


def _take_in_factors(node: ir.Node, factors: Any, lookup: ir.Node | None) -> ir.Node:
    """Moves the factors into the weight's operator. Returns the node that is no longer needed."""
    attribute = ir.AttrTensor(FACTORS, factors)
    if lookup is None:
        for reader in node.successors():
            reader.attributes.add(attribute)
        node.outputs[0].replace_all_uses_with(node.inputs[0])  # type: ignore[arg-type]
        return node
    node.op_type, node.domain = lookup.op_type, lookup.domain
    node.attributes.update({**lookup.attributes, FACTORS: attribute})
    node.resize_inputs(len(lookup.inputs))
    for position, value in enumerate(lookup.inputs):
        node.replace_input_with(position, value)
    return lookup


def _only_read_by(node: ir.Node, op_types: Collection[str], position: int) -> bool:
    uses = node.outputs[0].uses()
    return bool(uses) and all(it.node.op_type in op_types and it.idx == position for it in uses)


def _inputs(value: ir.Value | None, op_type: str) -> Any:
    node = value.producer() if value else None
    return node and node.op_type == op_type and not node.attributes.get_int("axis") and node.inputs


def _is_weight(value: ir.Value) -> bool:
    return any(
        _is_weight(node.outputs[0])
        if node.op_type == "Transpose"
        else node.op_type in nodes.WEIGHTED_OPS and position == 1
        for node, position in value.uses()
    )


def _is_barrier(node: ir.Node) -> bool:
    """Whether it is a Sum of one tensor, which only stops onnxruntime from fusing its
    neighbours."""
    is_idle = node.op_type == "Sum" and len(node.inputs) == 1 and not nodes.layer_outputs(node)
    return is_idle and bool(node.outputs[0].uses()) and not node.outputs[0].is_graph_output()


def _widens(node: ir.Node) -> bool:
    """Whether it casts stored 4-bit integers to the 8 bits that kernels take."""
    stored = stored_tensor(node.inputs[0]) if node.op_type == "Cast" else None
    wide = stored and _WIDER.get(stored.dtype)
    return bool(wide) and node.attributes.get_int("to") == wide


def _narrow(graph: ir.Graph, cast: ir.Node) -> None:
    levels: Any = cast.inputs[0]
    for reader, position in cast.outputs[0].uses():
        reader.replace_input_with(position, levels)
        zeros = constant(ops.input_of(reader, 2)) if reader.op_type == ops.DEQUANTIZE else None
        if zeros is not None:
            name = f"{reader.outputs[0].name}::zero_point"
            reader.replace_input_with(2, store(graph, name, zeros.astype(levels.dtype.numpy())))


def _raise(
    graph: ir.Graph, node: ir.Node, levels: Any, scale: Any, zero_point: Any, rows: Any
) -> list[ir.Node]:
    """Turns the Mul into a DequantizeLinear. Returns the nodes that used to feed it."""
    before, name, given = list(node.predecessors()), node.outputs[0].name, [levels]
    zero_point = np.broadcast_to(zero_point, scale.shape).astype(constant(levels).dtype)  # type: ignore[union-attr]
    for role, array in (("scale", scale), ("zero_point", zero_point)):
        given.append(store(graph, f"{name}::{role}", array.reshape(-1 if array.size > 1 else ())))
    axis = ir.AttrInt64("axis", int(np.argmax(scale.shape or 0)))
    if rows is None:
        node.op_type, node.attributes["axis"] = ops.DEQUANTIZE, axis
    else:
        table = ir.Node("", ops.DEQUANTIZE, given, [axis], name=f"{name}::dequantize")
        table.outputs[0].name = f"{name}::table"
        graph.insert_before(node, table)
        node.op_type, given = "Gather", [table.outputs[0], rows]
    node.resize_inputs(len(given))
    for position, value in enumerate(given):
        node.replace_input_with(position, value)
    return before
