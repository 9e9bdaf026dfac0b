"""Finds each layer's main kernel on onnxruntime, and why it is not an integer kernel."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from pipeline.models.onnx import nodes, ops
from pipeline.models.onnx.macs import OPS_WITH_MACS
from pipeline.models.onnx.model import OnnxModel
from pipeline.models.onnx.units import is_stored
from pipeline.runtimes import file_nodes
from pipeline.runtimes.file_nodes import FREE_OPS, Verdict, float_product, plain_verdict
from pipeline.runtimes.onnxruntime.kernels.causes import (
    CAUSES,
    HAS_INTEGER_KERNEL,
    causes_of,
    input_quantizers,
    output_quantizers,
)
from pipeline.runtimes.onnxruntime.running.graph import RunGraph, RunNode, running
from pipeline.runtimes.readings import FloatKind, Kernels, LayerKernel, is_heavy

_COMPILED = "a provider compiles its part of the graph, so the kernels cannot be seen"


def kernels(model: OnnxModel) -> Kernels:
    with running(model) as graph:
        working = (own for own in file_nodes.by_layer(graph.nodes) if any(it.sources for it in own))
        counted = {node for node, _ in nodes.data_nodes(model.written_graph, with_subgraphs=True)}
        found = [_layer(own, graph, model, counted) for own in working]
    layers = [layer for _, layer in sorted(found, key=lambda pair: graph.file_order[pair[0]])]
    if graph.file is None:
        return Kernels(layers, [], {}, CAUSES)
    return Kernels(layers, list(map(file_nodes.node_kernel, graph.nodes)), _counts(graph), CAUSES)


def _counts(graph: RunGraph) -> dict[str, Any]:
    def is_product(node: ir.Node) -> bool:
        return ops.plain_op(node) in nodes.WEIGHTED_OPS

    integer = [item for item in graph.nodes if item.role == "integer" and is_product(item.node)]
    # The runtime also quantizes a float conv that sits between two quantizers.
    quantized = {source for item in integer for source in item.sources if is_product(source)}
    quantized.update(filter(_is_quantized_product, graph.tags.nodes))
    return {
        "quantized_layers": len(quantized),
        "integer_kernels": len(integer),
        "kernels": dict(Counter(item.node.op_type for item in graph.nodes)),
    }


def _layer(
    items: Sequence[RunNode], graph: RunGraph, model: OnnxModel, counted: set[Any]
) -> tuple[ir.Node, LayerKernel]:
    """The layer's row, with its main node in the file."""
    is_seen, own = graph.file is not None, [item for item in items if item.sources]
    verdicts = {
        item: _why_not_integer(item, model) if is_seen else Verdict(_COMPILED)
        for item in [item for item in own if item.role != "conversion"] or own
    }

    def importance(item: RunNode) -> tuple[bool, ...]:
        """A layer counts as integer only if none of its quantized products falls back."""
        # Prefers a Reshape to the Shape that feeds it.
        gives_result = any(map(nodes.layer_outputs, item.sources))
        roles = item.role == "integer", item.role == "float", item.role == "other" and gives_result
        _, kind, causes = verdicts[item]
        heavy = is_heavy(ops.plain_op(_main_source(item)))
        return heavy, bool(causes), *roles, kind == "no_integer_form"

    main = max(verdicts, key=importance)
    source = _main_source(main)
    row = file_nodes.layer_kernel(main, items, source, verdicts[main], counted)
    if not is_seen:
        row.kernel, row.integer, row.other_kernels, row.conversions = None, None, [], []
    return source, row


def _why_not_integer(item: RunNode, model: OnnxModel) -> Verdict:
    source = _main_source(item)
    op = ops.plain_op(source)
    if harmless := plain_verdict(source, item.role, model) or _why_not_quantized(item, source, op):
        return harmless
    causes = causes_of(item, op, model)
    kind: FloatKind = "float_arithmetic" if CAUSES[causes[0]].is_by_design else "fallback"
    return Verdict("; ".join(CAUSES[key].reason for key in causes), kind, causes)


def _is_quantized_product(source: ir.Node) -> bool:
    """A conv or a linear with quantized weights, or a product of two quantized activations."""
    if not nodes.has_quantized_weights(source):
        return False
    is_weighted = ops.is_integer_op(source) or is_stored(source.inputs[1])
    return is_weighted or None not in input_quantizers(source, source.op_type)


def _why_not_quantized(item: RunNode, source: ir.Node, op: str) -> Verdict | None:
    if _is_quantized_product(source):
        return None
    if op in nodes.WEIGHTED_OPS and (weight := source.inputs[1]):
        return float_product(weight)
    is_fused_away = op not in item.node.op_type  # such as the Mul of a GELU
    if is_fused_away and all(it.op_type in HAS_INTEGER_KERNEL for it in item.sources):
        return Verdict("the tensors inside this layer are not quantized", "not_rounded")  # a SiLU
    if op not in HAS_INTEGER_KERNEL or is_fused_away:
        return Verdict("onnxruntime has no static integer kernel for this layer", "no_integer_form")
    if None in input_quantizers(item.node, op):
        return Verdict("an input is not quantized", "not_rounded")
    is_rounded = output_quantizers(item.node)[0]
    return None if is_rounded else Verdict("its output is not quantized", "not_rounded")


def _main_source(item: RunNode) -> ir.Node:
    """The main one of the fused nodes: the conv or matrix product, or else the kernel's
    namesake."""

    def rank(source: ir.Node) -> tuple[bool, ...]:
        op = ops.plain_op(source)
        return op in OPS_WITH_MACS, op in item.node.op_type, op not in FREE_OPS

    return max(item.sources, key=rank)
