"""Copies of a graph with its quantizers lowered, folded into the weights or taken out."""

from __future__ import annotations

import copy
import importlib
import itertools
from typing import Any

import torch
from torch.fx import GraphModule

from pipeline.models.graph import nodes


def with_observers_lowered(module: GraphModule) -> GraphModule:
    """Observer modules become quantize and dequantize ops, which `torch.export` can save."""
    if not any(
        node.op == "call_module" and nodes.is_quantizer_node(node) for node in module.graph.nodes
    ):
        return module
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e  # 3 s to import

    return nodes.tidy(convert_pt2e(copy.deepcopy(module), fold_quantize=False))


def quantizer_ops(per_channel: bool) -> list[Any]:
    """PT2E's quantize and dequantize."""
    importlib.import_module("torch.ao.quantization.fx._decomposed")  # it registers them
    names = (
        f"{op}_per_{'channel' if per_channel else 'tensor'}" for op in ("quantize", "dequantize")
    )
    return [getattr(torch.ops.quantized_decomposed, name).default for name in names]


def with_weights_folded(module: GraphModule) -> GraphModule:
    """Weights are stored as integers, under the names that `convert_pt2e` would give them."""
    module = copy.deepcopy(with_observers_lowered(module))
    constants, numbers = nodes.constant_nodes(module.graph), itertools.count()
    for node in [node for node in module.graph.nodes if node in constants]:
        if nodes.is_quantize(node):
            name, trains = f"_frozen_param{next(numbers)}", False
        elif nodes.is_offset(node) and not all(
            map(nodes.is_quantize, node.users)
        ):  # a bias that stays float
            name, trains = f"{node.name}_corrected", True
        else:
            continue
        with torch.no_grad():
            value = nodes.constant_value(node).contiguous()
        node.replace_all_uses_with(nodes.store(module, node, name, value, trains))
    return nodes.tidy(module)


def without_quantizers(module: GraphModule, keep_weights: bool = False) -> GraphModule:
    """The float graph under a fake-quantized one. A converted one must `keep_weights` rounded."""
    module = copy.deepcopy(module)
    kept = nodes.constant_nodes(module.graph) if keep_weights else set()
    quantizers = [n for n in module.graph.nodes if nodes.is_quantizer_node(n) and n not in kept]
    for node in reversed(quantizers):
        node.replace_all_uses_with(nodes.source_of(node))
        module.graph.erase_node(node)
    module.delete_all_unused_submodules()
    return nodes.tidy(module)
