"""Simplifies a freshly exported ONNX graph while carrying the layer ids over to it."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import replace

import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript import optimizer

from pipeline.models.layer_ids import LAYER_ID_KEY, LayerId
from pipeline.models.onnx import nodes
from pipeline.models.onnx.ops import is_quantizer
from pipeline.models.onnx.units import after_quantizers

_FX_NODE_NAME = re.compile(r"%(\w+) :")
_PIN_DOMAIN = "quantscope"


def simplify_with_ids(model: ir.Model, layer_ids: Mapping[str, LayerId]) -> None:
    """`layer_ids` is by graph node name, which the exporter also gives to that node's value.

    Constants are folded, but no operators are merged: a merged node would belong to two layers.
    """
    graph = model.graph
    by_value: dict[str | None, str] = {}
    pins: list[tuple[ir.Node, LayerId]] = []
    for node in list(graph):
        origin = _FX_NODE_NAME.match(node.metadata_props.get("pkg.torch.onnx.fx_node", ""))
        if origin and origin[1] in layer_ids:
            text = replace(layer_ids[origin[1]], output=None).to_json()
            node.metadata_props[LAYER_ID_KEY] = text
            by_value.update({value.name: text for value in node.outputs})
        for value in node.outputs:
            own = layer_ids.get(str(value.name))
            if own and own.output is not None:
                pins.append((_pin(graph, value), own))
    _fold(model)
    _name_new_nodes(graph, by_value)
    for pin, layer_id in pins:
        _mark_output(pin.inputs[0], layer_id)
        graph.outputs.remove(pin.outputs[0])
        graph.remove(pin, safe=True)
    del graph.opset_imports[_PIN_DOMAIN]
    for finish in (
        passes.RemoveUnusedNodesPass(),
        passes.RemoveUnusedFunctionsPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.OutputFixPass(),
        passes.RemoveUnusedOpsetsPass(),
    ):
        finish(model)
    _name_new_nodes(graph, {})


def _pin(graph: ir.Graph, value: ir.Value) -> ir.Node:
    """A reader that folding cannot remove, so it still points at the value afterwards."""
    pin = ir.node("Pin", [value], domain=_PIN_DOMAIN)
    graph.append(pin)
    graph.outputs.append(pin.outputs[0])
    return pin


def _fold(model: ir.Model) -> None:
    stored = model.graph.initializers.items()
    weights = {name for name, value in stored if value.dtype and value.dtype.is_floating_point()}

    def should_fold(node: ir.Node) -> bool | None:
        # A folded weight would lose its name. A linear's transposed one is known by its layer id.
        reads_weight = any(value is not None and value.name in weights for value in node.inputs)
        keeps = is_quantizer(node) or node.domain == _PIN_DOMAIN
        return False if keeps or (reads_weight and node.op_type != "Transpose") else None

    model.graph.opset_imports[_PIN_DOMAIN] = 1
    passes.InlinePass()(model)
    for _ in range(2):
        optimizer.fold_constants(model, onnx_shape_inference=True, should_fold=should_fold)
        passes.RemoveUnusedNodesPass()(model)


def _name_new_nodes(graph: ir.Graph, by_value: Mapping[str | None, str]) -> None:
    """A node that replaces another keeps its value's name, but not its metadata."""
    for node in reversed(graph):
        if is_quantizer(node):
            node.metadata_props.pop(LAYER_ID_KEY, None)
        elif LAYER_ID_KEY not in node.metadata_props and node.domain != _PIN_DOMAIN:
            neighbours = (*node.successors(), *node.predecessors(), *_past_quantizers(node))
            nearby = (other.metadata_props.get(LAYER_ID_KEY) for other in neighbours)
            text = by_value.get(node.outputs[0].name) or next(filter(None, nearby), None)
            if text:
                node.metadata_props[LAYER_ID_KEY] = text


def _past_quantizers(node: ir.Node) -> list[ir.Node]:
    """The multiplication that equalises a model's input has no other neighbours."""
    is_on_input = any(value and value.is_graph_input() for value in node.inputs)
    forms = after_quantizers(node.outputs[0]) if is_on_input else ()
    return [reader for value in forms for reader in value.consumers()]


def _mark_output(value: ir.Value | None, layer_id: LayerId) -> None:
    node = value.producer() if value else None
    # A layer that turned out to do nothing has no node of its own.
    if (
        value
        and node
        and LAYER_ID_KEY in node.metadata_props
        and nodes.layer_id_of(node).key == layer_id.key
    ):
        marks = json.loads(node.metadata_props.get(nodes.OUTPUTS_KEY, "{}"))
        node.metadata_props[nodes.OUTPUTS_KEY] = json.dumps(
            {**marks, value.index(): layer_id.output}
        )
