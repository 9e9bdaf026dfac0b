"""The quantities that a target's rules can bound. Each docstring is shown in a broken rule."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from pipeline.analysis.placement.ops import Op, Shape

# A fact is a value, or a list of which every entry must keep the rule. None does not apply.
FACTS: dict[str, Callable[[Op], Any]] = {}


def _fact(function: Callable[[Op], Any]) -> Callable[[Op], Any]:
    FACTS[function.__name__] = function
    return function


def _tensors(op: Op) -> list[Shape]:
    return [operand.shape for operand in (*op.features, *op.outputs)]


def _spatial(op: Op, name: str) -> list[int]:
    return list(op.attributes.get(name) or [1] * (len(op.shape(0)) - 2))


def _padded(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def _round_up(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple


@_fact
def rank(op: Op) -> list[int]:
    """rank"""
    return [len(shape) for shape in _tensors(op)]


@_fact
def input_rank(op: Op) -> int:
    """input rank"""
    return len(op.shape(0))


@_fact
def batch(op: Op) -> list[int]:
    """batch size"""
    return [shape[0] for shape in _tensors(op) if shape]


@_fact
def lengths(op: Op) -> list[int]:
    """axis length"""
    return [length for shape in _tensors(op) for length in shape[1:]]


@_fact
def elements(op: Op) -> list[int]:
    """tensor size"""
    return [math.prod(shape) for shape in _tensors(op)]


@_fact
def sample_elements(op: Op) -> int:
    """C×H×W"""
    return math.prod(op.shape(0)[1:])


@_fact
def aligned_elements(op: Op) -> int:
    """C×H×W after alignment padding"""
    c, h, w = (*op.shape(0)[1:], 1, 1, 1)[:3]
    return min(_round_up(c, 4) * h * _round_up(w, 8), _round_up(c, 32) * h * w)


@_fact
def channels(op: Op) -> list[int]:
    """channel count"""
    return [shape[1] for shape in _tensors(op) if len(shape) > 1]


@_fact
def input_channels(op: Op) -> list[int]:
    """input channel count"""
    return list(op.shape(0)[1:2])


@_fact
def input_sides(op: Op) -> list[int]:
    """input height or width"""
    return list(op.shape(0)[2:])


@_fact
def input_area(op: Op) -> int:
    """input H×W"""
    return math.prod(op.shape(0)[2:])


@_fact
def constant_inputs(op: Op) -> int:
    """number of constant inputs"""
    return sum(item.is_constant for item in op.inputs if item)


@_fact
def mode(op: Op) -> str:
    """mode"""
    return str(op.attributes.get("mode", "constant" if op.type == "Pad" else "nearest"))


@_fact
def axis(op: Op) -> int:
    """axis"""
    return int(op.attributes.get("axis", 0)) % len(op.shape(0))


@_fact
def keepdims(op: Op) -> int:
    """keepdims"""
    return int(op.attributes.get("keepdims", 1))


@_fact
def blocksize(op: Op) -> int | None:
    """block size"""
    return op.attributes.get("blocksize")


@_fact
def kernel(op: Op) -> list[int]:
    """kernel size"""
    return list(op.attributes.get("kernel_shape") or op.shape(1)[2:])[-2:]


@_fact
def kernel_area(op: Op) -> int:
    """kernel H×W"""
    return math.prod(kernel(op))


@_fact
def kernel_volume(op: Op) -> int:
    """kernel C×H×W"""
    return math.prod(op.shape(1)[1:])


@_fact
def groups(op: Op) -> int:
    """number of groups"""
    return int(op.attributes.get("group", 1))


@_fact
def group_inputs(op: Op) -> int:
    """input channels per group"""
    return op.shape(0)[1] // groups(op)


@_fact
def group_outputs(op: Op) -> int:
    """output channels per group"""
    return op.outputs[0].shape[1] // groups(op)


@_fact
def stride(op: Op) -> list[int]:
    """stride"""
    return _spatial(op, "strides")[-2:]


@_fact
def largest_stride(op: Op) -> int:
    """largest stride"""
    return max(stride(op))


@_fact
def stride_excess(op: Op) -> int:
    """height stride minus width stride"""
    return stride(op)[0] - stride(op)[-1]


@_fact
def dilation(op: Op) -> list[int]:
    """dilation"""
    return _spatial(op, "dilations")


@_fact
def dilation_excess(op: Op) -> int:
    """height dilation minus width dilation"""
    return dilation(op)[0] - dilation(op)[-1]


@_fact
def dilation_over_stride(op: Op) -> list[int]:
    """remainder of dilation over stride"""
    return [d % s for d, s in zip(dilation(op), _spatial(op, "strides"), strict=True)]


@_fact
def input_over_dilation(op: Op) -> list[int]:
    """remainder of the input's side over the dilation"""
    return [side % d for side, d in zip(op.shape(0)[2:], dilation(op), strict=True)]


