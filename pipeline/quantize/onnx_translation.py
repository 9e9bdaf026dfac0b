"""Runs the steps of torch's ONNX exporter, and skips the two slowest where it can.

`torch.onnx.export` rebuilds its table of translations at each call. It also traces the graph again
to decompose the ops that the table lacks, even when there are none.
"""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from onnxscript import opset18, version_converter
from torch.export import ExportedProgram
from torch.fx import Graph, Node
from torch.onnx._internal.exporter import _core, _fx_passes, _registration

from pipeline.core.errors import InputError, describe
from pipeline.models.graph import nodes
from pipeline.models.graph.guards import guards_added
from pipeline.models.graph.lifting import can_lift
from pipeline.models.graph.model import GraphModel
from pipeline.models.graph.program import is_dynamic, program_of, traced_again
from pipeline.models.graph.quantizers import quantizer_ops

aten = torch.ops.aten
_ADAPTIVE_POOLS = ("adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d")


class Translation(NamedTuple):
    model: ir.Model
    graph: Graph  # what was translated. The model's values have the names of its nodes.
    guards: list[str]  # added by the exporter, which writes an adaptive pool for one input size


def translate(source: GraphModel, opset: int) -> Translation:
    registry, guards = _registry(opset), []
    try:
        program = _without_tracing(source, registry)
        if program is None:
            traced = traced_again(source.module)
            program = _core._prepare_exported_program_for_export(traced, registry=registry)
            guards = guards_added(traced, program)
        model = _core._exported_program_to_onnx_program(program, registry=registry).model
        version_converter.convert_version(model, opset, fallback=True)
    except Exception as error:
        raise InputError(f"ONNX export failed: {describe(error.__cause__ or error)}") from error
    return Translation(model, program.graph, guards)


@cache
def _registry(opset: int) -> Any:
    """The table of translations, extended with dynamic quantization, which torch does not
    translate."""

    def choose(x: Any, low: int, high: int, eps: float, dtype: int) -> Any:
        if (low, high) != (0, 255):
            raise InputError("ONNX supports dynamic quantization only to the full uint8 range")
        return opset18.DynamicQuantizeLinear(x)[1:]

    def quantize(x: Any, scale: Any, zero_point: Any, low: int, high: int, dtype: int) -> Any:
        return scale.producer().outputs[0]

    def dequantize(x: Any, scale: Any, zero_point: Any, low: int, high: int, dtype: int) -> Any:
        scale.dtype, zero_point.dtype = ir.DataType.FLOAT, ir.DataType.UINT8  # unlike torch's types
        scale.shape = zero_point.shape = ir.Shape(())
        return opset18.DequantizeLinear(x, scale, zero_point)

    registry = _registration.ONNXRegistry.from_torchlib(opset_version=opset)
    packets = [op.overloadpacket for op in quantizer_ops(per_channel=False)]
    packets.append(torch.ops.quantized_decomposed.choose_qparams)
    functions: tuple[Any, ...] = quantize, dequantize, choose
    for packet, function in zip(packets, functions, strict=True):
        registry.register_op(packet.tensor, function)
    return registry


def _without_tracing(source: GraphModel, registry: Any) -> ExportedProgram | None:
    """The program to translate, or None if some op must be decomposed first."""
    if not can_lift(source.module):
        return None
    program = program_of(source.module)
    ops = [node for node in program.graph.nodes if isinstance(node.target, torch._ops.OpOverload)]
    if not all(_plainer_call(node) or _is_final(node.target, registry) for node in ops):
        return None
    if any(map(_may_mix_types, ops)):
        _fx_passes.insert_type_promotion_nodes(program.graph_module)
    for node in ops:  # after the pass above, which runs the graph and cannot view every tensor
        if call := _plainer_call(node):
            node.target, node.args, node.kwargs = *call, {}
    return program


def _may_mix_types(node: Node) -> bool:
    """Whether the operands may differ in type. torch promotes them, but ONNX needs casts."""
    if nodes.is_quantizer_node(node):
        return False
    is_pointwise = torch.Tag.pointwise in node.target.tags  # type: ignore[union-attr]
    operands = (*node.args, *node.kwargs.values()) if is_pointwise else node.all_input_nodes
    values = (getattr(item, "meta", {}).get("val") for item in (node, *operands))
    return any(getattr(value, "dtype", None) is not torch.float32 for value in values)


def _plainer_call(node: Node) -> tuple[Any, tuple[Any, ...]] | None:
    """The decomposition of a global pool or a flatten, with which most conv nets end."""
    name = nodes.op_name(node)
    if name in _ADAPTIVE_POOLS and set(nodes.arguments(node)["output_size"]) == {1}:
        axes = [-1 - axis for axis in range(int(name[-2]))]
        return aten.mean.dim, (node.args[0], axes, True)
    if name in ("flatten", "reshape"):
        shape = [-1 if is_dynamic(length) else int(length) for length in node.meta["val"].shape]
        if shape.count(-1) <= 1:
            return aten.view.default, (node.args[0], shape)
    return None


def _is_final(op: Any, registry: Any) -> bool:
    """Whether torch translates the op as it is. It decomposes a composite op that may return its
    input, even if there is a translation."""
    may_alias = op.is_view or torch.Tag.maybe_aliasing_or_mutating in op.tags
    return registry.is_registered(op) and not (nodes.is_composite(op) and may_alias)
