"""Runs each integer kernel that can overflow beside a float kernel that gets the same inputs."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, cast

import onnx_ir as ir
import torch

from pipeline.data.batch import Data
from pipeline.models.exported import Filling
from pipeline.models.onnx import ops
from pipeline.models.onnx.model import OnnxModel
from pipeline.models.onnx.quant_params import constant, qparams_of, quantized
from pipeline.models.onnx.units import is_stored, stored_original
from pipeline.models.scopes import Scope
from pipeline.runtimes.openvino import library
from pipeline.runtimes.openvino.graph import Kernel, RunGraph
from pipeline.runtimes.openvino.kernels import dequantizer, is_depthwise, is_quantized
from pipeline.runtimes.overflow import Gap, peak_at_risk
from pipeline.runtimes.readings import InexactKernel

_PRODUCTS = ("Convolution", "MatMul", "ConvolutionBackpropData")


def inexact_kernels(model: OnnxModel, data: Data) -> list[InexactKernel]:
    """Nothing is compiled unless the file has weights that are large enough to overflow."""
    peaks = {it: peak for it in filter(is_quantized, model.written_graph) if (peak := _peak(it))}
    if not peaks:
        return []
    graph, gaps = RunGraph(model), {}
    for kernel in (it for it in graph.kernels if it.role == "integer"):
        for node in peaks.keys() & kernel.products:
            scope = Scope.of(kernel.members)
            where = str(scope.layer), list(scope.covers), scope.call
            gaps[node] = Gap(InexactKernel(*where, kernel.kernel, peaks[node]))
            gaps[node].scale = _step(kernel)
    if gaps := {node: gaps[node] for node in peaks if node in gaps}:
        _measure(model, graph, gaps, data)
    return [gap.row for gap in gaps.values()]


def _peak(node: ir.Node) -> int:
    op, value = ops.plain_op(node), ops.operand(node, 1).value
    if value is None or not is_stored(value):
        return peak_at_risk(None, 0)
    weight, writer = constant(stored_original(value)), dequantizer(node, 1)
    assert weight is not None
    if weight.dtype.kind == "f" and (qparams := writer and qparams_of(writer)):
        weight = quantized(torch.tensor(weight), qparams)
    if weight.dtype != "int8" or is_depthwise(node):
        return 0  # a depthwise kernel widens each product
    is_turned = ops.before(value, ["Transpose"]) is not value
    by_rows = op == "Conv" or bool(node.attributes.get_int("transB")) != is_turned
    return peak_at_risk(weight, 0 if op == "ConvTranspose" else 1 if by_rows else -2)


def _step(kernel: Kernel) -> float | None:
    """The scale of the kernel's output, if that output is quantized in the product's own units."""
    rest = {it.op_type for it in kernel.work if it not in kernel.products}
    last = kernel.sources[-1]
    is_rounded = ops.is_quantizer(last) and rest <= {"Add", "Relu", "Clip"}
    qparams = qparams_of(last) if is_rounded else None
    return float(qparams.scale.min()) if qparams and qparams.scale is not None else None


def _measure(model: OnnxModel, graph: RunGraph, gaps: dict[ir.Node, Gap], data: Data) -> None:
    """Each product is copied, since reading its output before the bias makes OpenVINO corrupt later
    layers. A copy whose inputs come from outside the model is computed in float."""
    runtime = replace(cast("Any", model.backend), precision="f32")
    ov, given, outputs = library.openvino(), [], []
    copies = {op.friendly_name: op for op in graph.source.clone().get_ops()}
    for node in gaps:
        own = (graph.ops[number] for number in graph.numbers[node])
        product = next(it for it in own if it.get_type_name().endswith(_PRODUCTS))
        copy = copies[product.friendly_name]
        outputs.append(copy.output(0))
        for position in range(1 if is_stored(ops.operand(node, 1).value) else 2):
            given.append(copy.input(position))
            given[-1].replace_source_output(product.input_value(position))
    tapped = [*outputs, *(port.get_source_output() for port in given)]
    real = library.session(runtime.compiled(ov.Model(tapped, graph.source.get_parameters())))
    inputs = [ov.op.Parameter(it.get_element_type(), it.get_partial_shape()) for it in given]
    for port, parameter in zip(given, inputs, strict=True):
        port.replace_source_output(parameter.output(0))
    exact = runtime.compiled(ov.Model(outputs, inputs))
    # Every one of these tensors is held in float, so the batches are small.
    for batch in data.with_batch_size(model.fixed_batch_size or 1).tracked("checking kernels"):
        arrays = real(model.feed(batch))
        wanted = exact(arrays[len(gaps) :]).to_tuple()
        for gap, *pair in zip(gaps.values(), wanted, arrays, strict=False):
            gap.add(pair, Filling.of(batch, model.fixed_batch_size))
    for gap in gaps.values():
        gap.fill_row()
