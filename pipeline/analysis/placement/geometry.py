"""Computes the facts of an operator that take more than a line, or that other facts use."""

from __future__ import annotations

import itertools
from math import prod

from pipeline.analysis.placement.ops import Op, Operand, Shape, bits_of

_DEEP_VOLUME = 4096  # a 3D conv's rows are aligned when its D×C is above this
# For each rank of a MatMul's first input, the ranks of the constant that Bernoulli2 allows.
_MATRIX_RANKS = {1: (2, 3, 4), 2: (1, 2, 4), 3: (1, 2, 3), 4: (1, 2, 3, 4)}


def integer_bits(operand: Operand) -> int | None:
    """The bit width of a quantized tensor. None for floats and for wider integers, such as
    indices."""
    bits = bits_of(operand.precision)
    return bits if "int" in operand.precision and bits <= 16 else None


def computed_inputs(op: Op) -> list[int]:
    return [n for n, it in enumerate(op.inputs) if it and (not it.is_constant or it.unfolded_by)]


def aligned_elements(op: Op) -> int:
    c, h, w = (*op.shape(0)[1:], 1, 1, 1)[:3]
    return min(_round_up(c, 4) * h * _round_up(w, 8), _round_up(c, 32) * h * w)


def aligned_volume(op: Op) -> int | None:
    _, c, d, h, w = op.shape(0)
    return c * d * h * _round_up(w, 256) if c * d > _DEEP_VOLUME else None


def window(op: Op) -> list[int]:
    return list(op.attributes.get("kernel_shape") or op.shape(1)[2:])


def strides(op: Op) -> list[int]:
    return list(op.attributes.get("strides") or [1] * (len(op.shape(0)) - 2))


def dilations(op: Op) -> list[int]:
    return list(op.attributes.get("dilations") or [1] * (len(op.shape(0)) - 2))


def groups(op: Op) -> int:
    return int(op.attributes.get("group", 1))


