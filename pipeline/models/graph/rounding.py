"""Lists the places where a graph rounds: quantize ops, stored integers and observer modules."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.fx import GraphModule, Node

from pipeline.models.graph import nodes
from pipeline.models.graph.weights import uses, weight_names
from pipeline.models.layer_graph import Key, Kind, LayerGraph, Tap, input_member
from pipeline.models.layer_ids import layer_id_of
from pipeline.models.quant_params import PARTS, Quantizer, QuantParams, are_defaults
from pipeline.models.torch_ao.quantizers import observer_qparams

_Fields = dict[str, Any]


def read_quantizers(
    module: GraphModule, layer_graph: LayerGraph
) -> tuple[list[Quantizer], dict[Node, str]]:
    """The quantizers, and the nodes of those that round activations by a fixed scale."""
    constants, names = nodes.constant_nodes(module.graph), weight_names(module)
    order = {key: position for position, key in enumerate(layer_graph.steps)}
    found: list[Quantizer] = []
    static: dict[Node, str] = {}
    for node in filter(_starts_rounding, module.graph.nodes):
        qparams = qparams_at(node, constants)
        if qparams is None:
            continue
        name = str(node.target) if node.op == "call_module" else node.name
        is_weight = node.all_input_nodes[0] in constants
        places = _weight_places(node, names) if is_weight else _activation_places(node, layer_graph)
        for place in {(p["layer"], p["call"], p.get("weight")): p for p in places}.values():
            found.append(qparams.placed(name, **place))
        if not is_weight and not qparams.dynamic:
            static[node] = name
    found.sort(key=lambda q: (order.get(Key(q.layer, q.call or 0), -1), PARTS.index(q.part)))
    return found, static


def _starts_rounding(node: Node) -> bool:
    """A dequantize counts where no quantize feeds it, as with a weight stored in integers."""
    if nodes.is_dequantize(node):
        return node.all_input_nodes[0].op == "get_attr"
    return nodes.is_quantizer_node(node) and not nodes.is_offset(node)


def qparams_at(node: Node, constants: set[Node]) -> QuantParams | None:
    if node.op == "call_module":
        return observer_qparams(nodes.attribute(node, str(node.target)))
    given, parameters = nodes.arguments(node), node.args[1:3]
    qparams = QuantParams.of(given["dtype"])
    if qparams.low is not None:
        qparams = replace(qparams, low=given["quant_min"], high=given["quant_max"])
    if any(isinstance(item, Node) and item not in constants for item in parameters):
        return replace(qparams, dynamic=True)
    scale, zero_point = (
        nodes.constant_value(item) if isinstance(item, Node) else item for item in parameters
    )
    scale = torch.as_tensor(scale, dtype=torch.float64).detach().cpu()
    zero_point = torch.as_tensor(torch.zeros_like(scale) if zero_point is None else zero_point)
    parts: _Fields = {
        "scale": scale,
        "zero_point": zero_point.cpu().long(),
        "axis": given.get("axis"),
    }
    return replace(qparams, calibrated=not are_defaults(scale, zero_point), **parts)


def _weight_places(node: Node, names: dict[tuple[Node, Node], str]) -> Iterator[_Fields]:
    for use in uses(node):
        layer_id, name = layer_id_of(use[1]), names.get(use)
        layer, call = layer_id.key if layer_id else ((name or "").rpartition(".")[0], 0)
        yield {"layer": layer, "call": call, "part": "weights", "weight": name}


def _activation_places(node: Node, layer_graph: LayerGraph) -> Iterator[_Fields]:
    source = nodes.source_of(node)
    tap = _tap_of(source, layer_graph)
    writer = layer_graph.steps[tap.key].members[-1] if tap else None
    is_layer = writer and (writer.is_module or writer.kind not in (Kind.INPUT, Kind.MOVE))
    feeds_all = node.all_input_nodes[0] is source and nodes.after_quantizer(source) != [source]
    if tap and is_layer and feeds_all:
        yield {"layer": tap.layer, "call": tap.call, "part": "outputs", "tap": tap}
        return
    for _, reader in uses(node):
        layer_id = layer_id_of(reader)
        if layer_id and nodes.gives_tensors(reader):
            yield {
                "layer": layer_id.key.layer,
                "call": layer_id.key.call,
                "part": "inputs",
                "tap": tap,
            }
        elif reader.op == "output" and tap:
            yield {"layer": tap.layer, "call": tap.call, "part": "outputs", "tap": tap}


def _tap_of(node: Node, layer_graph: LayerGraph) -> Tap | None:
    if node.op == "placeholder":
        return Tap(*input_member(node.graph.find_nodes(op="placeholder").index(node)).key, "")
    layer_id = layer_id_of(node)
    if layer_id and layer_id.output is not None and layer_id.key in layer_graph.steps:
        return Tap(*layer_id.key, layer_id.output)
    return None
