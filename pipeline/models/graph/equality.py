"""Proves that two graphs compute the same, as a fake-quantized one and its converted form do."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from pipeline.models.graph import nodes
from pipeline.models.layer_graph import Tap

Tapped = tuple[GraphModule, Mapping[Node, list[Tap]]]


def compute_alike(first: Tapped, second: Tapped) -> bool:
    """Whether two graphs make the same calls, with the same taps and constants. False if in
    doubt."""
    (one, taps), (other, other_taps) = first, second
    if nodes.writes_in_place(one) or nodes.writes_in_place(other) or len(taps) != len(other_taps):
        return False
    ours, theirs = nodes.constant_nodes(one.graph), nodes.constant_nodes(other.graph)
    waiting = [(one.graph.output_node(), other.graph.output_node())]
    seen = set(waiting)
    while waiting:
        a, b = waiting.pop()
        if taps.get(a) != other_taps.get(b):
            return False
        if "get_attr" in (a.op, b.op):
            if not (a in ours and b in theirs and _equal(*map(nodes.constant_value, (a, b)))):
                return False
            continue
        (call, inputs), (other_call, other_inputs) = _call(a), _call(b)
        if a.op == "call_module" or call != other_call:
            return False
        waiting += (new := set(zip(inputs, other_inputs, strict=True)) - seen)
        seen |= new
    return taps.keys() <= {a for a, _ in seen}


def _call(node: Node) -> tuple[object, list[Node]]:
    """Splits a node into a description of its call, and the nodes that it reads."""
    inputs: list[Node] = []
    arguments = map_arg((node.args, node.kwargs), inputs.append)
    return (node.op, node.target, repr(arguments)), inputs


def _equal(a: object, b: object) -> bool:
    return isinstance(a, Tensor) and isinstance(b, Tensor) and a.dtype == b.dtype and a.equal(b)
