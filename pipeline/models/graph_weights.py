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
    # Folding and conversion rename a conv's or linear's tensors; its stamp keeps the old names.
    claimed: set[tuple[Node, Node]] = set()
    for node in module.graph.nodes:
        stamp = stamp_of(node)
        if not (stamp and stamp.parameters and nodes.op_kind(node) in WEIGHTED):
            continue
        for role in ("weight", "bias"):
            name, source = getattr(stamp.parameters, role), nodes.arguments(node).get(role)
            if name and source:
                values = nodes.constant_value(source).detach()
                scale = nodes.broadcast_scale(source, values)
                found.setdefault(name, Weight(values.cpu(), None if scale is None else scale.cpu()))
                claimed.add((source, node))
    parameters = dict(module.named_parameters(remove_duplicate=False))
    for node in module.graph.find_nodes(op="get_attr"):
        readers = [use for use in _uses(node) if use not in claimed]
        values = nodes.constant_value(readers[0][0]) if readers else None
        if isinstance(values, Tensor) and values.is_floating_point():
            is_buffer = node.target not in parameters and readers[0][0] is node
            found.setdefault(str(node.target), Weight(values.detach().cpu(), is_buffer=is_buffer))
    return found


def _uses(node: Node) -> Iterator[tuple[Node, Node]]:
    """Each op that reads a stored tensor, with the node that hands it over after any quantizers."""
    for user in node.users:
        if not nodes.is_quantizer_node(user):
            yield node, user
        elif user.args[0] is node:  # and not the quantizer's own scale
            yield from _uses(user)
