"""Copies of a graph with its quantizers lowered, folded into the weights or taken out."""

from __future__ import annotations

import copy

from torch.fx import GraphModule

from pipeline.models.graph.nodes import (
    constant_nodes,
    constant_value,
    is_offset,
    is_quantize,
    is_quantizer_node,
    source_of,
    store,
    tidy,
)


def with_observers_lowered(module: GraphModule) -> GraphModule:
    """Observer modules become quantize and dequantize ops, which `torch.export` can save."""
    if not any(node.op == "call_module" and is_quantizer_node(node) for node in module.graph.nodes):
        return module
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e  # 3 s to import

    return tidy(convert_pt2e(copy.deepcopy(module), fold_quantize=False))


def with_weights_folded(module: GraphModule) -> GraphModule:
    """Weights are stored as integers: the last step of `convert_pt2e`, which refuses to run on
    a graph that has been saved and loaded."""
    from torchao.quantization.pt2e.constant_fold import constant_fold

    module = copy.deepcopy(with_observers_lowered(module))
    for offset in list(filter(is_offset, module.graph.nodes)):
        if not all(map(is_quantize, offset.users)):  # a bias that stays float
            value = constant_value(offset).detach()
            offset.replace_all_uses_with(store(module, offset, f"{offset.name}_corrected", value))
    constant_fold(module, is_quantize)
    return tidy(module)


def without_quantizers(module: GraphModule, keep_weights: bool = False) -> GraphModule:
    """The float graph under a fake-quantized one. A converted one must `keep_weights` rounded."""
    module = copy.deepcopy(module)
    kept = constant_nodes(module.graph) if keep_weights else set()
    quantizers = [n for n in module.graph.nodes if is_quantizer_node(n) and n not in kept]
    for node in reversed(quantizers):
        node.replace_all_uses_with(source_of(node))
        module.graph.erase_node(node)
    module.delete_all_unused_submodules()
    return tidy(module)
