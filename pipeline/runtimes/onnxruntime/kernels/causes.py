"""What keeps onnxruntime from giving a quantized layer an integer kernel, and the remedy.

Each rule is read from the optimised graph, where the float node still sits between its quantizers.
The tests show for each that changing that one thing makes the kernel an integer one.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from pipeline.models.onnx import nodes, ops
from pipeline.models.onnx.model import OnnxModel
from pipeline.models.onnx.quant_params import constant, stored_tensor
from pipeline.runtimes.file_nodes import SHARED_CAUSES
from pipeline.runtimes.onnxruntime.running.graph import RunNode
from pipeline.runtimes.onnxruntime.running.roles import slow_setting
from pipeline.runtimes.onnxruntime.session_setup import as_entry
from pipeline.runtimes.onnxruntime.sessions import CPU, CUDA, runtime_prefers_uint8, setup_of
from pipeline.runtimes.readings import Cause

_UNPACKS = "so every run unpacks all the weights, which is several times slower than float"
CAUSES = {
    "provider": Cause(
        "the CUDA provider has no integer kernels for QDQ layers",
        "Run the model with `provider=TensorRT` or on the CPU, or ship a float16 model to this "
        "GPU.",
    ),
    "not_optimized": Cause(
        "the session options turn off the fusion of quantizers into integer kernels",
        "Leave `graph_optimization_level` at extended or all, and `session.disable_quant_qdq` "
        "unset.",
    ),
    "no_kernel": Cause(
        "onnxruntime has no integer kernel for this operator",
        "Let these layers compute in float, so that nothing is dequantized on every run. Use a "
        "recipe override with `activations: {arithmetic: float}`, or `nodes_to_exclude` in "
        "`quantize_static`.",
    ),
    "float_input": Cause(
        "the weights are quantized but the input is not, so every run dequantizes the weights",
        "This saves space but not time. For speed, quantize the activations too.",
    ),
    "float_output": Cause(
        "the output is not quantized, and the integer kernel can only write integers",
        "Put a quantizer directly after these layers. Only a ReLU may come between.",
    ),
    "shared_output": Cause(
        "the integer kernel needs one quantizer as the output's only reader, and there are others",
        "Give every reader the same quantized tensor, and do not make the float tensor an output "
        "of the model.",
    ),
    "clamp": Cause(
        "a ReLU or Clip follows the layer, and it cannot be fused because the output's quantizer "
        "covers a wider range",
        "Use asymmetric activations, whose range starts at zero and so replaces the ReLU: "
        "`recipe.activations.symmetric=false`, or `ActivationSymmetric=False` in "
        "`quantize_static`.",
    ),
    "activation_type": Cause(
        "the integer kernel needs 8-bit integers, and the input or output has another type",
        "Use 8-bit activations, or leave these layers float. Ignore this if the model is meant "
        "for other hardware.",
    ),
    "signed_activations": Cause(
        "the integer kernel needs uint8, and the input or output is int8 (on x86, onnxruntime "
        "converts a tensor by itself only if it has a single reader)",
        "Use uint8 activations: `recipe.activations.symmetric=false`, or `activation_type=QUInt8` "
        "in `quantize_static`. Ignore this if the model is meant for other hardware.",
    ),
    "activation_axis": Cause(
        "the integer kernel needs one scale, and the input or output has a scale for each channel",
        "Quantize activations with one scale for each tensor.",
    ),
    "weight_type": Cause(
        "the weights are not 8-bit integers",
        "Use 8-bit weights where the activations are quantized.",
    ),
    "float_bias": Cause(
        "the bias is float, and an integer Gemm needs it as int32",
        "Quantize the bias to int32, with a scale equal to the input scale times the weight scale.",
    ),
    "bias_scale": Cause(
        "the bias's scale is not the input scale times the weight scale",
        "Give each layer its own bias tensor. An exporter may store equal biases, such as zeros, "
        "only once, and the shared bias then has the right scale only for the first layer.",
    ),
    "scaled_bias": Cause(
        "the Gemm has a bias, and an alpha or beta other than 1",
        "Fold alpha and beta into the weights and the bias before quantizing.",
    ),
    "float_math": Cause(
        "MatMulNBits unpacks the weights and multiplies in float",
        "To multiply in int8, at some cost in accuracy, quantize with `accuracy_level=4`.",
        is_by_design=True,
    ),
    "accuracy_level": Cause(
        f"MatMulNBits has a fast kernel for 8 or 2 bits only at accuracy_level 4, {_UNPACKS}",
        "Set `accuracy_level=4` on these nodes, or quantize with it. For a QDQ file, leave the "
        "session option `session.qdq_matmulnbits_accuracy_level` unset.",
    ),
    "group_index": Cause(
        f"MatMulNBits has no kernel for weights with a g_idx, {_UNPACKS}",
        "Run GPTQ with static groups or without activation order. `recipe=int4` needs no g_idx.",
    ),
    "float_zero_points": Cause(
        f"MatMulNBits has no kernel for float zero points, such as HQQ's, {_UNPACKS}",
        "Quantize symmetrically or with integer zero points, as `recipe=int4` does.",
    ),
    "block_size": Cause(
        f"MatMulNBits has no kernel for 2 bits in blocks of this size, {_UNPACKS}",
        "Use blocks of 32, 64 or 128 weights, with `accuracy_level=4`.",
    ),
    **SHARED_CAUSES,
}

_BINARY = ("Add", "Mul")
_UNARY = ("AveragePool", "GlobalAveragePool", "LeakyRelu", "MaxPool", "Sigmoid", "Softmax")
HAS_INTEGER_KERNEL = ("Conv", "Gemm", "MatMul", *_BINARY, *_UNARY)

_BYTES = (ir.DataType.UINT8, ir.DataType.INT8)
_CLAMPS = ("Relu", "Clip")
_BIAS_TOLERANCE = 1e-2, 1e-6  # relative and absolute, as onnxruntime checks a bias's scale


def causes_of(item: RunNode, op: str, model: OnnxModel) -> list[str]:
    """The keys of CAUSES that explain why a quantized layer's `op` runs on a float kernel."""
    options = {key: as_entry(value) for key, value in setup_of(model).session_options.items()}
    is_unfused = options.get("graph_optimization_level") in ("disable", "basic")
    if item.node.op_type == "MatMulNBits":
        return [(slow_setting(item.node) if item.provider == CPU else None) or "float_math"]
    if item.provider == CUDA:
        return ["provider"]
    if op not in HAS_INTEGER_KERNEL:
        return ["no_kernel"]
    if is_unfused or options.get("session.disable_quant_qdq") == "1":
        return ["not_optimized"]
    by_default = "0" if runtime_prefers_uint8("cpu") else "1"
    allows_int8 = options.get("session.qdqisint8allowed", by_default) == "1"
    # The runtime fuses a MatMul and the Add of its bias into a Gemm.
    op = "Gemm" if item.node.op_type.endswith("Gemm") else op
    return list(_obstacles(item.node, op, allows_int8)) or ["unknown"]


