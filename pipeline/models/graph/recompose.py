"""Puts back the convs and linears that `run_decompositions` took apart."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
from torch.fx import Graph, Node

from pipeline.models.graph import nodes

_CONV_OPTIONS = ("stride", "padding", "dilation", "groups")
_TRANSPOSED_OPTIONS: tuple[str, ...] = ("stride", "padding", "output_padding", "groups", "dilation")


def recompose(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.convolution.default):
        _name_conv(node)
    calls: dict[Any, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        is_piece = nodes.gives_tensors(node) and not nodes.is_quantizer_node(node)
        if node.op == "call_function" and is_piece and nodes.called_function(node) == "linear":
            calls[node.meta.get("torch_fn", node), *node.meta.get("nn_module_stack", ())].append(
                node
            )
    for pieces in calls.values():
        _join_linear(pieces)


def _name_conv(node: Node) -> None:
    given, rank = nodes.arguments(node), node.meta["val"].ndim - 2
    if given["transposed"]:
        overloads, options = getattr(torch.ops.aten, f"conv_transpose{rank}d"), _TRANSPOSED_OPTIONS
        node.target = overloads.default if rank == 1 else overloads.input
    else:
        node.target, options = getattr(torch.ops.aten, f"conv{rank}d").default, _CONV_OPTIONS
    node.args, node.kwargs = tuple(given[key] for key in ("input", "weight", "bias", *options)), {}


def _join_linear(pieces: list[Node]) -> None:
    """They are views, a transposed weight, a matrix product and perhaps an added bias."""
    *inner, result = pieces
    roles: dict[str, list[Node]] = defaultdict(list)
    for piece in pieces:
        for position, read in enumerate(piece.args):
            if isinstance(read, Node) and read not in pieces and not nodes.is_size(read):
                name = nodes.op_name(piece)
                is_bias = (name, position) in (("addmm", 0), ("add", 1))
                role = "weight" if name in ("permute", "t") else "bias" if is_bias else "input"
                roles[role].append(read)
    is_whole = len(roles["input"]) == len(roles["weight"]) == 1 and len(roles["bias"]) < 2
    if is_whole and all(user in pieces for piece in inner for user in piece.users):
        result.target = torch.ops.aten.linear.default
        result.args, result.kwargs = (*roles["input"], *roles["weight"], *roles["bias"]), {}
        for piece in reversed(inner):
            result.graph.erase_node(piece)
