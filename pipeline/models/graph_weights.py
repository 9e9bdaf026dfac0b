"""A graph's stored tensors, as its layers use them."""

from __future__ import annotations

from collections.abc import Iterator

from torch import Tensor
from torch.fx import GraphModule, Node

from pipeline.models import graph_nodes as nodes
from pipeline.models.base import Weight
from pipeline.models.flow import WEIGHTED
from pipeline.models.stamps import stamp_of


def graph_weights(module: GraphModule) -> dict[str, Weight]:
    found: dict[str, Weight] = {}
    parameters = dict(module.named_parameters(remove_duplicate=False))
    for (source, reader), name in weight_names(module).items():
        values = None if name in found else nodes.constant_value(source)
        if isinstance(values, Tensor) and values.is_floating_point():
            scale = nodes.broadcast_scale(source, values)
            is_plain = source.op == "get_attr" and source.target not in parameters
            is_buffer = is_plain and nodes.op_kind(reader) not in WEIGHTED
            scale = None if scale is None else scale.cpu()
            found[name] = Weight(values.detach().cpu(), scale, is_buffer)
    return found


def weight_names(module: GraphModule) -> dict[tuple[Node, Node], str]:
    """The float model's name for each of the `uses` of a stored tensor."""
    names = {}
    # Folding and conversion rename a conv's or linear's tensors; its stamp keeps the old names.
    for node in module.graph.nodes:
        stamp = stamp_of(node)
        if not (stamp and stamp.parameters and nodes.op_kind(node) in WEIGHTED):
            continue
        for role in ("weight", "bias"):
            name, source = getattr(stamp.parameters, role), nodes.arguments(node).get(role)
            if name and source:
                names[source, node] = name
    for node in module.graph.find_nodes(op="get_attr"):
        for use in uses(node):
            names.setdefault(use, str(node.target))
    return names


def uses(node: Node) -> Iterator[tuple[Node, Node]]:
    """Each op that reads a tensor, with the node that hands it over after any quantizers."""
    for user in node.users:
        if not nodes.is_quantizer_node(user):
            yield node, user
        elif user.args[0] is node:  # and not the quantizer's own scale
            yield from uses(user)
