"""Copies of a graph with its quantizers lowered, folded into the weights or taken out."""

from __future__ import annotations

import copy

from torch.fx import GraphModule

from pipeline.models.graph_nodes import is_quantizer_node, source_of, tidy


def with_observers_lowered(module: GraphModule) -> GraphModule:
    """Observer modules become quantize and dequantize ops, which `torch.export` can save."""
    has_modules = any(n.op == "call_module" and is_quantizer_node(n) for n in module.graph.nodes)
    return _convert(module, fold_weights=False) if has_modules else module


def with_weights_folded(module: GraphModule) -> GraphModule:
    """Weights are stored as integers."""
    return _convert(module, fold_weights=True)


def without_quantizers(module: GraphModule) -> GraphModule:
    """The float graph under a fake-quantized one."""
    module = copy.deepcopy(module)
    quantizers = [node for node in module.graph.nodes if is_quantizer_node(node)]
    for node in reversed(quantizers):
        node.replace_all_uses_with(source_of(node))
        module.graph.erase_node(node)
    module.delete_all_unused_submodules()
    return tidy(module)


def _convert(module: GraphModule, fold_weights: bool) -> GraphModule:
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e  # 3 s to import

    return tidy(convert_pt2e(copy.deepcopy(module), fold_quantize=fold_weights))
