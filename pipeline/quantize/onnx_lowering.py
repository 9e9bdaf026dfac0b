"""Rewrites a QDQ graph into the standard ONNX patterns that onnxruntime runs fastest."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from pipeline.models.layer_ids import LAYER_ID_KEY
from pipeline.models.onnx import nodes, ops
from pipeline.models.onnx.quant_params import constant
from pipeline.quantize.simulator.of_onnx import is_global_mean


def lower(model: ir.Model) -> None:
    graph = model.graph
    for node in list(graph):
        if node.op_type in nodes.WEIGHTED_OPS and not _reads_integers(node):
            _unpack_at_load(graph, node)
        elif node.op_type == "Gather":
            _unpack_after_lookup(graph, node)
        elif is_global_mean(
            node
        ):  # only the pool has an integer kernel, and its float one is faster
            node.op_type = "GlobalAveragePool"
            node.attributes.clear()
            node.resize_inputs(1)
    for node in list(graph):
        if node.op_type in ("Conv", "ConvTranspose", "Gemm") and _reads_integers(node):
            _keep_float(graph, node)
    RemoveUnusedNodesPass()(model)


def _reads_integers(node: ir.Node) -> bool:
    source = node.inputs[0].producer() if node.inputs[0] else None
    return source is not None and source.op_type == ops.DEQUANTIZE


def _unpack_at_load(graph: ir.Graph, node: ir.Node) -> None:
    """onnxruntime dequantizes a weight anew in each run, but folds a cast and a product once."""
    weight = ops.before(node.inputs[1], ["Transpose"]) if node.inputs[1] else None
    if parts := _stored_levels(graph, weight):
        assert weight is not None
        _rescale(graph, weight.producer(), *parts)


def _unpack_after_lookup(graph: ir.Graph, node: ir.Node) -> None:
    """The table stays in integers in memory too: only the rows that are read become floats."""
    if node.attributes.get_int("axis", 0) or not (parts := _stored_levels(graph, node.inputs[0])):
        return
    rows = [
        _add(graph, node, "Gather", part, node.inputs[1])
        if part and len(part.shape or ())
        else part
        for part in parts
    ]
    _rescale(graph, node, *rows)


def _stored_levels(graph: ir.Graph, value: ir.Value | None) -> list[Any]:
    """Of a dequantized weight: its levels, its scales and any zero points, shaped to broadcast."""
    node = value.producer() if value else None
    if node is None or node.op_type != ops.DEQUANTIZE or node.attributes.get_int("block_size"):
        return []
    levels, scale, zero_point = (constant(ops.input_of(node, n)) for n in range(3))
    if levels is None or scale is None:
        return []
    shape = [1] * levels.ndim
    shape[node.attributes.get_int("axis", 1) % levels.ndim] = -1
    found: list[Any] = [node.inputs[0], None, None]
    for position, array in ((1, scale), (2, zero_point)):
        if array is not None and array.any():
            array = array.astype(np.float32).reshape(shape if array.size > 1 else ())
            tensor = ir.tensor(array, name=f"{node.outputs[0].name}_{position}")
            stored = ir.val(tensor.name, tensor.dtype, tensor.shape, const_value=tensor)
            found[position] = graph.initializers.setdefault(str(tensor.name), stored)
    return found


def _rescale(graph: ir.Graph, old: Any, levels: ir.Value, scale: Any, zero_point: Any) -> None:
    """In the place of the node `old`, whose name and notes go to the last new one."""
    value = _add(graph, old, "Cast", levels, to=ir.DataType.FLOAT)
    if zero_point is not None:
        value = _add(graph, old, "Sub", value, zero_point)
    old.op_type = "Mul"
    old.attributes.clear()
    old.resize_inputs(2)
    old.replace_input_with(0, value)
    old.replace_input_with(1, scale)


def _keep_float(graph: ir.Graph, node: ir.Node) -> None:
    """Between a dequantize and a quantize, onnxruntime rounds a float layer's weights itself.

    A Sum of one tensor changes no value, and it hides that pattern.
    """
    if not nodes.has_quantized_weights(node) and (given := node.inputs[0]):
        barrier = _add(graph, node, "Sum", given)
        barrier.type, barrier.shape = given.type, given.shape
        node.replace_input_with(0, barrier)


def _add(graph: ir.Graph, reader: ir.Node, op_type: str, *inputs: Any, **attributes: Any) -> Any:
    """A node of the reader's layer, if it has one."""
    node = ir.node(op_type, inputs, attributes, name=f"{inputs[0].name}_{op_type}_{reader.name}")
    node.outputs[0].name = f"{node.name}_Output"
    if LAYER_ID_KEY in reader.metadata_props:
        layer_id = replace(nodes.layer_id_of(reader), parameters=None)
        node.metadata_props[LAYER_ID_KEY] = layer_id.to_json()
    graph.insert_before(reader, node)
    return node.outputs[0]
