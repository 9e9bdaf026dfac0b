"""Finds each layer's main kernel on OpenVINO, and why it is not an integer kernel."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from pipeline.models.onnx import nodes, ops
from pipeline.models.onnx.model import OnnxModel
from pipeline.models.onnx.quant_params import operand_qparams, qparams_of, stored_tensor
from pipeline.models.onnx.raising import unpacking
from pipeline.models.onnx.units import is_stored, stored_original
from pipeline.models.quant_params import QuantParams
from pipeline.runtimes import file_nodes
from pipeline.runtimes.file_nodes import FREE_OPS, Verdict, float_product, plain_verdict
from pipeline.runtimes.openvino.graph import Kernel, RunGraph
from pipeline.runtimes.readings import Cause, Kernels

CAUSES = {
    "dynamic": Cause(
        "OpenVINO has no integer kernel for dynamically quantized inputs",
        "Quantize statically with `recipe=default`, or quantize only the weights with "
        "`recipe=weights_only`.",
    ),
    "activation_type": Cause(
        "the integer kernel needs 8-bit integers, and the input has another type",
        "Use 8-bit activations, or leave these layers float.",
    ),
    "activation_axis": Cause(
        "the integer kernel needs one scale, and the input has a scale for each channel",
        "Quantize activations with one scale for each tensor.",
    ),
    "asymmetric": Cause(
        "a product of two activations needs both to have zero point 0, and the second to be int8",
        "Use symmetric activations there, or leave these products float.",
    ),
    "weight_type": Cause(
        "the weights are not int8 with a zero point of 0",
        "Use symmetric int8 weights where the activations are quantized.",
    ),
    "open_shape": Cause(
        "OpenVINO runs a transposed conv in integers only if every shape is fixed",
        "Fix the shapes before you compile the model, as `runtime.static_shapes=true` does, or "
        "give these layers a recipe override with `activations: {arithmetic: float}`.",
    ),
    **file_nodes.SHARED_CAUSES,
}
_WITH_INTEGER_KERNEL = ("Add", "Mul", "Sub", "AveragePool", "GlobalAveragePool", "MaxPool")
_KEEP_LEVELS = (*FREE_OPS - {"Concat", "Where"}, "MaxPool")  # OpenVINO moves a scale past them


def kernels(model: OnnxModel) -> Kernels:
    graph = RunGraph(model)
    order = {node: number for number, node in enumerate(model.written_graph)}
    counted = {node for node, _ in nodes.data_nodes(model.written_graph, with_subgraphs=True)}
    mains = [(max(own, key=_importance), own) for own in file_nodes.by_layer(graph.kernels)]
    mains = [(main, own) for main, own in mains if main.has_data and _source(main)]
    mains.sort(key=lambda pair: order[_source(pair[0])])
    layers = []
    for main, own in mains:
        row = file_nodes.layer_kernel(main, own, _source(main), _verdict(main, model), counted)
        layers.append(replace(row, integer=None) if main.has_bodies else row)
    integer = {
        node
        for it in graph.kernels
        for node in it.products
        if it.role == "integer"
        and (it.type != "Subgraph" or (is_quantized(node) and not any(_obstacles(node))))
    }
    counts = {
        "quantized_layers": len(integer.union(filter(is_quantized, model.written_graph))),
        "integer_kernels": len(integer),
        "kernels": dict(Counter(it.kernel for it in graph.kernels)),
    }
    return Kernels(layers, list(map(file_nodes.node_kernel, graph.kernels)), counts, CAUSES)


def _source(kernel: Kernel) -> Any:
    """The kernel's main node in the file."""
    rest = (node for node in kernel.sources if not ops.is_quantizer(node))
    ranked = (*filter(is_quantized, kernel.products), *kernel.products, *kernel.work, *rest)
    return ranked[0] if ranked else None


def _importance(kernel: Kernel) -> tuple[bool, ...]:
    """A layer counts as integer only if none of its quantized products falls back."""
    falls_back = kernel.role != "integer" and any(map(is_quantized, kernel.products))
    roles = (kernel.role == role for role in ("integer", "float"))
    is_block = kernel.type in ("Subgraph", "ScaledDotProductAttention")
    does_work = bool(_source(kernel)), bool(kernel.products)
    return *does_work, falls_back, *roles, kernel.has_data, is_block


def _verdict(kernel: Kernel, model: OnnxModel) -> Verdict:
    op = ops.plain_op(node := _source(kernel))
    if kernel.has_bodies:
        return Verdict("OpenVINO does not show the kernels inside a branch or a loop")
    if plain := plain_verdict(node, kernel.role, model):
        return plain
    if unpacking(node):
        return Verdict(
            "the layer dequantizes rows of an integer embedding table", "float_arithmetic"
        )
    if is_quantized(node):
        causes = [*_obstacles(node)] or ["open_shape" if op == "ConvTranspose" else "unknown"]
        return Verdict("; ".join(CAUSES[key].reason for key in causes), "fallback", causes)
    if op in nodes.WEIGHTED_OPS and (weight := ops.operand(node, 1).value):
        is_packed = ops.is_integer_op(node) or (is_stored(weight) and _qparams(node, 1))
        return float_product(weight, bool(is_packed))
    if op in _WITH_INTEGER_KERNEL:
        return Verdict("an input is not quantized", "not_rounded")
    return Verdict("OpenVINO computes this layer in float", "no_integer_form")


def is_quantized(node: ir.Node) -> bool:
    """Whether the node is a conv or a matrix product with both operands quantized."""
    if ops.plain_op(node) not in nodes.WEIGHTED_OPS or node.op_type in ops.PACKED_WEIGHTS:
        return False
    return ops.is_integer_op(node) or all(dequantizer(node, position) for position in (0, 1))


def is_depthwise(node: ir.Node) -> bool:
    weight = ops.operand(node, 1).value
    stored = stored_tensor(weight and stored_original(weight))
    is_grouped = ops.plain_op(node) == "Conv" and node.attributes.get_int("group", 1) > 1
    return is_grouped and stored is not None and stored.shape[1] == 1


def dequantizer(node: ir.Node, position: int) -> ir.Node | None:
    value = ops.input_of(node, position)
    writer = value and ops.before(value, _KEEP_LEVELS).producer()
    return writer if writer and writer.op_type == ops.DEQUANTIZE else None


def _qparams(node: ir.Node, position: int) -> QuantParams | None:
    if ops.is_integer_op(node):
        return operand_qparams(ops.operand(node, position))
    writer = dequantizer(node, position)
    return qparams_of(writer) if writer else None


def _obstacles(node: ir.Node) -> Iterator[str]:
    given, weight = _qparams(node, 0), _qparams(node, 1)
    if given is None or weight is None or node.op_type in ops.UNSCALED:
        yield "dynamic"
        return
    activations = [given] if is_stored(ops.operand(node, 1).value) else [given, weight]
    if any(it.dtype not in ("uint8", "int8") for it in activations):
        yield "activation_type"
    if any(it.axis is not None for it in activations) and not is_depthwise(node):
        yield "activation_axis"
    shifted = [it.zero_point is not None and bool(it.zero_point.any()) for it in (given, weight)]
    if len(activations) == 2:
        yield from ["asymmetric"] if any(shifted) or weight.dtype == "uint8" else []
        return
    if weight.dtype != "int8" or shifted[1]:
        yield "weight_type"
    by_rows = ops.plain_op(node) == "Conv" or node.attributes.get_int("transB") == 1
    if weight.block_size or weight.axis not in ((None, 0, -2) if by_rows else (None, 1, -1)):
        yield "weight_axis"
