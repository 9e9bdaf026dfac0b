"""Rewrites a PT2E graph into patterns that XNNPACK's partitioner takes, without changing values."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.passes.infra.pass_base import PassResult

from pipeline.models.graph import nodes
from pipeline.models.graph.program import is_dynamic
from pipeline.models.layer_graph import WEIGHTED, Kind

_aten = torch.ops.aten
_OFFSET = 128
_ARITHMETIC = (_aten.add.Tensor, _aten.sub.Tensor, _aten.mul.Tensor, _aten.div.Tensor)
_FUSED = ("relu", "relu6", "hardtanh")
_PICKS = ("cat", "concat", "concatenate", "max_pool2d")  # these only select input values
_RESHAPES = ("view_copy", "squeeze_copy", "unsqueeze_copy", "expand_copy")


def for_xnnpack(module: GraphModule) -> GraphModule:
    """Some nodes get a Python function as their target, which export then traces into operators."""
    module = copy.deepcopy(module)
    for stored in (*module.parameters(), *module.buffers()):
        stored.data = stored.data.contiguous()  # XNNPACK's passes fail on channels-last weights
    constants = nodes.constant_nodes(module.graph)
    for node in list(module.graph.nodes):
        if node in constants:
            if _is_worked_out_ahead(node):
                value = nodes.constant_value(node).detach()
                node.replace_all_uses_with(nodes.store(module, node, f"{node.name}_float", value))
        elif node.args and node.args[-1] is torch.uint8 and _is_rounding(node):
            _make_signed(node)
        elif node.target is _aten.mul.Tensor:
            _join_hardswish(node)
    masks = functools.cache(lambda mask: module.graph.call_function(_additive_mask, (mask,)))
    for node in list(module.graph.nodes):
        if _gives_floats(node) and (
            nodes.op_kind(node) is Kind.MOVE or nodes.op_name(node) in _PICKS
        ):
            _round_inputs_as_output(node)
        if node.target is _aten.hardsigmoid.default:
            node.target = _hardsigmoid
        elif node.target is _aten.select.int and _gives_floats(node):
            node.target = _select
        elif node.target is _aten.scaled_dot_product_attention.default:
            _spell_out_attention(node, masks)
        elif node.target is _aten.embedding.default:
            _look_up_integers(node)
        elif node.target in _ARITHMETIC and type(node.args[1]) is int and _gives_floats(node):
            # An int would be cast on every run, outside XNNPACK.
            node.update_arg(1, float(node.args[1]))
    return nodes.tidy(module)


def as_views(module: GraphModule) -> PassResult:
    """An edge pass that rewrites reshapes as views. XNNPACK takes only a view with a constant
    shape, in which one length may be -1. Any other reshape would split the delegate."""
    from executorch.exir.dialects._ops import ops

    for node in list(module.graph.nodes):
        name = getattr(node.target, "__name__", "").removeprefix("aten.").partition(".")[0]
        if name not in _RESHAPES:
            continue
        given, shape = node.all_input_nodes[0], node.meta["val"].shape
        before = given.meta["val"].shape
        is_same = len(before) == len(shape) and all(
            statically_known_true(a == b) for a, b in zip(before, shape, strict=True)
        )
        if is_same and all(user.op != "output" for user in node.users):
            node.replace_all_uses_with(given)
        elif name != "expand_copy" and _gives_floats(node) and sum(map(is_dynamic, shape)) < 2:
            lengths = [-1 if is_dynamic(n) else int(n) for n in shape]
            node.target, node.args = ops.edge.aten.view_copy.default, (given, lengths)
    module.graph.eliminate_dead_code()
    module.recompile()
    return PassResult(module, True)


def _gives_floats(node: Node) -> bool:
    return getattr(node.meta.get("val"), "dtype", None) is torch.float32


def _is_worked_out_ahead(constant: Node) -> bool:
    """Whether to precompute this constant. XNNPACK takes a layer only if its weights are stored,
    and not sliced or multiplied at run time."""
    if nodes.is_dequantize(constant):
        return not all(_takes_integers(constant, user) for user in constant.users)
    is_computed = constant.op == "call_function"
    return is_computed and any(nodes.op_kind(user) in WEIGHTED for user in constant.users)


def _takes_integers(stored: Node, user: Node) -> bool:
    """Only the weights of integer kernels stay quantized. XNNPACK quantizes a bias itself."""
    if nodes.op_name(user) == "embedding":
        return True
    given = user.all_input_nodes[0]
    if not (nodes.op_kind(user) in WEIGHTED and nodes.is_dequantize(given)):
        return False
    after = nodes.readers(user)
    if len(after) == 1 and nodes.op_name(after[0]) in _FUSED:
        after = nodes.readers(after[0])
    if nodes.scale_at(given) is None:  # only a dynamic kernel writes floats
        return user.args[1] is stored and nodes.op_name(stored) == "dequantize_per_channel"
    return user.args[1] is stored and len(after) == 1 and nodes.is_quantize(after[0])


def _is_rounding(node: Node) -> bool:
    return nodes.is_quantizer_node(node) or nodes.op_name(node) == "choose_qparams"


def _make_signed(node: Node) -> None:
    """Change uint8 to int8 by subtracting 128. A dynamic zero point adjusts by itself."""
    args = list(node.args)
    is_choice = nodes.op_name(node) == "choose_qparams"
    for at in (1, 2) if is_choice else (2, 3, 4):
        if isinstance(level := args[at], int):
            args[at] = level - _OFFSET
    node.args = (*args[:-1], torch.int8)


def _join_hardswish(product: Node) -> None:
    """Rewrite x × hardsigmoid(x) as hardswish, for which XNNPACK has a kernel."""
    x, gate = product.args
    if isinstance(x, Node) and isinstance(gate, Node) and gate.target is _aten.hardsigmoid.default:
        given = gate.all_input_nodes[0]
        if given is x or (
            nodes.is_dequantize(x) and (x.target, x.args) == (given.target, given.args)
        ):
            product.target, product.args = _aten.hardswish.default, (x,)


def _round_inputs_as_output(node: Node) -> None:
    """Requantize the inputs as the output, since XNNPACK moves integers only between tensors that
    share a scale and zero point."""
    after, ops = nodes.readers(node), torch.ops.quantized_decomposed
    if len(after) != 1 or not nodes.is_quantize(after[0]) or after[0].all_input_nodes != [node]:
        return
    for given in node.all_input_nodes:
        if nodes.is_dequantize(given) and given.args[1:] != (grid := after[0].args[1:]):
            new = given
            for op in (ops.quantize_per_tensor.default, ops.dequantize_per_tensor.default):
                with node.graph.inserting_before(node):
                    new = node.graph.call_function(op, (new, *grid))
                new.meta = dict(node.meta)
            node.replace_input_with(given, new)


def _select(x: Tensor, axis: int, index: int) -> Tensor:
    # XNNPACK has a slice for fixed shapes, but no select.
    is_fixed = not any(map(is_dynamic, x.shape))
    return x.narrow(axis, index, 1).squeeze(axis) if is_fixed else x.select(axis, index)


def _hardsigmoid(x: Tensor) -> Tensor:
    return (x + 3.0).clamp(0.0, 6.0) / 6.0


def _spell_out_attention(node: Node, masks: Callable[[Node], Node]) -> None:
    """Write attention out as products and a softmax. torch's own decomposition searches all scores
    for fully masked rows, on slow kernels. Here the mask is searched once for all layers."""
    given = nodes.arguments(node)
    tensors = [given[key] for key in ("query", "key", "value")]
    if not (given.get("is_causal") or given.get("enable_gqa")) and _gives_floats(node):
        with node.graph.inserting_before(node):
            mask = given.get("attn_mask") and masks(given["attn_mask"])
        node.target, node.args, node.kwargs = _attention, (*tensors, mask, given.get("scale")), {}


def _additive_mask(mask: Tensor) -> tuple[Tensor, Tensor]:
    """The values to add to the scores, and a factor that is 0 for each fully masked row."""
    lowest, is_bool = torch.finfo(torch.float32).min, mask.dtype is torch.bool
    while mask.ndim > 2 and statically_known_true(mask.shape[0] == 1):
        mask = mask[0]
    seen = mask if is_bool else mask > -math.inf
    added = (1.0 - mask.float()) * lowest if is_bool else mask.clamp(min=lowest)
    return added, seen.any(-1, keepdim=True).float()


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: tuple[Tensor, Tensor] | None,
    scale: float | None,
) -> Tensor:
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    heads, is_plain = query.shape[:-2], mask is None or mask[0].ndim < 3
    if heads and is_plain and heads == key.shape[:-2] == value.shape[:-2]:
        # Otherwise the scores are reshaped, which XNNPACK cannot do with two dynamic lengths.
        query, key, value = (it.flatten(0, -3) for it in (query, key, value))
    else:
        heads = torch.broadcast_shapes(heads, key.shape[:-2], value.shape[:-2])
    scores = (query * scale) @ key.transpose(-1, -2)
    mixed = (scores + mask[0]).softmax(-1) @ value * mask[1] if mask else scores.softmax(-1) @ value
    return mixed.view(*heads, *mixed.shape[-2:])


def _look_up_integers(node: Node) -> None:
    """Look up integer rows before dequantizing, so that a run does not dequantize the whole
    table."""
    if nodes.is_dequantize(table := node.all_input_nodes[0]):
        given = nodes.arguments(table)
        if given.get("axis", 0) == 0:
            scale, zero = (given.get(key, given.get(f"{key}s")) for key in ("scale", "zero_point"))
            zero = None if isinstance(zero, Node) and not nodes.constant_value(zero).any() else zero
            node.args, node.kwargs = (table.args[0], node.args[1], scale, zero), {}
            node.target = _rows


def _rows(
    table: Tensor, indices: Tensor, scale: Tensor | float, zero: Tensor | int | None
) -> Tensor:
    def of(rows: Tensor | float) -> Any:
        if not isinstance(rows, Tensor):
            return float(rows)
        return torch.embedding(rows.view(len(rows), -1), indices).float()

    return (of(table) if zero is None else of(table) - of(zero)) * of(scale)
