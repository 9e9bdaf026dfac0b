"""Facts of any operator: the ranks, sizes and types of its tensors."""

from __future__ import annotations

import math

from pipeline.analysis.placement.facts.registry import fact
from pipeline.analysis.placement.ops import Op, Operand, Shape, bits_of


def padded(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def round_up(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple


def integer_bits(operand: Operand) -> int | None:
    """Of a quantized tensor. Wider integers are indices and the like."""
    bits = bits_of(operand.precision)
    return bits if "int" in operand.precision and bits <= 16 else None


def _shapes(op: Op) -> list[Shape]:
    return [operand.shape for operand in op.tensors]


@fact
def operator(op: Op) -> str:
    """operator"""
    return op.written_as


@fact
def has_open_axis(op: Op) -> bool:
    """a dynamic shape"""
    return op.has_open_axis


@fact
def rank(op: Op) -> list[int]:
    """rank"""
    return [len(shape) for shape in _shapes(op)]


@fact
def input_rank(op: Op) -> int:
    """input rank"""
    return len(op.shape(0))


@fact
def input_ranks(op: Op) -> list[int]:
    """rank of an input"""
    return [len(item.shape) for item in op.inputs if item]


@fact
def batch(op: Op) -> list[int]:
    """batch size"""
    return [shape[0] for shape in _shapes(op) if shape]


@fact
def model_batch(op: Op) -> int:
    """the model's batch size"""
    return op.model_batch


@fact
def sequence_batch(op: Op) -> int:
    """batch size"""
    return op.shape(0)[0 if op.attributes.get("layout") else 1]


@fact
def lengths(op: Op) -> list[int]:
    """axis length"""
    return [length for shape in _shapes(op) for length in shape[1:]]


@fact
def input_lengths(op: Op) -> list[int]:
    """length of an input's axis"""
    given = (item for item in op.inputs if item)
    return [n for item in given for axis, n in enumerate(item.shape) if axis not in item.open_axes]


@fact
def elements(op: Op) -> list[int]:
    """tensor size"""
    return [math.prod(shape) for shape in _shapes(op)]


@fact
def tensor_bytes(op: Op) -> list[int]:
    """size of a quantized tensor in bytes"""
    return [math.prod(item.shape) * (integer_bits(item) or 8) // 8 for item in op.tensors]


@fact
def sample_elements(op: Op) -> int:
    """C×H×W"""
    return math.prod(op.shape(0)[1:])


@fact
def aligned_elements(op: Op) -> int:
    """C×H×W after alignment padding"""
    c, h, w = (*op.shape(0)[1:], 1, 1, 1)[:3]
    return min(round_up(c, 4) * h * round_up(w, 8), round_up(c, 32) * h * w)


@fact
def channels(op: Op) -> list[int]:
    """channel count"""
    return [shape[1] for shape in _shapes(op) if len(shape) > 1]


@fact
def input_channels(op: Op) -> list[int]:
    """input channel count"""
    return list(op.shape(0)[1:2])


@fact
def output_channels_over_4(op: Op) -> int:
    """remainder of the output channels over 4"""
    return op.outputs[0].shape[1] % 4


@fact
def input_sides(op: Op) -> list[int]:
    """input height or width"""
    return list(op.shape(0)[2:])


@fact
def input_area(op: Op) -> int:
    """input H×W"""
    return math.prod(op.shape(0)[2:])


@fact
def constant_inputs(op: Op) -> int:
    """number of constant inputs"""
    return sum(item.is_constant for item in op.inputs if item)


@fact
def computed_inputs(op: Op) -> list[int]:
    """position of an input that is not constant"""
    given = ((position, item) for position, item in enumerate(op.inputs) if item)
    return [position for position, it in given if not it.is_constant or it.unfolded_by]


@fact
def has_constant_weights(op: Op) -> bool:
    """the second input is constant"""
    return 1 not in computed_inputs(op)


@fact
def second_input_size(op: Op) -> int:
    """size of the second input"""
    return math.prod(op.shape(1))


@fact
def input_type(op: Op) -> list[str]:
    """input type"""
    return [item.precision for item in op.features]


@fact
def output_type(op: Op) -> list[str]:
    """output type"""
    return [item.precision for item in op.outputs]


@fact
def weight_type(op: Op) -> str | None:
    """weight type"""
    weight = op.input(1)
    return weight.precision if weight and weight.is_constant else None


@fact
def activation_bits(op: Op) -> list[int | None]:
    """width of a quantized activation in bits"""
    return [integer_bits(item) for item in op.tensors]


@fact
def computed_index_type(op: Op) -> str | None:
    """type of the computed indices"""
    indices = op.input(1)
    return indices.dtype if indices and not indices.is_constant else None