def input_quantizers(node: ir.Node, op: str) -> list[ir.Node | None]:
    """For each input that carries activations: its DequantizeLinear, if it has one."""
    return [_dequantizer(node, position) for position in range(2 if op in _BINARY else 1)]


def output_quantizers(node: ir.Node) -> tuple[list[ir.Node], bool]:
    """The QuantizeLinear nodes that read its output, and whether a ReLU or Clip comes first."""
    readers = nodes.readers(_result(node))
    activation = node.attributes.get_string("activation")
    has_taken_add = node.op_type.endswith("Conv") and ops.input_of(node, 3) is not None
    if has_taken_add or activation not in (None, *_CLAMPS):
        return [], False
    is_clamped = activation is not None
    if len(readers) == 1 and readers[0].op_type in _CLAMPS:
        readers, is_clamped = nodes.readers(readers[0].outputs[0]), True
    return [reader for reader in readers if reader.op_type == ops.QUANTIZE], is_clamped


def _obstacles(node: ir.Node, op: str, allows_int8: bool) -> Iterator[str]:
    inputs, (outputs, is_clamped) = input_quantizers(node, op), output_quantizers(node)
    weight = _dequantizer(node, 1) if op in nodes.WEIGHTED_OPS else None
    if None in inputs:
        yield "float_input"
        return
    activations = [*filter(None, inputs), *outputs]
    types = {_integer_type(quantizer) for quantizer in activations}
    if not types <= set(_BYTES):
        yield "activation_type"
    elif ir.DataType.INT8 in types:
        all_signed = len(types) == 1 and (not weight or _integer_type(weight) == ir.DataType.INT8)
        if not (all_signed and (allows_int8 or op == "Gemm")):
            yield "signed_activations"
    if any(map(_scale_count_exceeds_one, activations)):
        yield "activation_axis"
    result = _result(node)
    is_shared = max(len(nodes.readers(result)), len(outputs)) > 1 or result.is_graph_output()
    if not outputs and op not in ("Gemm", "MatMul"):
        yield "float_output"
    elif outputs and is_shared:
        yield "shared_output"
    elif outputs and is_clamped:
        yield "clamp"
    if weight is not None:
        yield from _weight_obstacles(node, op, weight)
    if op == "Conv" and _has_stray_bias_scale(node):
        yield "bias_scale"
    if op == "Gemm" and ops.input_of(node, 2) is not None:
        # With a 16-bit input the bias would not fit int32, so `activation_type` covers it.
        if _dequantizer(node, 2) is None and types <= set(_BYTES):
            yield "float_bias"
        if any(node.attributes.get_float(name, 1.0) != 1 for name in ("alpha", "beta")):
            yield "scaled_bias"


