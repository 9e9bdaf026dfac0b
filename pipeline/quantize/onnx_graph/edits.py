"""Edits of an ONNX graph that keep the names of its values and layers."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import onnx_ir as ir

from pipeline.models.layer_ids import LAYER_ID_KEY
from pipeline.models.onnx import nodes


def rewrite(node: ir.Node, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> None:
    """Changes a node's operator and inputs in place, keeping its name and metadata."""
    node.op_type, node.domain = op_type, ""
    node.attributes.clear()
    node.attributes.update({it.name: it for it in ir.convenience.convert_attributes(attributes)})
    node.resize_inputs(len(inputs))
    for position, value in enumerate(inputs):
        node.replace_input_with(position, value)


def insert(reader: ir.Node, op_type: str, *inputs: Any, **attributes: Any) -> Any:
    """Inserts a node before `reader`, in the same layer, and returns its output."""
    node = ir.node(op_type, inputs, attributes, name=f"{reader.name}_{op_type}")
    node.outputs[0].name = f"{reader.outputs[0].name}_{op_type}"
    if LAYER_ID_KEY in reader.metadata_props:
        layer_id = replace(nodes.layer_id_of(reader), parameters=None)
        node.metadata_props[LAYER_ID_KEY] = layer_id.to_json()
    reader.prepend(node)
    return node.outputs[0]


def join_layers(before: ir.Node, after: ir.Node) -> None:
    """Merges the two nodes' layers into one. The value between them stops being a layer output."""
    before.metadata_props.pop(nodes.OUTPUTS_KEY, None)
    first, second = map(nodes.layer_id_of, (before, after))
    for node in (before.graph or ()) if first.key != second.key else ():
        if LAYER_ID_KEY in node.metadata_props and (own := nodes.layer_id_of(node)).key in (
            first.key,
            second.key,
        ):
            joined = replace(own, members=first.members + second.members)
            node.metadata_props[LAYER_ID_KEY] = joined.to_json()


def take_over_output(old: ir.Value, new: ir.Value, spare_name: str) -> None:
    """`new` becomes the graph's output under the name of `old`, wherever that is listed."""
    outputs = old.graph.outputs  # type: ignore[union-attr]
    new.name, old.name, new.shape = old.name, spare_name, old.shape
    for position in [n for n, value in enumerate(outputs) if value is old]:
        outputs[position] = new
