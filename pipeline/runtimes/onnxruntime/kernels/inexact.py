"""Finds the integer kernels that may not compute what the file says, and measures their error.

Some overflow on x86 without VNNI. Those for quantized weights alone may round their input too.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from pipeline.data.batch import Data
from pipeline.models.onnx import ops
from pipeline.models.onnx.model import OnnxModel
from pipeline.models.onnx.quant_params import constant
from pipeline.runtimes.onnxruntime.kernels.exact import WEIGHT_INPUTS, Gap, measure_gaps
from pipeline.runtimes.onnxruntime.providers import CPU, runtime_prefers_uint8
from pipeline.runtimes.onnxruntime.running.graph import RunGraph, RunNode, running
from pipeline.runtimes.onnxruntime.running.roles import is_integer_kernel, writer_of
from pipeline.runtimes.readings import SAFE_WEIGHT, InexactKernel

_INT8 = ir.DataType.INT8


def inexact_kernels(model: OnnxModel, data: Data) -> list[InexactKernel]:
    """It starts no session unless the file itself gives cause."""
    if not any(_has_wide_int8(node) or _is_weight_only(node) for node in model.graph.all_nodes()):
        return []
    rows: dict[RunNode, InexactKernel] = {}
    with running(model) as graph:
        for item in graph.nodes:
            rounds = item.node.op_type == "MatMulNBits" and item.role == "integer"
            if item.members and ((peak := _peak_at_risk(item)) or rounds):
                last, covers = item.members[-1], [member.layer for member in item.members]
                rows[item] = InexactKernel(last.layer, covers, last.call, item.kernel, peak)
                rows[item].reason = _why_not_measured(item, graph)
        measured = {item.node: row for item, row in rows.items() if row.reason is None}
        if graph.file and measured:
            for node, gap in measure_gaps(model, graph.file, list(measured), data).items():
                _add_figures(measured[node], gap)
    position = {source: number for number, source in enumerate(graph.tags.nodes)}
    return [rows[it] for it in sorted(rows, key=lambda it: [position[s] for s in it.sources])]


def _add_figures(row: InexactKernel, gap: Gap) -> None:
    if not gap.sums.count:
        row.reason = "it gave no finite value"
        return
    row.sqnr_db = gap.sums.sqnr_db
    if not row.rounds_input:
        row.overflows, row.wrong_share = gap.wrong > 0, gap.wrong / gap.sums.count
        row.max_steps = gap.sums.max_steps(gap.scale)
    if gap.wrong:
        row.worst_exact, row.worst_real = gap.worst


def _why_not_measured(item: RunNode, graph: RunGraph) -> str | None:
    if item.node.graph is not graph.nodes[0].node.graph:
        return "it is inside a branch or a loop"
    return None if item.provider == CPU else "another provider than the CPU's runs it"


def _peak_at_risk(item: RunNode) -> int | None:
    """The magnitude of the largest int8 weight, if that is large enough to overflow."""
    node = item.node
    if node.op_type not in WEIGHT_INPUTS or _is_depthwise(node) or _stays_signed(item):
        return None
    peak = 0
    for position, zero_position in WEIGHT_INPUTS[node.op_type]:
        weight, zero_point = ops.input_of(node, position), ops.input_of(node, zero_position)
        if any(value is not None and value.dtype == _INT8 for value in (weight, zero_point)):
            stored = constant(weight)  # in a product of two activations, any value may come
            peak = max(peak, 128 if stored is None else _peak(stored))
    return peak if peak > SAFE_WEIGHT else None


def _stays_signed(item: RunNode) -> bool:
    """int8 × int8 is exact. But x86 would make uint8 of what a QuantizeLinear gives a float op."""
    first = ops.operand(item.node, 0)
    is_signed = any(value and value.dtype == _INT8 for value in (first.value, first.zero_point))
    is_final = runtime_prefers_uint8("cpu") or any(map(ops.is_integer_op, item.sources))
    return is_signed and is_final


def _is_depthwise(node: ir.Node) -> bool:
    """That kernel widens each product, and so is exact."""
    weight = ops.operand(node, 1).value
    if node.op_type != "QLinearConv" or weight is None or weight.shape is None:
        return False
    return tuple(weight.shape)[:2] == (node.attributes.get_int("group", 1), 1)


def _has_wide_int8(node: ir.Node) -> bool:
    if node.op_type == ops.QUANTIZE:
        stored = constant(ops.input_of(node, 2))
        types = node.outputs[0].dtype, node.attributes.get_int("output_dtype")
        return (stored is not None and stored.dtype == np.int8) or _INT8 in types
    arrays = map(constant, node.inputs if ops.involves_quantization(node) else ())
    wide = (a for a in arrays if a is not None and a.dtype == np.int8 and a.ndim > 1)
    return any(_peak(array) > SAFE_WEIGHT for array in wide)


def _is_weight_only(node: ir.Node) -> bool:
    """onnxruntime makes a MatMulNBits of a product whose second operand alone is quantized."""
    if node.op_type not in ("MatMul", "Gemm"):
        return node.op_type == "MatMulNBits" and is_integer_kernel(node)
    first, second = (writer and writer.op_type for writer in (writer_of(node, n) for n in (0, 1)))
    return second == ops.DEQUANTIZE and first != ops.DEQUANTIZE


def _peak(array: np.ndarray) -> int:
    return max(int(array.max(initial=0)), -int(array.min(initial=0)))