def _weight_obstacles(node: ir.Node, op: str, weight: ir.Node) -> Iterator[str]:
    if _integer_type(weight) not in _BYTES:
        yield "weight_type"
    by_rows = op == "Conv" or node.attributes.get_int("transB") == 1
    is_across = weight.attributes.get_int("axis", 1) not in ((0, -2) if by_rows else (1, -1))
    if weight.attributes.get_int("block_size", 0) or (
        op == "MatMul" and is_across and _scale_count_exceeds_one(weight)
    ):
        yield "weight_axis"


def _has_stray_bias_scale(node: ir.Node) -> bool:
    quantizers = (_dequantizer(node, position) for position in range(3))
    own, weight, bias = (constant(ops.input_of(q, 1)) if q else None for q in quantizers)
    if own is None or weight is None or bias is None or own.size > 1:
        return False
    fits = 1 in (weight.size, bias.size) or weight.size == bias.size
    return fits and not np.allclose(bias.ravel(), (own * weight).ravel(), *_BIAS_TOLERANCE)


def _result(node: ir.Node) -> ir.Value:
    """The node's output, after any reorder back to the file's layout."""
    reorders = (reader for reader in node.successors() if reader.op_type == "ReorderOutput")
    return next(reorders, node).outputs[0]


def _dequantizer(node: ir.Node, position: int) -> ir.Node | None:
    value = ops.input_of(node, position)
    writer = None if value is None else ops.before(value, ["ReorderInput"]).producer()
    return writer if writer is not None and writer.op_type == ops.DEQUANTIZE else None


def _integer_type(quantizer: ir.Node) -> ir.DataType:
    integers = quantizer.outputs[0] if quantizer.op_type == ops.QUANTIZE else quantizer.inputs[0]
    known = (value.dtype for value in (ops.input_of(quantizer, 2), integers) if value is not None)
    return next(filter(None, known), ir.DataType.UINT8)


def _scale_count_exceeds_one(quantizer: ir.Node) -> bool:
    scale = stored_tensor(ops.input_of(quantizer, 1))
    return scale is not None and scale.size > 1
