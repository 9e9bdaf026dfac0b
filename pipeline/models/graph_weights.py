"""A graph's stored tensors, as its layers use them."""

from __future__ import annotations

from torch.fx import GraphModule, Node

from pipeline.models import graph_nodes as nodes
from pipeline.models.base import STATISTICS, Weight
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
        name = str(node.target)
        is_weight = name in parameters or name.endswith((".weight", ".bias", *STATISTICS))
        users = (user for user in node.users if not nodes.is_quantizer_node(user))
        if is_weight and any((node, user) not in claimed for user in users):
            values = nodes.constant_value(node).detach().cpu()
            found.setdefault(name, Weight(values, is_statistic=name.endswith(STATISTICS)))
    return found
