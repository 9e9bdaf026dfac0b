"""The quantities that a target's rules can bound, under the names that target files use."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import log2, prod
from operator import mod
from typing import Any, Literal

from pipeline.analysis.placement import geometry as g
from pipeline.analysis.placement.ops import Op, Operand
from pipeline.core.errors import did_you_mean

Kind = Literal["a number", "text", "true or false"]

ATTRIBUTE = "attribute."


@dataclass(frozen=True)
class Fact:
    kind: Kind | None  # None for an attribute, which may be anything
    label: str  # shown in reasons and in the reference. For a flag it is a whole clause
    function: Callable[[Op], Any]

    def of(self, op: Op) -> Any:
        """The fact's value, or a list of values that must each keep the rule. None means that the
        fact does not apply to this operator."""
        try:
            return self.function(op)
        except (IndexError, ValueError, ZeroDivisionError):  # the operator has no such axis
            return None


FACTS: dict[str, Fact] = {}


def fact_named(name: str) -> Fact:
    if name.startswith(ATTRIBUTE):
        key = name.removeprefix(ATTRIBUTE)
        return Fact(None, f"attribute {key}", partial(_attribute, key))
    if name not in FACTS:
        raise ValueError(
            f"unknown fact '{name}'. {did_you_mean(name, FACTS)} "
            f"An ONNX attribute is written {ATTRIBUTE}{name}."
        )
    return FACTS[name]


def _attribute(key: str, op: Op) -> Any:
    """Later opsets turn some attributes into inputs, such as a reduction's axes and Clip's
    bounds."""
    import onnx  # imported late, to keep config checks fast

    if key in op.attributes or op.domain or not onnx.defs.has(op.type, op.opset):
        value = op.attributes.get(key)
        return list(value) if isinstance(value, tuple) else value
    names = [item.name.lower() for item in onnx.defs.get_schema(op.type, op.opset).inputs]
    return op.setting(key, names.index(key)) if key in names else None


def _declarer(kind: Kind) -> Callable[[str, str, Callable[[Op], Any]], None]:
    return lambda name, label, function: FACTS.update({name: Fact(kind, label, function)})


def _second(op: Op, is_constant: bool) -> Operand:
    """Raises IndexError if there is no such second input, so that its facts do not apply."""
    operand = op.input(1)
    if operand is None or operand.is_constant != is_constant:
        raise IndexError
    return operand


def _listed(operand: Operand, part: Literal["scale", "zero_point"]) -> list[float]:
    return getattr(operand.params, part).flatten().tolist() if operand.params else []


number, text, flag = _declarer("a number"), _declarer("text"), _declarer("true or false")

# Ranks and sizes
text("operator", "operator", lambda op: op.written_as)
flag("has_open_axis", "an input has a dynamic axis", lambda op: op.has_open_axis)
number("rank", "rank of a tensor", lambda op: [len(it.shape) for it in op.tensors])
number("input_rank", "rank of the first input", lambda op: len(op.shape(0)))
number("input_ranks", "rank of an input", lambda op: [len(it.shape) for it in op.given])
number("batch", "batch size", lambda op: [n for it in op.tensors for n in it.shape[:1]])
number("model_batch", "model's batch size", lambda op: op.model_batch)
number(
    "sequence_batch",
    "batch size of the sequences",
    lambda op: op.shape(0)[1 - op.attributes.get("layout", 0)],
)
number(
    "lengths",
    "length of an axis after the batch",
    lambda op: [n for it in op.tensors for n in it.shape[1:]],
)
number(
    "input_lengths",
    "length of an input's axis",
    lambda op: [n for it in op.given for a, n in enumerate(it.shape) if a not in it.open_axes],
)
number(
    "elements", "number of elements in a tensor", lambda op: [prod(it.shape) for it in op.tensors]
)
number(
    "tensor_bytes",
    "size of a quantized tensor in bytes",
    lambda op: [prod(it.shape) * (g.integer_bits(it) or 8) // 8 for it in op.tensors],
)
number("sample_elements", "input C×H×W", lambda op: prod(op.shape(0)[1:]))
number("aligned_elements", "C×H×W after alignment padding", g.aligned_elements)
number("channels", "channel count", lambda op: [n for it in op.tensors for n in it.shape[1:2]])
number("input_channels", "input channel count", lambda op: list(op.shape(0)[1:2]))
number("output_channels_over_4", "number of output channels modulo 4", lambda op: op.result[1] % 4)
number("input_sides", "input height or width", lambda op: list(op.shape(0)[2:]))
number("input_area", "input H×W", lambda op: prod(op.shape(0)[2:]))
number("second_input_size", "size of the second input", lambda op: prod(op.shape(1)))

# Constants and types
number("constant_inputs", "number of constant inputs", lambda op: len(op.given) - len(op.features))
number("computed_inputs", "position of an input that is not constant", g.computed_inputs)
flag(
    "has_constant_weights",
    "the second input is constant",
    lambda op: 1 not in g.computed_inputs(op),
)
text("input_type", "input type", lambda op: [it.precision for it in op.features])
text("output_type", "output type", lambda op: [it.precision for it in op.outputs])
text("weight_type", "weight type", lambda op: _second(op, True).precision)
text("computed_index_type", "type of the computed indices", lambda op: _second(op, False).dtype)
number("stored_indices", "constant index", lambda op: _second(op, True).values)
number(
    "activation_bits",
    "width of a quantized activation in bits",
    lambda op: [g.integer_bits(it) for it in op.tensors],
)
number(
    "output_bits",
    "width of the quantized output in bits",
    lambda op: g.integer_bits(op.after("BatchNormalization", "Relu", "Clip").outputs[0]),
)

# Quantization. These facts are known only when the target is a provider of onnxruntime.
flag(
    "is_quantized",
    "the layer is quantized",
    lambda op: any(it.params for it in (*op.given, *op.outputs)),
)
text(
    "quantized_type",
    "type of a quantized activation",
    lambda op: [it.params.dtype for it in op.tensors if it.params],
)
number(
    "activation_scales",
    "number of scales for an activation",
    lambda op: [len(_listed(it, "scale")) for it in op.tensors if it.params],
)
text(
    "input_type_pair",
    "pair of input types",
    lambda op: " × ".join(it.params.dtype for it in op.given if it.params) or None,
)
flag(
    "dequantizes_weights",
    "the weights are dequantized outside a QDQ group",
    lambda op: _second(op, True).unfolded_by == "quantizer",
)
flag("has_quantized_output", "the output is quantized", lambda op: op.outputs[0].params is not None)
number("output_scale", "scale of the output", lambda op: _listed(op.outputs[0], "scale"))
number(
    "output_zero_point", "zero point of the output", lambda op: _listed(op.outputs[0], "zero_point")
)
flag("requantizes", "the output has another scale or zero point than the input", g.requantizes)
text(
    "quantized_weight_type",
    "type of the quantized weights",
    lambda op: getattr(_second(op, True).params, "dtype", None),
)
number(
    "weight_scales",
    "number of scales for the weights",
    lambda op: len(_listed(_second(op, True), "scale")) or None,
)
number(
    "weight_zero_point",
    "zero point of the weights",
    lambda op: _listed(_second(op, True), "zero_point"),
)

# Kernels and groups
number("kernel", "kernel size", lambda op: g.window(op)[-2:])
number("kernel_area", "kernel H×W", lambda op: prod(g.window(op)[-2:]))
number("kernel_volume", "kernel C×H×W", lambda op: prod(op.shape(1)[1:]))
number("strided_kernel_volume", "kernel C×H×W for one output", g.strided_kernel_volume)
number("kernel_depth", "kernel depth", lambda op: g.window(op)[-3])
number(
    "kernel_depth_channels",
    "kernel depth × input channels",
    lambda op: g.window(op)[-3] * op.shape(0)[1],
)
number("aligned_volume", "input C×D×H×W with W aligned to 256", g.aligned_volume)
number("groups", "number of groups", g.groups)
number(
    "group_inputs", "number of input channels per group", lambda op: op.shape(0)[1] // g.groups(op)
)
number(
    "group_outputs", "number of output channels per group", lambda op: op.result[1] // g.groups(op)
)
flag(
    "is_grouped",
    "the conv is grouped but not depthwise",
    lambda op: 1 < g.groups(op) < op.shape(0)[1],
)
flag(
    "is_plain",
    "the conv is neither grouped nor dilated",
    lambda op: g.groups(op) == 1 == max(g.dilations(op)),
)

# Strides, dilations and padding
number("stride", "stride", lambda op: g.strides(op)[-2:])
number("largest_stride", "largest stride", lambda op: max(g.strides(op)[-2:]))
number(
    "stride_excess",
    "height stride minus width stride",
    lambda op: g.strides(op)[-2:][0] - g.strides(op)[-1],
)
number("dilation", "dilation", g.dilations)
flag("is_dilated", "the kernel is dilated", lambda op: max(g.dilations(op)) > 1)
flag(
    "dilation_is_power_of_2",
    "the dilation is a power of 2",
    lambda op: [step.bit_count() == 1 for step in g.dilations(op)],
)
number(
    "dilation_excess",
    "height dilation minus width dilation",
    lambda op: g.dilations(op)[0] - g.dilations(op)[-1],
)
number(
    "dilation_over_stride",
    "dilation modulo the stride",
    lambda op: list(map(mod, g.dilations(op), g.strides(op))),
)
number(
    "input_over_dilation",
    "input height or width modulo the dilation",
    lambda op: list(map(mod, op.shape(0)[2:], g.dilations(op))),
)
number("padding", "padding", g.padding)
number("padding_excess", "padding beyond (kernel − 1) / 2", g.padding_excess)
number(
    "padding_over_strides",
    "padding beyond kernel / stride (or at it, for an odd stride)",
    g.padding_over_strides,
)
number(
    "depth_padding_excess",
    "depth padding beyond half the kernel",
    lambda op: [pad - g.window(op)[-3] // 2 for pad in g.padding(op)[::3]],
)
number("output_padding", "output padding", lambda op: list(op.attributes.get("output_padding", [])))

# Broadcasts and products
text("broadcast", "kind of broadcast", g.broadcast)
flag("broadcasts_batch", "an input is broadcast over the batch axis", g.broadcasts_batch)
number(
    "broadcast_inputs",
    "number of inputs that are broadcast",
    lambda op: len(g.broadcast_shapes(op)),
)
number("merged_rank", "rank after merging neighbouring axes that are not broadcast", g.merged_rank)
number("broadcast_rank", "rank after merging axes that are broadcast alike", g.broadcast_rank)
number(
    "rank_difference",
    "difference between the inputs' ranks",
    lambda op: abs(len(op.shape(0)) - len(op.shape(1))),
)
number("matrix_sides", "length of a matrix side", lambda op: [*op.shape(0)[-2:], *op.shape(1)[-2:]])
number(
    "matrix_stack", "length of a leading axis", lambda op: [*op.shape(0)[:-2], *op.shape(1)[:-2]]
)
text("matmul_broadcast", "broadcast over the leading axes", g.matmul_broadcast)
text("matmul_form", "form of the product", g.matmul_form)
text("dense_map", "size of the feature map before flattening", g.dense_map)
number("dense_channels", "channel count before flattening", lambda op: g.dense_input(op)[0])
number("dense_volume", "C×H×W before flattening", lambda op: prod(g.dense_input(op)))

# Work along chosen axes
text(
    "mode",
    "mode",
    lambda op: op.attributes.get("mode", "constant" if op.type == "Pad" else "nearest"),
)
number("axis", "axis", g.axis)
number("keepdims", "attribute keepdims", lambda op: op.attributes.get("keepdims", 1))
number("blocksize", "block size", lambda op: op.attributes.get("blocksize"))
flag(
    "flattens_axes",
    "it flattens all axes from its `axis` on, as before opset 13",
    lambda op: op.opset < 13,
)
text("reduced_axes", "set of reduced axes", g.reduced_axes)
number(
    "reduced_lengths",
    "length of a reduced axis",
    lambda op: [op.shape(0)[n] for n in g.reduced(op)],
)
number(
    "uneven_split",
    "axis length modulo a part's length",
    lambda op: [op.shape(0)[g.axis(op)] % max(it.shape[g.axis(op)], 1) for it in op.outputs],
)
number(
    "axis_over_parts",
    "axis length modulo the number of parts",
    lambda op: op.shape(0)[g.axis(op)] % len(op.outputs),
)
number("changed_axes", "changed axis", g.changed_axes)
number("changed_axis_count", "number of changed axes", lambda op: len(g.changed_axes(op)))
number("upscale", "upscaling factor", g.upscale)
flag(
    "upscale_is_power_of_2",
    "the upscaling factor is a power of 2",
    lambda op: [log2(factor).is_integer() for factor in g.upscale(op)],
)
number("upscale_excess", "height factor minus width factor", g.upscale_excess)

# Neighbours
flag("feeds_shortcut", "a shortcut Add follows the layer", g.feeds_shortcut)
flag("flattens_for_gemm", "it flattens a feature map for an accelerated Gemm", g.flattens_for_gemm)
flag("ends_subgraph", "the layer is the last in its partition", g.ends_subgraph)
flag("is_last", "the layer is the last in the model", lambda op: not op.readers)
flag("is_output", "the layer writes an output of the model", lambda op: op.is_output)
