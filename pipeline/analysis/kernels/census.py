"""Counts how many of an ONNX model's quantized convs and linears get integer kernels."""

from __future__ import annotations

from collections import Counter
from typing import Any

import onnx_ir as ir

from pipeline.analysis.kernels.fallback import fallback_findings
from pipeline.analysis.kernels.layers import is_quantized_product, layer_kernels
from pipeline.core.results import Finding
from pipeline.models.onnx import nodes, ops
from pipeline.models.onnx.model import OnnxModel
from pipeline.runtimes.onnxruntime.running.graph import RunGraph, running


def kernel_census(name: str, model: OnnxModel) -> tuple[dict[str, Any], list[Finding]]:
    """A summary of the graph that onnxruntime runs on this CPU, and where it falls short.

    The warnings are word for word those of `kernels`, so a report shows each once.
    """
    with running(model) as graph:
        findings = fallback_findings(name, layer_kernels(graph, model))
    return census_of(graph), [item for item in findings if item.severity != "info"]


def census_of(graph: RunGraph) -> dict[str, Any]:
    integer = [item for item in graph.nodes if item.role == "integer" and _is_product(item.node)]
    # The runtime also quantizes a float conv that sits between two quantizers.
    quantized = {source for item in integer for source in item.sources if _is_product(source)}
    quantized.update(filter(is_quantized_product, graph.tags.nodes))
    return {
        "quantized_layers": len(quantized),
        "integer_kernels": len(integer),
        "kernels": dict(Counter(item.node.op_type for item in graph.nodes)),
    }


def _is_product(node: ir.Node) -> bool:
    return ops.plain_op(node) in nodes.WEIGHTED_OPS
