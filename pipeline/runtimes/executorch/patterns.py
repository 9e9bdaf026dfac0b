"""Rewrites a PT2E graph into the patterns that XNNPACK's partitioner takes. No value changes."""

from __future__ import annotations

import copy

import torch
from torch.fx import GraphModule, Node

from pipeline.models.graph import nodes
from pipeline.models.layer_graph import WEIGHTED

_aten = torch.ops.aten
_OFFSET = 128


def for_xnnpack(module: GraphModule) -> GraphModule:
    module = copy.deepcopy(module)
    constants = nodes.constant_nodes(module.graph)
    for node in list(module.graph.nodes):
        if node in constants:
            if nodes.is_dequantize(node) and not all(map(_takes_integers, _uses(node))):
                value = nodes.constant_value(node).detach()
                node.replace_all_uses_with(nodes.store(module, node, f"{node.name}_float", value))
        elif node.args and node.args[-1] is torch.uint8 and _is_rounding(node):
            _make_signed(node)
        elif node.target is _aten.mul.Tensor:
            _join_hardswish(node)
    return nodes.tidy(module)


def _uses(node: Node) -> list[tuple[Node, Node]]:
    return [(node, user) for user in node.users]


def _takes_integers(use: tuple[Node, Node]) -> bool:
    """Only the weights of integer kernels stay rounded. XNNPACK rounds a bias itself."""
    stored, user = use
    if nodes.op_name(user) == "embedding":
        return True
    is_integer = nodes.op_kind(user) in WEIGHTED and nodes.is_dequantize(user.all_input_nodes[0])
    return is_integer and user.args[1] is stored


def _is_rounding(node: Node) -> bool:
    return nodes.is_quantizer_node(node) or nodes.op_name(node) == "choose_qparams"


def _make_signed(node: Node) -> None:
    """The same levels, 128 lower. A zero point that is found in each run follows by itself."""
    args = list(node.args)
    is_choice = nodes.op_name(node) == "choose_qparams"
    for at in (1, 2) if is_choice else (2, 3, 4):
        if isinstance(level := args[at], int):
            args[at] = level - _OFFSET
    node.args = (*args[:-1], torch.int8)


def _join_hardswish(product: Node) -> None:
    """XNNPACK has a kernel for the whole, and none for the gate."""
    x, gate = product.args
    if isinstance(x, Node) and isinstance(gate, Node) and gate.target is _aten.hardsigmoid.default:
        given = gate.all_input_nodes[0]
        if given is x or (
            nodes.is_dequantize(x) and (x.target, x.args) == (given.target, given.args)
        ):
            product.target, product.args = _aten.hardswish.default, (x,)
