"""For each call of each layer: the kernel that does its main work, and why it is not integer."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

import onnx_ir as ir

from pipeline.analysis.kernels.causes import CAUSES
from pipeline.analysis.kernels.obstacles import (
    HAS_INTEGER_KERNEL,
    causes_of,
    input_quantizers,
    output_quantizers,
)
from pipeline.analysis.speed.macs import OPS_WITH_MACS
from pipeline.models.layer_graph import Key
from pipeline.models.onnx import nodes, ops
from pipeline.models.onnx.model import OnnxModel
from pipeline.models.onnx.units import is_stored
from pipeline.runtimes.onnxruntime.running.graph import RunGraph, RunNode
from pipeline.runtimes.onnxruntime.running.roles import FREE_OPS

_COMPILED = "a provider compiles its share of the graph, so the kernels cannot be seen"


@dataclass(eq=False)
class LayerKernel:
    main: RunNode
    op: str  # the file's operator, as it would be in a float model
    reason: str | None = None  # why the kernel is not an integer one
    causes: list[str] = field(default_factory=list)  # keys of CAUSES, if it is a quantized layer
    others: list[RunNode] = field(default_factory=list)  # its other kernels, and its conversions

    @property
    def key(self) -> Key:
        return self.main.members[-1].key

    @property
    def covers(self) -> list[str]:
        return [member.layer for member in self.main.members]

    @property
    def is_heavy(self) -> bool:
        """A conv or a matrix product."""
        return self.op in OPS_WITH_MACS or self.op == "QAttention"


def layer_kernels(graph: RunGraph, model: OnnxModel) -> list[LayerKernel]:
    """In the file's order. A layer that needs no kernel, such as a Dropout, is left out."""
    by_layer: dict[Key, list[RunNode]] = defaultdict(list)
    for item in graph.nodes:
        if item.members:
            by_layer[item.members[-1].key].append(item)
    found = []
    for items in by_layer.values():
        working = [item for item in items if item.sources and item.role != "conversion"]
        judged = [judge(item, graph, model) for item in working or items if item.sources]
        if judged:
            main = max(judged, key=_importance)
            main.others = [item for item in items if item is not main.main]
            found.append(main)
    position = {source: number for number, source in enumerate(graph.tags.nodes)}
    return sorted(found, key=lambda layer: position[_main_source(layer.main)])


def judge(item: RunNode, graph: RunGraph, model: OnnxModel) -> LayerKernel:
    """Of one node that has sources."""
    source = _main_source(item)
    layer = LayerKernel(item, ops.plain_op(source))
    if graph.file is None:
        layer.reason = _COMPILED
    elif item.role == "integer":
        pass
    elif model.provenance.precision == "float":
        layer.reason = "the model is float"
    elif item.role != "float":
        layer.reason = "it only moves, picks or converts values, or works on indices and masks"
    elif _is_left_float(source, model):
        layer.reason = "the recipe leaves it float"
    elif meant_float := _why_not_quantized(item, source, layer):
        layer.reason = meant_float
    else:
        layer.causes = causes_of(item, layer.op, model)
        layer.reason = "; ".join(CAUSES[cause].reason for cause in layer.causes)
    return layer


def is_quantized_product(source: ir.Node) -> bool:
    """A conv or a linear with quantized weights, or a product of two quantized activations."""
    if not nodes.has_quantized_weights(source):
        return False
    is_weighted = ops.is_integer_op(source) or is_stored(source.inputs[1])
    return is_weighted or None not in input_quantizers(source, source.op_type)


def _is_left_float(source: ir.Node, model: OnnxModel) -> bool:
    layer, call = nodes.layer_id_of(source).key
    return call in model.provenance.float_layers.get(layer, ())


def _why_not_quantized(item: RunNode, source: ir.Node, layer: LayerKernel) -> str | None:
    if is_quantized_product(source):
        return None
    if layer.op in nodes.WEIGHTED_OPS:
        has_weights = is_stored(source.inputs[1])
        return "its weights are not quantized" if has_weights else "an input is not quantized"
    is_fused_away = layer.op not in item.node.op_type  # the Mul of a GELU, say
    if layer.op not in HAS_INTEGER_KERNEL or is_fused_away:
        return "onnxruntime has no static integer kernel for it"
    if None in input_quantizers(item.node, layer.op):
        return "an input is not quantized"
    return None if output_quantizers(item.node)[0] else "its output is not quantized"


def _main_source(item: RunNode) -> ir.Node:
    """Of those that were fused, the conv or matrix product, or else the one it is named after."""

    def rank(source: ir.Node) -> tuple[bool, ...]:
        op = ops.plain_op(source)
        return op in OPS_WITH_MACS, op in item.node.op_type, op not in FREE_OPS

    return max(item.sources, key=rank)


def _importance(layer: LayerKernel) -> tuple[bool, ...]:
    """A layer counts as integer only if none of its quantized products falls back."""
    role = layer.main.role
    gives_result = any(nodes.layer_outputs(source) for source in layer.main.sources)
    is_free_result = role == "other" and gives_result  # a flatten's Reshape, and not its Shape
    return layer.is_heavy, bool(layer.causes), role == "integer", role == "float", is_free_result
