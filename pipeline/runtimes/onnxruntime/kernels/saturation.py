"""Finds the kernels that can overflow on x86 without VNNI, and those that do on this processor."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from pipeline.data.batch import Data
from pipeline.models.onnx import ops
from pipeline.models.onnx.model import OnnxModel
from pipeline.models.onnx.quant_params import constant
from pipeline.runtimes.onnxruntime.kernels.exact import WEIGHT_INPUTS, Gap, measure_gaps
from pipeline.runtimes.onnxruntime.providers import CPU
from pipeline.runtimes.onnxruntime.running.graph import RunGraph, RunNode, running
from pipeline.runtimes.onnxruntime.signedness import runtime_prefers_uint8
from pipeline.runtimes.readings import SAFE_WEIGHT, Saturation

_INT8 = ir.DataType.INT8


def saturation(model: OnnxModel, data: Data) -> list[Saturation]:
    """It starts no session unless the file holds int8 values that are too large."""
    if not _has_wide_int8(model.graph):
        return []
    with running(model) as graph:
        peaks = {
            item: peak for item in graph.nodes if item.members and (peak := _peak_at_risk(item))
        }
        reasons = {item: _why_not_measured(item, graph) for item in peaks}
        kernels = [item.node for item, reason in reasons.items() if reason is None]
        gaps = measure_gaps(model, graph.file, kernels, data) if graph.file and kernels else {}
    position = {source: number for number, source in enumerate(graph.tags.nodes)}
    rows = []
    for item in sorted(peaks, key=lambda item: [position[source] for source in item.sources]):
        last, covers = item.members[-1], [member.layer for member in item.members]
        row = Saturation(
            last.layer, covers, last.call, item.kernel, peaks[item], reason=reasons[item]
        )
        rows.append(_with_figures(row, gaps[item.node]) if item.node in gaps else row)
    return rows


def _with_figures(row: Saturation, gap: Gap) -> Saturation:
    if not gap.sums.count:
        row.reason = "it gave no finite value"
        return row
    row.overflows, row.wrong_share = gap.wrong > 0, gap.wrong / gap.sums.count
    row.sqnr_db, row.max_steps = gap.sums.sqnr_db, gap.sums.max_steps(gap.scale)
    if gap.wrong:
        row.worst_exact, row.worst_real = gap.worst
    return row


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


def _has_wide_int8(graph: ir.Graph) -> bool:
    for node in graph.all_nodes():
        if node.op_type == ops.QUANTIZE:
            zero_point = ops.input_of(node, 2)
            stored = constant(zero_point)
            is_signed = stored is not None and stored.dtype == np.int8
            if is_signed or _INT8 in (
                node.outputs[0].dtype,
                node.attributes.get_int("output_dtype"),
            ):
                return True
        elif ops.involves_quantization(node):
            arrays = (constant(value) for value in node.inputs)
            wide = (a for a in arrays if a is not None and a.dtype == np.int8 and a.ndim > 1)
            if any(_peak(array) > SAFE_WEIGHT for array in wide):
                return True
    return False


def _peak(array: np.ndarray) -> int:
    return max(int(array.max(initial=0)), -int(array.min(initial=0)))
