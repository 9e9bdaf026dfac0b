"""Simplifies or converts an ONNX graph while carrying the layer ids over to it."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import replace

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript import optimizer, version_converter

from pipeline.core.errors import InputError
from pipeline.models.layer_ids import LAYER_ID_KEY, LayerId
from pipeline.models.onnx import nodes
from pipeline.models.onnx.ops import is_quantizer
from pipeline.models.onnx.units import after_quantizers

_FX_NODE_NAME = re.compile(r"%(\w+) :")
_PIN_DOMAIN = "quantscope"


def simplify_with_ids(model: ir.Model, layer_ids: Mapping[str, LayerId]) -> None:
    """Simplifies an exported model, and stores each node's layer id in it.

    `layer_ids` is keyed by FX node name, which the exporter also gives to that node's value.
    Constants are folded, but no operators are merged: a merged node would belong to two layers.
    """
    outputs: dict[ir.Value, LayerId] = {}
    for node in model.graph:
        origin = _FX_NODE_NAME.match(node.metadata_props.get("pkg.torch.onnx.fx_node", ""))
        if origin and origin[1] in layer_ids:
            node.metadata_props[LAYER_ID_KEY] = replace(layer_ids[origin[1]], output=None).to_json()
        for value in node.outputs:
            if (own := layer_ids.get(str(value.name))) and own.output is not None:
                outputs[value] = own
    stored = model.graph.initializers.items()
    weights = {name for name, value in stored if value.dtype and value.dtype.is_floating_point()}

    def should_fold(node: ir.Node) -> bool | None:
        # A folded weight would lose its name. A linear's transposed one is known by its layer id.
        reads_weight = any(value is not None and value.name in weights for value in node.inputs)
        return (
            False if is_quantizer(node) or (reads_weight and node.op_type != "Transpose") else None
        )

    passes.InlinePass()(model)
    simplify(model, outputs, should_fold)
    passes.OutputFixPass()(model)  # each output gets a name of its own
    _name_new_nodes(model.graph, {})


def simplify(
    model: ir.Model,
    outputs: Mapping[ir.Value, LayerId],
    should_fold: Callable[[ir.Node], bool | None],
) -> None:
    """Folds constants, while keeping the layer outputs in `outputs` marked. Each node must have its
    layer id already."""
    graph = model.graph
    by_value = {v.name: n.metadata_props.get(LAYER_ID_KEY) for n in graph for v in n.outputs}
    pins = [(_pin(graph, value), own) for value, own in outputs.items()]
    graph.opset_imports[_PIN_DOMAIN] = 1
    for _ in range(2):
        optimizer.fold_constants(
            model,
            onnx_shape_inference=True,
            should_fold=lambda node: node.domain != _PIN_DOMAIN and should_fold(node),
        )
        passes.RemoveUnusedNodesPass()(model)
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


def raise_opset(model: ir.Model, least: int) -> None:
    """Converts to at least this opset. It works around onnx's converter, which drops nodes'
    metadata and fails on operators that it does not know."""
    old = model.opset_imports.get("", least)
    if old >= least:
        return
    notes = {node.outputs[0].name: node.metadata_props for node in model.graph.all_nodes()}
    for node in model.graph.all_nodes():
        if not node.domain and not onnx.defs.has(node.op_type, old):
            node.domain, model.opset_imports[_PIN_DOMAIN] = _PIN_DOMAIN, 1
    logging.getLogger(version_converter.__name__).setLevel(logging.ERROR)
    version_converter.convert_version(model, least, fallback=True)
    if model.opset_imports[""] < least:
        raise InputError(
            f"onnx cannot convert the model from opset {old} to {least}, which its quantizers "
            "need. Export it again, at that opset or later."
        )
    model.opset_imports.pop(_PIN_DOMAIN, None)
    for node in model.graph.all_nodes():
        node.domain = node.domain.removeprefix(_PIN_DOMAIN)
        node.metadata_props.update(notes.get(node.outputs[0].name, {}))
    _name_new_nodes(model.graph, {})


def _name_new_nodes(graph: ir.Graph, by_value: Mapping[str | None, str | None]) -> None:
    """Gives layer ids to new nodes. A replacement node keeps its value's name, but not its
    metadata."""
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
    """The readers beyond the node's quantizers. A multiplication by channel factors may have no
    other neighbours."""
    is_on_input = any(value and value.is_graph_input() for value in node.inputs)
    forms = after_quantizers(node.outputs[0]) if is_on_input or node.op_type == "Mul" else ()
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
