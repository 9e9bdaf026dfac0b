"""A graph's stored tensors, as its layers use them."""

from __future__ import annotations

import re
from collections.abc import Iterator

from torch import Tensor
from torch.fx import GraphModule, Node

from pipeline.models.base import Weight
from pipeline.models.graph import nodes
from pipeline.models.layer_graph import WEIGHTED
from pipeline.models.layer_ids import layer_id_of
from pipeline.models.rescaling import FACTORS

_HOLDS_ITS_WEIGHTS = re.compile(r"embedding(_bag)?|(native_)?(layer|group)_norm|prelu")


def graph_weights(module: GraphModule) -> dict[str, Weight]:
    found: dict[str, Weight] = {}
    parameters = dict(module.named_parameters(remove_duplicate=False))
    for (source, reader), name in weight_names(module).items():
        values = None if name in found else nodes.constant_value(source)
        if isinstance(values, Tensor) and values.is_floating_point():
            scale = nodes.broadcast_scale(source, values)
            is_plain = source.op == "get_attr" and source.target not in parameters
            is_weighted = nodes.op_kind(reader) in WEIGHTED or nodes.op_name(reader) == "addmm"
            is_buffer = (is_plain and not is_weighted) or name.startswith(FACTORS)
            scale = None if scale is None else scale.cpu()
            found[name] = Weight(values.detach().cpu(), scale, is_buffer)
    return found


def weight_names(module: GraphModule) -> dict[tuple[Node, Node], str]:
    """The float model's name for each of the `uses` of a stored tensor."""
    names: dict[tuple[Node, Node], str] = {}
    # Folding and conversion rename a conv's or linear's tensors; its layer id keeps the old ones.
    for node in module.graph.nodes:
        layer_id = layer_id_of(node)
        if layer_id and (own := layer_id.parameters) and nodes.op_name(node) == "addmm":
            given = nodes.arguments(node)
            names[given["mat2"], node], names[given["self"], node] = str(own.weight), str(own.bias)
        for role in ("weight", "bias") if layer_id else ():
            if name := _name_by_layer(node, role):
                names[nodes.arguments(node)[role], node] = name
    for node in module.graph.find_nodes(op="get_attr"):
        for use in uses(node):
            is_factors = nodes.op_name(use[1]) == "mul" and not layer_id_of(use[1])
            # Conversion renamed it.
            is_renamed = is_factors and str(node.target).startswith("_frozen")
            names.setdefault(use, f"{FACTORS}_{use[1].name}" if is_renamed else str(node.target))
    return names


def _name_by_layer(node: Node, role: str) -> str | None:
    layer_id = layer_id_of(node)
    assert layer_id is not None
    if layer_id.parameters and nodes.op_kind(node) in WEIGHTED:
        return getattr(layer_id.parameters, role) if nodes.arguments(node).get(role) else None
    if not (_HOLDS_ITS_WEIGHTS.fullmatch(nodes.op_name(node)) and layer_id.members[0].is_module):
        return None
    given, layer = nodes.arguments(node).get(role), layer_id.members[0].layer
    stored = nodes.source_of(given) if given else None
    # A tied tensor is stored under only one of its names, and a converted one under none.
    is_elsewhere = (
        stored and stored.op == "get_attr" and not str(stored.target).startswith(f"{layer}.")
    )
    return f"{layer}.{role}" if is_elsewhere else None


def uses(node: Node) -> Iterator[tuple[Node, Node]]:
    """Yields (giver, reader) for each op that reads a tensor. The giver is the last quantizer, if
    any."""
    for user in node.users:
        if not nodes.is_quantizer_node(user):
            yield node, user
        elif user.args[0] is node:  # the tensor is the quantizer's input, not its scale
            yield from uses(user)
