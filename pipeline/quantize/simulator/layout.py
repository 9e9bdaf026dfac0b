"""Runs a graph's 2-D convs channels-last, which is about a third faster on a CPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from pipeline.models.graph import nodes

_aten = torch.ops.aten
_FOR_ANY_LAYOUT: dict[Any, Callable[..., Tensor]] = {
    _aten.view.default: _aten.reshape.default,
    _aten._unsafe_view.default: _aten.reshape.default,
    _aten.view_as.default: _aten.reshape_as.default,
}
_BOUND_TO_A_LAYOUT = ("view", "strid", "reshape_alias", "storage", "resize", "3d")


def allows_channels_last(graph: Graph) -> bool:
    """Unless some operation's result depends on how its operand lies in memory."""
    calls = [node for node in graph.nodes if node.op.startswith("call_")]
    if not all(map(_is_transparent, calls)):
        return False
    others = (nodes.op_name(node) for node in calls if node.target not in _FOR_ANY_LAYOUT)
    return not any(part in name for name in others for part in _BOUND_TO_A_LAYOUT)


def _is_transparent(node: Node) -> bool:
    """A submodule, a branch or a user's own operator may do anything with its operand."""
    if isinstance(node.target, torch._ops.OpOverload):
        return node.target.namespace in ("aten", "quantized_decomposed")
    return node.op == "call_function" and node.target.__module__ in ("_operator", "math")


def channels_last(node: Node, function: Callable[..., Any]) -> Callable[..., Any]:
    """What takes the place of the node's function."""
    if node.target not in (_aten.conv2d.default, _aten.conv2d.padding):
        return _FOR_ANY_LAYOUT.get(function, function)

    def conv(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        return function(laid_out(x) if x.ndim == 4 else x, *args, **kwargs)

    return conv


def laid_out(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)
