"""The words for each cause of a float kernel, and its remedy."""

from __future__ import annotations

from pipeline.runtimes.readings import Cause

CAUSES = {
    "provider": Cause(
        "the CUDA provider has no integer kernels for layers between quantizers",
        "Run it with provider: TensorRT or on the CPU, or ship a float16 model to this GPU.",
    ),
    "not_optimized": Cause(
        "the session options turn off the fusion of quantizers into integer kernels",
        "Leave graph_optimization_level at extended or all, and session.disable_quant_qdq unset.",
    ),
    "no_kernel": Cause(
        "onnxruntime has no integer kernel for this operator",
        "Leave these layers float, so that their weights are not unpacked at each run: a recipe "
        "override with activations: {bits: float}, or nodes_to_exclude in quantize_static.",
    ),
    "float_input": Cause(
        "the weights are quantized but the input is not, so they are unpacked at each run",
        "This saves space and no time. For speed, quantize the activations too.",
    ),
    "float_output": Cause(
        "the output is not quantized, and the integer kernel can only write integers",
        "Put a quantizer straight after these layers, before any activation but a ReLU.",
    ),
    "shared_output": Cause(
        "the float output is also read by something other than one quantizer",
        "Give every reader the same quantized tensor, and do not make the float one an output.",
    ),
    "clamp": Cause(
        "a ReLU or Clip before the output's quantizer cuts into that quantizer's range",
        "Use asymmetric activations, whose range starts at zero and does the ReLU's work: "
        "recipe.activations.symmetric=false, or ActivationSymmetric=False in quantize_static.",
    ),
    "activation_type": Cause(
        "the input or output has 16 bits, or another type than 8-bit integers",
        "Use 8-bit activations, or leave these layers float. Ignore this if the model is meant "
        "for other hardware.",
    ),
    "signed_activations": Cause(
        "the input or output is int8, and this kernel needs uint8 (on x86, onnxruntime changes "
        "the type itself only where a tensor has one reader)",
        "Use uint8 activations: recipe.activations.symmetric=false, or activation_type=QUInt8 in "
        "quantize_static. Ignore this if the model is meant for other hardware.",
    ),
    "activation_axis": Cause(
        "the input or output has a scale for each channel",
        "Quantize activations with one scale for each tensor.",
    ),
    "weight_type": Cause(
        "the weights are not 8-bit integers",
        "Use 8-bit weights where the activations are quantized.",
    ),
    "weight_axis": Cause(
        "the weights' scales go by blocks, or along another axis than the output channels",
        "Quantize the weights per tensor or per output channel.",
    ),
    "float_bias": Cause(
        "the bias is float, and an integer Gemm needs it as int32",
        "Quantize the bias to int32, with the input's scale times the weights'.",
    ),
    "bias_scale": Cause(
        "the bias's scale is not the input's scale times the weights'",
        "Give each layer a bias of its own. An exporter may store equal biases, such as zeros, "
        "once, and a quantizer then scales that one for the first layer only.",
    ),
    "scaled_bias": Cause(
        "the Gemm has a bias, and an alpha or beta other than 1",
        "Fold alpha and beta into the weights and the bias before quantizing.",
    ),
    "float_math": Cause(
        "MatMulNBits unpacks the weights and multiplies in float",
        "To multiply in int8, at some cost in accuracy, quantize with accuracy_level=4.",
        is_by_design=True,
    ),
    "unknown": Cause(
        "the cause is unknown",
        "The `nodes` table of `kernels` shows what runs around these layers.",
    ),
}
