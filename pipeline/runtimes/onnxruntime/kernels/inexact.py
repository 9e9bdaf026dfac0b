"""Runs each integer kernel that may be inexact beside an exact copy.

Adding 128 to int8 weights and their zero point sends the same integers through the uint8 × uint8
kernel, which is exact on every processor. The copy of a MatMulNBits that quantizes its input
multiplies in float.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
import torch
from onnx import helper, numpy_helper

from pipeline.data.batch import Data
from pipeline.models.exported import Filling
from pipeline.models.onnx import ops
from pipeline.models.onnx.files import OnnxFile
from pipeline.models.onnx.model import OnnxModel
from pipeline.models.onnx.quant_params import constant, operand_qparams
from pipeline.runtimes.onnxruntime import sessions
from pipeline.runtimes.onnxruntime.running.graph import RunGraph, RunNode, running
from pipeline.runtimes.onnxruntime.running.roles import is_integer_kernel
from pipeline.runtimes.onnxruntime.sessions import CPU, runtime_prefers_uint8
from pipeline.runtimes.onnxruntime.taps import to_unsigned
from pipeline.runtimes.overflow import Gap, peak_at_risk, peak_of
from pipeline.runtimes.readings import SAFE_WEIGHT, InexactKernel, few_tokens

_INT8 = ir.DataType.INT8
# The positions of each kernel's weights and their zero points among its inputs.
# ConvInteger passes its operands the other way round, and is exact with int8 weights.
WEIGHT_INPUTS = {
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "QGemm"), ((3, 5),)),
    **dict.fromkeys(("MatMulInteger", "DynamicQuantizeMatMul"), ((1, 3),)),
    "MatMulIntegerToFloat": ((1, 5),),
    "QAttention": ((1, 7),),
    "DynamicQuantizeLSTM": ((1, 9), (2, 11)),
}
_EXACT = "::exact"
_IN_FLOAT32 = 1


def inexact_kernels(model: OnnxModel, data: Data) -> list[InexactKernel]:
    """No session is started unless the file has wide int8 weights or weight-only layers."""
    if not any(
        _has_wide_int8(node) or _is_weight_only(node) for node in model.written_graph.all_nodes()
    ):
        return []
    rows: dict[RunNode, InexactKernel] = {}
    with running(model) as graph:
        for item in graph.nodes:
            rounds = item.node.op_type == "MatMulNBits" and item.role == "integer"
            if item.members and ((peak := _peak_at_risk(item)) or rounds):
                layer, call = item.members[-1].key
                rows[item] = InexactKernel(layer, [*item.scope.covers], call, item.kernel, peak)
                rows[item].bits = item.node.attributes.get_int("bits", 4) if rounds else 8
                rows[item].reason = _why_not_measured(item, graph)
        gaps = {item.node: _gap(item.node, row) for item, row in rows.items() if row.reason is None}
        if graph.file and gaps:
            _measure(model, graph.file, gaps, data)
    return [
        rows[it] for it in sorted(rows, key=lambda it: [*map(graph.file_order.get, it.sources)])
    ]


def _why_not_measured(item: RunNode, graph: RunGraph) -> str | None:
    if item.node.graph is not graph.nodes[0].node.graph:
        return "the layer is inside a branch or a loop"
    return None if item.provider == CPU else "the layer does not run on the CPU provider"


def _peak_at_risk(item: RunNode) -> int | None:
    """The magnitude of the largest int8 weight, if a pair of them can overflow."""
    node = item.node
    if node.op_type not in WEIGHT_INPUTS or _is_depthwise(node) or _stays_signed(item):
        return None
    peak = 0
    for position, zero_position in WEIGHT_INPUTS[node.op_type]:
        weight, zero_point = ops.input_of(node, position), ops.input_of(node, zero_position)
        if any(value is not None and value.dtype == _INT8 for value in (weight, zero_point)):
            stored = constant(weight)
            is_by_rows = node.op_type == "QLinearConv" or node.attributes.get_int("transB")
            peak = max(peak, peak_at_risk(stored, 1 if is_by_rows else -2))
    return peak or None


def _gap(kernel: ir.Node, row: InexactKernel) -> Gap:
    result = ops.rounded_result(kernel)
    return Gap(row, operand_qparams(result) if result else None)


def _stays_signed(item: RunNode) -> bool:
    """Whether the kernel multiplies int8 × int8, which is exact. x86 may convert the int8 input of
    a QDQ layer to uint8, so on another processor such a layer still counts as at risk."""
    first = ops.operand(item.node, 0)
    is_signed = any(value and value.dtype == _INT8 for value in (first.value, first.zero_point))
    is_final = runtime_prefers_uint8("cpu") or any(map(ops.is_integer_op, item.sources))
    return is_signed and is_final


def _is_depthwise(node: ir.Node) -> bool:
    """The depthwise kernel widens each product, so it cannot saturate."""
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
    return any(peak_of(array) > SAFE_WEIGHT for array in wide)


def _is_weight_only(node: ir.Node) -> bool:
    """onnxruntime turns a product into a MatMulNBits if only its second operand is quantized."""
    if node.op_type not in ("MatMul", "Gemm"):
        return node.op_type == "MatMulNBits" and is_integer_kernel(node)
    writers = (value and value.producer() for value in node.inputs[:2])
    first, second = (writer and writer.op_type for writer in writers)
    return second == ops.DEQUANTIZE and first != ops.DEQUANTIZE


def _measure(model: OnnxModel, optimized: OnnxFile, gaps: dict[ir.Node, Gap], data: Data) -> None:
    """The already optimised graph runs with optimisation off, so the extra outputs change no
    kernel."""
    setup = sessions.setup_of(model)
    options = {**setup.session_options, "graph_optimization_level": "disable"}
    setup, file = replace(setup, session_options=options), _with_twins(optimized, list(gaps))
    # Passing `threads` makes the session pack its weights, as users' sessions do.
    session = sessions.start_session(file, model.device, torch.get_num_threads(), setup)
    names = [f"{_result(node)}{suffix}" for node in gaps for suffix in (_EXACT, "")]
    is_brief = model.cache_names and all(gap.row.rounds_input for gap in gaps.values())
    batches = [few_tokens(data.first())] if is_brief else data.tracked("checking integer kernels")
    for batch in batches:
        arrays = sessions.run_session(session, names, model.feed(batch))
        filling = Filling.of(batch, model.fixed_batch_size)
        for node, gap in gaps.items():
            gap.add((arrays[_result(node) + suffix] for suffix in (_EXACT, "")), filling)
    for gap in gaps.values():
        gap.fill_row()


def _result(node: ir.Node) -> str:
    return next(value.name for value in node.outputs if value.name)


def _with_twins(file: OnnxFile, kernels: Sequence[ir.Node]) -> OnnxFile:
    proto = onnx.ModelProto()
    proto.CopyFrom(file.proto)
    graph, unsigned = proto.graph, {}
    known = {value.name for value in graph.output}
    for node in kernels:
        twin = ir.serde.serialize_node(node)
        twin.name += _EXACT
        twin.output[:] = [name and name + _EXACT for name in twin.output]
        for position in itertools.chain(*WEIGHT_INPUTS.get(node.op_type, ())):
            value = ops.input_of(node, position)
            if value not in unsigned:
                unsigned[value] = _add_unsigned(graph, value)
            twin.input.extend([""] * (position + 1 - len(twin.input)))
            twin.input[position] = unsigned[value]
        for attribute in twin.attribute:
            if attribute.name == "accuracy_level":
                attribute.i = _IN_FLOAT32
        graph.node.append(twin)
        wanted = (_result(node), _result(node) + _EXACT)
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in wanted if name not in known)
    return replace(file, proto=proto)


def _add_unsigned(graph: onnx.GraphProto, value: ir.Value | None) -> str:
    """Add a uint8 copy of an int8 tensor, and return its name. A missing zero point counts as 0."""
    name = f"{value.name if value else ''}::uint8"
    array = np.zeros((), np.int8) if value is None else constant(value)
    if array is not None:
        graph.initializer.append(numpy_helper.from_array(to_unsigned(array), name))
        return name
    assert value is not None
    wide, offset, moved = (f"{name}:{step}" for step in ("wide", "offset", "moved"))
    graph.initializer.append(numpy_helper.from_array(np.array(128, np.int32), offset))
    graph.node.append(helper.make_node("Cast", [f"{value.name}"], [wide], to=ir.DataType.INT32))
    graph.node.append(helper.make_node("Add", [wide, offset], [moved]))
    graph.node.append(helper.make_node("Cast", [moved], [name], to=ir.DataType.UINT8))
    return name
