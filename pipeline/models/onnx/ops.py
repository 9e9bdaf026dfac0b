"""What onnxruntime's integer operators stand for, and where they keep their scales."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"
DYNAMIC_QUANTIZE = "DynamicQuantizeLinear"
QUANTIZERS = (QUANTIZE, DEQUANTIZE, DYNAMIC_QUANTIZE)
SHAPE_READERS = ("Shape", "Size")
UNSCALED = ("ConvInteger", "MatMulInteger")  # a later Mul applies the scales


class Operand(NamedTuple):
    """An input of the equivalent float operator, with its scale and zero point."""

    value: ir.Value | None
    scale: ir.Value | None = None
    zero_point: ir.Value | None = None
    axis: int = 1  # the axis that a vector of scales runs along


class Rescaling(NamedTuple):
    """What follows an unscaled operator: a Cast, then a Mul by the product of the two scales."""

    product: ir.Node | None = None
    cast: ir.Node | None = None
    multiplication: ir.Node | None = None


@dataclass(frozen=True)
class _Layout:
    """Positions among a node's inputs: (value, scale, zero point) of each operand."""

    plain: str
    operands: tuple[tuple[int | None, ...], ...] = ()
    result: int | None = None  # the position of the output's scale. Its zero point follows


_UNARY = ("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool", "ReduceMean")
_TWO = ((0, 1, 2), (3, 4, 5))
_ZERO_POINTS_ONLY = ((0, None, 2), (1, None, 3))
_LAYOUTS = {
    **{f"QLinear{op}": _Layout(op, _TWO, 6) for op in ("MatMul", "Add", "Mul")},
    **{f"QLinear{op}": _Layout(op, _TWO[:1], 3) for op in _UNARY},
    **{f"QLinear{op}": _Layout(op, (*_TWO, (8,)), 6) for op in ("Conv", "ConvTranspose")},
    "QGemm": _Layout("Gemm", (*_TWO, (6,)), 7),
    "QLinearWhere": _Layout("Where", ((0,), (1, 2, 3), (4, 5, 6)), 7),
    "QLinearConcat": _Layout("Concat", result=0),
    "ConvInteger": _Layout("Conv", _ZERO_POINTS_ONLY),
    "MatMulInteger": _Layout("MatMul", _ZERO_POINTS_ONLY),
    "MatMulIntegerToFloat": _Layout("MatMul", ((0, 2, 4), (1, 3, 5), (6,))),
    "DynamicQuantizeMatMul": _Layout("MatMul", ((0,), (1, 2, 3), (4,))),
    "DynamicQuantizeLSTM": _Layout("LSTM", ((0,), (1, 8, 9), (2, 10, 11), (3,))),
    "MatMulNBits": _Layout("MatMul", ((0,), (1, 2, 3), (5,))),
    "MatMulBnb4": _Layout("MatMul", ((0,), (1, 2))),
    "GatherBlockQuantized": _Layout("Gather", ((0, 2, 3), (1,))),
}
# These take float inputs, and unpack the weight at this position of the float operator's inputs.
PACKED_WEIGHTS = {"MatMulNBits": 1, "MatMulBnb4": 1, "GatherBlockQuantized": 0}
_QUANTIZED_WORDS = ("Quantize", "Dequantize", "QLinear", "QAttention", "QEmbed", "QOrdered")


def is_quantizer(node: ir.Node) -> bool:
    return node.op_type in QUANTIZERS


def is_integer_op(node: ir.Node) -> bool:
    """Whether the operator takes quantized operands itself, unlike a float one between
    quantizers."""
    return node.op_type in _LAYOUTS


def involves_quantization(node: ir.Node) -> bool:
    return is_integer_op(node) or node.op_type.startswith((*_QUANTIZED_WORDS, DYNAMIC_QUANTIZE))


def plain_op(node: ir.Node) -> str:
    """`Conv` for a Conv, a QLinearConv and a ConvInteger."""
    return _LAYOUTS[node.op_type].plain if is_integer_op(node) else node.op_type


def input_of(node: ir.Node, position: int | None) -> ir.Value | None:
    return node.inputs[position] if position is not None and position < len(node.inputs) else None


def operands(node: ir.Node) -> list[Operand]:
    """The operands, in the order of the float operator's inputs."""
    if not is_integer_op(node):
        return [Operand(value) for value in node.inputs]
    places = _LAYOUTS[node.op_type].operands
    if node.op_type == "QLinearConcat":
        places = tuple((n, n + 1, n + 2) for n in range(2, len(node.inputs), 3))
    found = []
    for number, place in enumerate(places):
        value, scale, zero_point, *_ = (input_of(node, n) for n in (*place, None, None))
        found.append(Operand(value, scale, zero_point, _scale_axis(node, number)))
    if product := rescaling(node).product:
        scales = list(product.inputs)
        if scales[1] in _own_scale(found[0]) or scales[0] in _own_scale(found[1]):
            scales.reverse()
        found = [it._replace(scale=scale) for it, scale in zip(found, scales, strict=True)]
    return found


def _own_scale(operand: Operand) -> list[ir.Value | None]:
    """The scale of the quantizer that wrote the operand, if a quantizer did."""
    writer = operand.value.producer() if operand.value else None
    if writer is None or not is_quantizer(writer):
        return []
    return [writer.outputs[1] if writer.op_type == DYNAMIC_QUANTIZE else writer.inputs[1]]


def _scale_axis(node: ir.Node, position: int) -> int:
    """The axis of an operand's scales: outputs for a weight, and rows for a product's first
    factor."""
    if plain_op(node) == "MatMul":
        return -1 if position else -2
    if plain_op(node) == "Gemm":
        return int(position != node.attributes.get_int("transB" if position else "transA", 0))
    return int(plain_op(node) == "ConvTranspose")


def operand(node: ir.Node, position: int) -> Operand:
    found = operands(node)
    return found[position] if position < len(found) else Operand(None)


def rescaling(node: ir.Node) -> Rescaling:
    cast = sole_reader(node.outputs[0]) if node.op_type in UNSCALED else None
    last = sole_reader(cast.outputs[0]) if cast and cast.op_type == "Cast" else None
    if cast is None or last is None or last.op_type != "Mul":
        return Rescaling()
    factor = next((value for value in last.inputs if value is not cast.outputs[0]), None)
    product = factor.producer() if factor else None
    return Rescaling(product if product and product.op_type == "Mul" else None, cast, last)


def before(value: ir.Value, op_types: Collection[str]) -> ir.Value:
    """Walks back through operators of these types, and returns the tensor that they start from."""
    while (node := value.producer()) and node.op_type in op_types and node.inputs[0]:
        value = node.inputs[0]
    return value


def sole_reader(value: ir.Value) -> ir.Node | None:
    """The only node that reads the tensor's values, if there is exactly one."""
    readers = [node for node in value.consumers() if node.op_type not in SHAPE_READERS]
    return readers[0] if len(readers) == 1 and not value.is_graph_output() else None


def rounded_result(node: ir.Node) -> Operand | None:
    """The output of an integer operator that requantizes it, with its scale and zero point."""
    position = _LAYOUTS[node.op_type].result if is_integer_op(node) else None
    if position is None or input_of(node, position) is None:
        return None
    return Operand(node.outputs[0], input_of(node, position), input_of(node, position + 1))