@_fact
def is_dilated(op: Op) -> bool:
    """dilated"""
    return max(dilation(op)) > 1


@_fact
def is_plain(op: Op) -> bool:
    """neither grouped nor dilated"""
    return groups(op) == 1 and not is_dilated(op)


@_fact
def padding(op: Op) -> list[int]:
    """padding"""
    return list(op.attributes.get("pads", []))


@_fact
def padding_excess(op: Op) -> list[int]:
    """padding beyond (kernel − 1) / 2"""
    return [pad - (k - 1) // 2 for pad, k in zip(padding(op), kernel(op) * 2, strict=False)]


@_fact
def output_padding(op: Op) -> list[int]:
    """output padding"""
    return list(op.attributes.get("output_padding", []))


@_fact
def feeds_shortcut(op: Op) -> bool:
    """followed by a shortcut Add"""
    return len(op.readers) == 1 and op.readers[0].type == "Add" and len(op.readers[0].features) == 2


@_fact
def is_last(op: Op) -> bool:
    """last in the model"""
    return not op.readers


@_fact
def broadcast(op: Op) -> str:
    """broadcast"""
    full = op.outputs[0].shape
    smaller = [_padded(item.shape, len(full)) for item in op.inputs if item]
    smaller = [shape for shape in smaller if shape != full]
    if not smaller:
        return "none"
    if len(smaller) == 1 and math.prod(smaller[0]) == 1:
        return "scalar"
    per_channel = len(smaller) == 1 and smaller[0][1] == full[1] and math.prod(smaller[0][2:]) == 1
    return "per channel" if per_channel else "general"


@_fact
def broadcasts_batch(op: Op) -> bool:
    """broadcast over the batch axis"""
    full = op.outputs[0].shape
    return any(_padded(item.shape, len(full))[:1] != full[:1] for item in op.features)


@_fact
def second_input_size(op: Op) -> int:
    """size of the second input"""
    return math.prod(op.shape(1))


@_fact
def rank_difference(op: Op) -> int:
    """difference between the inputs' ranks"""
    return abs(len(op.shape(0)) - len(op.shape(1)))


@_fact
def matrix_sides(op: Op) -> list[int]:
    """matrix side"""
    return [*op.shape(0)[-2:], *op.shape(1)[-2:]]


@_fact
def matrix_stack(op: Op) -> list[int]:
    """leading axis length"""
    return [*op.shape(0)[:-2], *op.shape(1)[:-2]]


@_fact
def matmul_form(op: Op) -> str:
    """form of the product"""
    left, right = op.shape(0), op.shape(1)
    is_one_matrix = math.prod(right[:-2]) == 1
    if is_one_matrix and len(left) <= 4 and op.inputs[1] and op.inputs[1].is_constant:
        return "feature × constant"
    fits = len(left) == len(right) == 4 and left[0] == 1 and is_one_matrix
    return "1×B×M×K × 1×1×K×N" if fits else "general"


@_fact
def reduced_axes(op: Op) -> str:
    """reduced axes"""
    count = len(op.shape(0))
    axes = sorted(axis % count for axis in op.setting("axes", 1) or range(count))
    return "one" if len(axes) == 1 else "H and W" if (count, axes) == (4, [2, 3]) else str(axes)


@_fact
def uneven_split(op: Op) -> list[int]:
    """remainder of the axis over a part"""
    position = axis(op)
    return [op.shape(0)[position] % max(part.shape[position], 1) for part in op.outputs]


@_fact
def changed_axes(op: Op) -> list[int]:
    """changed axis"""
    before, after = op.shape(0), op.outputs[0].shape
    lengths = zip(_padded(before, len(after)), after, strict=True)
    return [position for position, (a, b) in enumerate(lengths) if a != b]


@_fact
def changed_axis_count(op: Op) -> int:
    """number of changed axes"""
    return len(changed_axes(op))


@_fact
def upscale(op: Op) -> list[float]:
    """upscaling factor"""
    sides = zip(op.shape(0)[2:], op.outputs[0].shape[2:], strict=True)
    return [after / before for before, after in sides if after > before]


@_fact
def upscale_excess(op: Op) -> float:
    """height factor minus width factor"""
    before, after = op.shape(0), op.outputs[0].shape
    return after[-2] / before[-2] - after[-1] / before[-1] if upscale(op) else 0


@_fact
def computed_index_type(op: Op) -> str | None:
    """type of the computed indices"""
    indices = op.input(1)
    return indices.dtype if indices and not indices.is_constant else None


@_fact
def sequence_batch(op: Op) -> int:
    """batch size"""
    return op.shape(0)[0 if op.attributes.get("layout") else 1]
