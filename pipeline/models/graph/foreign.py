"""Normalises a graph that was exported elsewhere.

`recompose` restores the convs and linears that `run_decompositions` split up. `settle_prepared`
folds a graph that was prepared for QAT.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from pipeline.models.graph import nodes
from pipeline.models.graph.quantizers import quantizer_ops
from pipeline.models.layer_graph import WEIGHTED, Kind
from pipeline.models.naming import ROLES
from pipeline.models.patterns import fold_batch_norm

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
    """Rebuilds a linear from its pieces: views, a transposed weight, a matmul and perhaps a
    bias."""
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


class _QatPattern(NamedTuple):
    """The nodes that `prepare_qat_pt2e` makes of a conv and its BatchNorm.

    They scale the weight by the BatchNorm's gain before quantizing it, divide the output by that
    gain, add the bias and normalise. At inference that equals one folded conv.
    """

    scaled_weight: Node
    conv: Node
    bias: Node | None
    norm: Node


def is_prepared(graph: Graph) -> bool:
    """Whether the graph holds anything that `settle_prepared` would change."""
    return any(_is_in_observer(node) or _pattern_before(node) for node in graph.nodes)


def settle_prepared(module: GraphModule) -> None:
    _lower_traced_observers(module)
    for pattern in list(filter(None, map(_pattern_before, module.graph.nodes))):
        _fold(module, pattern)
    nodes.tidy(module)


def _pattern_before(norm: Node) -> _QatPattern | None:
    if nodes.op_kind(norm) is not Kind.BATCH_NORM:
        return None
    division, bias = norm.all_input_nodes[0], None
    if operands := _operands(division, "add"):
        division, bias = operands
    if not (operands := _operands(division, "div")) or nodes.op_kind(operands[0]) not in WEIGHTED:
        return None
    conv, divisor = operands
    scaled = conv.all_input_nodes[1]
    while nodes.is_quantizer_node(scaled) or _is_in_observer(scaled):
        scaled = scaled.all_input_nodes[0]
    gain, factors = divisor.all_input_nodes[:1], _operands(scaled, "mul")
    if not factors or not gain or factors[1].all_input_nodes[:1] != gain:
        return None
    is_its_gain = gain[0].all_input_nodes[:1] == [nodes.arguments(norm)["weight"]]
    return _QatPattern(scaled, conv, bias, norm) if is_its_gain else None


def _operands(node: Node, op: str) -> list[Node]:
    is_match = nodes.op_name(node) == op and len(node.all_input_nodes) == 2
    return node.all_input_nodes if is_match else []


def _fold(module: GraphModule, pattern: _QatPattern) -> None:
    scaled, conv, bias, norm = pattern
    given = nodes.arguments(norm)
    statistics = {
        role: nodes.constant_value(given[key]) for role, key in ROLES.items() if given.get(key)
    }
    own_bias = nodes.constant_value(bias).flatten() if bias else None
    ones = torch.ones_like(statistics["mean"])  # the graph has scaled the weight already
    _, folded_bias, _ = fold_batch_norm(Kind.CONV, ones, own_bias, statistics, given["eps"])
    made = {
        role: nodes.store(module, scaled, f"{nodes.FOLDED_PREFIX}{conv.name}_{role}", it.detach())
        for role, it in {"weight": nodes.constant_value(scaled), "bias": folded_bias}.items()
    }
    scaled.replace_all_uses_with(made["weight"])
    conv.args = (*conv.args[:2], made["bias"], *conv.args[3:])
    for result in [user for user in norm.users if user.target is operator.getitem] or [norm]:
        result.replace_all_uses_with(conv)


def _lower_traced_observers(module: GraphModule) -> None:
    """Replaces traced fake quantizers with quantize and dequantize ops, and drops plain observers.

    Export turns an observer module into ops that would keep updating its range on every batch.
    """
    for node in [node for node in reversed(module.graph.nodes) if _is_in_observer(node)]:
        if nodes.op_name(node) == "fused_moving_avg_obs_fake_quant":
            node.replace_all_uses_with(_rounding_for(node))
        elif nodes.op_name(node) == "copy":
            node.replace_all_uses_with(node.all_input_nodes[0])
        if not node.users:
            module.graph.erase_node(node)


def _is_in_observer(node: Node) -> bool:
    types = (str(name) for _, name in node.meta.get("nn_module_stack", {}).values())
    in_observer = any(".observer." in name or ".fake_quantize." in name for name in types)
    return node.op == "call_function" and in_observer


def _rounding_for(node: Node) -> Node:
    given, source = nodes.arguments(node), node.all_input_nodes[0]
    if not bool(nodes.constant_value(given["fake_quant_on"])):
        return source
    low, high = given["quant_min"], given["quant_max"]
    types = (torch.int8, torch.uint8, torch.int16, torch.int32)
    dtype = next(
        t
        for t in (types[1:] if low >= 0 else types)
        if torch.iinfo(t).min <= low and high <= torch.iinfo(t).max
    )
    scale, zero_point = given["scale"], given["zero_point"]
    scales: Tensor = nodes.constant_value(scale)
    qparams: tuple[Any, ...] = scale, zero_point, given["ch_axis"]
    if len(scales) == 1:
        qparams = float(scales), int(nodes.constant_value(zero_point))
    with node.graph.inserting_before(node):
        for op in quantizer_ops(per_channel=len(scales) > 1):
            source = node.graph.call_function(op, (source, *qparams, low, high, dtype))
    return source