def padding(op: Op) -> list[int]:
    """The pads of each side. With `auto_pad` or `output_shape`, an odd remainder goes at the
    end."""
    if op.type == "Pad":
        return list(op.setting("pads", 1) or [])
    if "SAME" not in str(op.attributes.get("auto_pad")) and "output_shape" not in op.attributes:
        return list(op.attributes.get("pads", []))
    wide, narrow = op.shape(0)[2:], op.result[2:]
    if op.type == "ConvTranspose":
        wide, narrow = narrow, wide
    extra = op.attributes.get("output_padding") or [0] * len(wide)
    axes = zip(wide, narrow, strides(op), window(op), dilations(op), extra, strict=True)
    totals = [max((n - 1) * s + (k - 1) * d + 1 + e - w, 0) for w, n, s, k, d, e in axes]
    return [total // 2 for total in totals] + [total - total // 2 for total in totals]


def padding_excess(op: Op) -> list[int]:
    return [pad - (k - 1) // 2 for pad, k in zip(padding(op), window(op)[-2:] * 2, strict=False)]


def padding_over_strides(op: Op) -> list[int]:
    allowed = [(k - s % 2) // s for k, s in zip(window(op)[-2:], strides(op)[-2:], strict=True)]
    return [pad - most for pad, most in zip(padding(op), allowed * 2, strict=False)]


def strided_kernel_volume(op: Op) -> int:
    """The number of a transposed conv's weights that contribute to one output value."""
    axes = zip(window(op), strides(op), padding(op) or itertools.repeat(0), strict=False)
    return prod((k - 1 + pad % s) // s + 1 for k, s, pad in axes) * op.shape(0)[1] // groups(op)


def axis(op: Op) -> int:
    return int(op.attributes.get("axis", 0)) % len(op.shape(0))


def reduced(op: Op) -> list[int]:
    count = len(op.shape(0))
    return sorted(axis % count for axis in op.setting("axes", 1) or range(count))


def reduced_axes(op: Op) -> str:
    axes = reduced(op)
    is_sides = (len(op.shape(0)), axes) == (4, [2, 3])
    return "one" if len(axes) == 1 else "H and W" if is_sides else str(axes)


def changed_axes(op: Op) -> list[int]:
    lengths = zip(_padded(op.shape(0), len(op.result)), op.result, strict=True)
    return [position for position, (a, b) in enumerate(lengths) if a != b]


def upscale(op: Op) -> list[float]:
    sides = zip(op.shape(0)[2:], op.result[2:], strict=True)
    return [after / before for before, after in sides if after > before]


def upscale_excess(op: Op) -> float:
    before, after = op.shape(0), op.result
    return after[-2] / before[-2] - after[-1] / before[-1] if upscale(op) else 0


def broadcast_shapes(op: Op) -> list[Shape]:
    """The shapes of the inputs that are smaller than the output, padded to the output's rank."""
    shapes = (_padded(item.shape, len(op.result)) for item in op.given)
    return [shape for shape in shapes if shape != op.result]


def broadcast(op: Op) -> str:
    smaller = broadcast_shapes(op)
    if len(smaller) != 1:
        return "general" if smaller else "none"
    if prod(smaller[0]) == 1:
        return "scalar"
    is_per_channel = smaller[0][1] == op.result[1] and prod(smaller[0][2:]) == 1
    return "per channel" if is_per_channel else "general"


def broadcasts_batch(op: Op) -> bool:
    return any(_padded(item.shape, len(op.result))[:1] != op.result[:1] for item in op.features)


def merged_rank(op: Op) -> int:
    stretched = [False] * len(op.result)
    for item in (item for item in op.given if prod(item.shape) > 1):
        # A constant is the same for every sample, which does not count as a batch broadcast.
        for axis in range(item.is_constant, len(op.result)):
            stretched[axis] |= _padded(item.shape, len(op.result))[axis] != op.result[axis]
    return sum(len(list(run)) if is_on else 1 for is_on, run in itertools.groupby(stretched))


def broadcast_rank(op: Op) -> int:
    """The rank after dropping axes of length 1, and merging neighbouring axes along which the same
    inputs are broadcast."""
    axes = zip(*(_padded(item.shape, len(op.result)) for item in op.given), strict=True)
    return len(list(itertools.groupby([n == 1 for n in own] for own in axes if max(own) > 1)))


def matmul_broadcast(op: Op) -> str:
    rank = max(len(op.shape(0)), len(op.shape(1)))
    leading = zip(_padded(op.shape(0), rank)[:-2], _padded(op.shape(1), rank)[:-2], strict=True)
    pairs = [(left, right) for left, right in leading if max(left, right) > 1]
    if all(left == right for left, right in pairs):
        return "none"
    if all(left == 1 for left, _ in pairs):
        return "all of the first input"
    stretched = [right == 1 for _, right in pairs]
    is_tail = stretched == sorted(stretched) and all(left > 1 for left, _ in pairs)
    return "the last axes of the second input" if is_tail else "mixed"


def matmul_form(op: Op) -> str:
    left, right, computed = op.shape(0), op.shape(1), computed_inputs(op)
    if prod(right[:-2]) > 1:
        return "general"
    is_stack = len(left) == 3 or (len(left) == 4 and left[1] > 1)
    ranks = _MATRIX_RANKS.get(len(left), ()) if prod(left[:-2]) == 1 else (2,) * is_stack
    if computed == [0] and len(right) in ranks:
        return "feature × constant"
    fits = len(left) == len(right) == 4 and left[0] == 1 and (0 in computed or left[1] > 1)
    return "1×B×M×K × 1×1×K×N" if fits else "general"


def dense_input(op: Op) -> Shape:
    """The C, H and W of a Gemm's input before it was flattened."""
    source = _flattened_map(op.writers[0]) if len(op.writers) == 1 else None
    return source[1:] if source else (op.shape(0)[0 if op.attributes.get("transA") else 1], 1, 1)


def dense_map(op: Op) -> str:
    side = max(dense_input(op)[1:])
    return "1×1" if side == 1 else "up to 7×7" if side <= 7 else "over 7×7"


def flattens_for_gemm(op: Op) -> bool:
    reader = op.sole_reader
    return bool(reader and reader.type == "Gemm" and reader.is_accelerated and _flattened_map(op))


def feeds_shortcut(op: Op) -> bool:
    adder = op.after("BatchNormalization").sole_reader
    if adder is None or adder.type != "Add" or len(adder.features) != 2:
        return False
    return adder.shape(0) == adder.shape(1)


def ends_subgraph(op: Op) -> bool:
    return not any(reader.is_accelerated for reader in op.after("BatchNormalization").readers)


def requantizes(op: Op) -> bool:
    own = op.outputs[0].params
    given = (item.params for item in op.features)
    return not all(it.is_same(own) if it and own else it is own for it in given)


def _flattened_map(op: Op) -> Shape | None:
    """The N×C×H×W input of an operator that does nothing but flatten each sample."""
    operand = op.input(0) if op.type in ("Flatten", "Reshape") else None
    source = operand.known_shape if operand else None
    if source is None or len(source) != 4:
        return None
    return source if op.outputs[0].known_shape == (source[0], prod(source[1:])) else None


def _padded(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def _round_up(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple
