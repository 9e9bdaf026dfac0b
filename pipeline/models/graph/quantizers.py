"""Lists a graph's quantizers, and makes copies with them lowered, folded or taken out."""

from __future__ import annotations

import copy
import importlib
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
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
    """All quantizers, and the names of the static activation quantizers by node."""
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
        if is_weight and qparams.bits == 8 and qparams.limits[1] - qparams.limits[0] in (14, 15):
            qparams = replace(
                qparams, dtype=qparams.dtype.replace("8", "4")
            )  # torch has no such type
        places = _weight_places(node, names) if is_weight else _activation_places(node, layer_graph)
        for place in {(p["layer"], p["call"], p.get("weight")): p for p in places}.values():
            found.append(qparams.placed(name, **place))
        if not is_weight and not qparams.dynamic:
            static[node] = name
    found.sort(key=lambda q: (order.get(Key(q.layer, q.call or 0), -1), PARTS.index(q.part)))
    return found, static


def _starts_rounding(node: Node) -> bool:
    """Whether a quantizer starts here. A dequantize counts if it reads a stored integer weight."""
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
    qparams = replace(qparams, scale=scale, zero_point=zero_point.cpu().long())
    return replace(qparams, axis=given.get("axis"), calibrated=not are_defaults(scale, zero_point))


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
        yield {**tap.key._asdict(), "part": "outputs", "tap": tap}
        return
    for _, reader in uses(node):
        layer_id = layer_id_of(reader)
        if layer_id and nodes.gives_tensors(reader):
            yield {**layer_id.key._asdict(), "part": "inputs", "tap": tap}
        elif reader.op == "output" and tap:
            yield {**tap.key._asdict(), "part": "outputs", "tap": tap}


def _tap_of(node: Node, layer_graph: LayerGraph) -> Tap | None:
    if node.op == "placeholder":
        return Tap(*input_member(node.graph.find_nodes(op="placeholder").index(node)).key, "")
    layer_id = layer_id_of(node)
    if layer_id and layer_id.output is not None and layer_id.key in layer_graph.steps:
        return Tap(*layer_id.key, layer_id.output)
    return None


def with_observers_lowered(module: GraphModule) -> GraphModule:
    """Observer modules become quantize and dequantize ops, which `torch.export` can save."""
    if not any(
        node.op == "call_module" and nodes.is_quantizer_node(node) for node in module.graph.nodes
    ):
        return module
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e  # 3 s to import

    return nodes.tidy(convert_pt2e(copy.deepcopy(module), fold_quantize=False))


def quantizer_ops(per_channel: bool) -> list[Any]:
    """PT2E's quantize and dequantize."""
    importlib.import_module("torch.ao.quantization.fx._decomposed")  # it registers them
    names = (
        f"{op}_per_{'channel' if per_channel else 'tensor'}" for op in ("quantize", "dequantize")
    )
    return [getattr(torch.ops.quantized_decomposed, name).default for name in names]


def with_weights_folded(module: GraphModule) -> GraphModule:
    """Weights are stored as integers, under the names that `convert_pt2e` would give them."""
    module = copy.deepcopy(with_observers_lowered(module))
    constants, numbers = nodes.constant_nodes(module.graph), itertools.count()
    for node in [node for node in module.graph.nodes if node in constants]:
        if nodes.is_quantize(node):
            name, trains = f"_frozen_param{next(numbers)}", False
        # The bias stays in float.
        elif nodes.is_offset(node) and not all(map(nodes.is_quantize, node.users)):
            name, trains = f"{node.name}_corrected", True
        else:
            continue
        with torch.no_grad():
            value = nodes.constant_value(node).contiguous()
        node.replace_all_uses_with(nodes.store(module, node, name, value, trains))
    return nodes.tidy(module)


def without_quantizers(module: GraphModule, keep_weights: bool = False) -> GraphModule:
    """Removes the quantizers. A converted graph has no float weights, so it needs
    `keep_weights`."""
    module = copy.deepcopy(module)
    kept = nodes.constant_nodes(module.graph) if keep_weights else set()
    quantizers = [n for n in module.graph.nodes if nodes.is_quantizer_node(n) and n not in kept]
    for node in reversed(quantizers):
        node.replace_all_uses_with(nodes.source_of(node))
        module.graph.erase_node(node)
    module.delete_all_unused_submodules()
    return nodes.tidy(module)


def rounded_from(x: Tensor, axis: int) -> Tensor:
    """Fake-quantizes to 8 bits, with one dynamic range over this axis and all later ones."""
    rows = x.flatten(axis)
    low, high = rows.amin(-1, keepdim=True).clamp(max=0), rows.amax(-1, keepdim=True).clamp(min=0)
    gain = torch.where(high > low, 255 / (high - low), 1)
    zero = (-low * gain).round()
    return ((((rows * gain).round() + zero).clamp(0, 255) - zero) / gain).reshape(x.shape)
