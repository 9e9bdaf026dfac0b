"""The multiply-accumulates (MACs) of an ONNX operator, from its shapes.

Only convolutions and matrix products count: biases, norms and activations have none. One MAC is
two FLOPs.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

Shape = Sequence[int]

_RECURRENT = ("LSTM", "GRU", "RNN")
OPS_WITH_MACS = ("Conv", "ConvTranspose", "Gemm", "MatMul", *_RECURRENT, "Einsum", "Attention")


class UncountableError(Exception):
    """The message says why the MACs cannot be counted."""


def count_macs(
    op_type: str,
    inputs: Sequence[Shape | None],
    output: Shape | None,
    attributes: Mapping[str, Any] | None = None,
) -> int:
    """Counts MACs from the float operator's type and input shapes (see `ops.plain_op`).

    An unknown shape is None. Only Einsum needs its attributes.
    """
    if op_type not in OPS_WITH_MACS:
        return 0

    def known(shape: Shape | None) -> Shape:
        if shape is None:
            raise UncountableError(f"a shape of {op_type} is only known at run time")
        return shape

    def size(position: int) -> int:
        return math.prod(known(inputs[position]))

    if op_type == "Conv":
        return math.prod(known(output)) * math.prod(known(inputs[1])[1:])
    if op_type == "ConvTranspose":  # each input value meets the kernels of its group once
        return size(0) * math.prod(known(inputs[1])[1:])
    if op_type == "Gemm":
        return size(0) * known(output)[-1]
    if op_type == "MatMul":
        return math.prod(known(output)) * known(inputs[0])[-1]
    if op_type in _RECURRENT:  # each step of each sample meets both weights, in every direction
        return math.prod(known(inputs[0])[:2]) * (size(1) + size(2))
    if op_type == "Attention":  # queries × keys, then scores × values
        if any(shape is not None for shape in inputs[4:6]):
            raise UncountableError("Attention also reads past keys and values")
        return (size(0) + math.prod(known(output))) * known(inputs[1])[-2]
    return _einsum((attributes or {}).get("equation"), [known(shape) for shape in inputs])


def _einsum(equation: str | None, shapes: list[Shape]) -> int:
    if len(shapes) == 1:
        return 0
    if equation is None or len(shapes) > 2:
        raise UncountableError("the cost of this Einsum depends on how it is evaluated")
    terms = equation.replace(" ", "").partition("->")[0].split(",")
    lengths: dict[str | int, int] = {}
    for term, shape in zip(terms, shapes, strict=True):
        before, _, after = term.partition("...")
        unnamed = range(len(before) + len(after) - len(shape), 0)  # aligned at their end
        labels: list[str | int] = [*before, *unnamed, *after]
        for label, length in zip(labels, shape, strict=True):
            lengths[label] = max(lengths.get(label, 0), length)
    return math.prod(lengths.values())
