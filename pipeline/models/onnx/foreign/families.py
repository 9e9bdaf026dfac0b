"""One vocabulary for ONNX operators, torch functions and module classes."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

from pipeline.models.layer_graph import Kind, Member
from pipeline.models.onnx import ops
from pipeline.models.onnx.quant_params import constant
from pipeline.models.onnx.units import Unit, is_stored

ATTENTION = "scaled_dot_product_attention"

_MOVES = """
    Cast CastLike Dropout Expand Flatten Identity Pad Reshape Slice Split Squeeze Transpose
    Unsqueeze
"""
_KINDS = {
    **dict.fromkeys(_MOVES.split(), Kind.MOVE),
    "Conv": Kind.CONV,
    "ConvTranspose": Kind.CONV_TRANSPOSE,
    "Gemm": Kind.LINEAR,
    "BatchNormalization": Kind.BATCH_NORM,
    "Add": Kind.ADD,
    "Relu": Kind.RELU,
}
_FUNCTIONS = {
    "Gemm": "linear",
    "MatMul": "matmul",
    "Concat": "cat",
    "Clip": "clamp",
    "AveragePool": "avg_pool",
    "GlobalAveragePool": "adaptive_avg_pool",
    "ReduceMean": "mean",
    "ReduceSum": "sum",
    "Resize": "interpolate",
    **{f"{name}Normalization": f"{name.lower()}_norm" for name in ("Batch", "Layer", "Instance")},
}
_SAME_FAMILY = {
    "matmul": "linear gemm bmm mm addmm nondynamicallyquantizablelinear",
    "conv": "convolution fusedconv",
    "clip": "clamp hardtanh relu6",
    "mean": "reducemean adaptiveavgpool globalaveragepool avgpool averagepool",
    "maxpool": "maxpoolwithindices",
    "cat": "concat",
    "where": "maskedfill",
    "gt": "greater",
    "ge": "greaterorequal",
    "lt": "less",
    "le": "lessorequal",
    "eq": "equal",
    "gelu": "geluactivation gelutanh",
    "sum": "reducesum",
    "batchnorm": "batchnormalization",
    "layernorm": "layernormalization",
    "embedding": "gather",
    "resize": "interpolate upsample upsamplenearest upsamplebilinear",
}
_FAMILIES = {name: head for head, names in _SAME_FAMILY.items() for name in names.split()}


@cache
def family(name: str) -> str:
    """One name for operations that do the same job, such as `Conv2d`, `conv1d` and `Conv`."""
    plain = re.sub(r"[123]d|_", "", name.lower())
    return _FAMILIES.get(plain, plain)


def family_of(member: Member) -> str:
    return "matmul" if member.kind is Kind.LINEAR else family(member.type)


def function_of(unit: Unit) -> str:
    """The torch function that most likely gave this operator."""
    return _FUNCTIONS.get(unit.op) or re.sub(r"(?<=[a-z])(?=[A-Z])", "_", unit.op).lower()


def kind_of(unit: Unit) -> Kind:
    if unit.op == "Clip":
        bounds = [constant(ops.input_of(unit.main, position)) for position in (1, 2)]
        is_relu6 = [None if bound is None else bound.item() for bound in bounds] == [0, 6]
        return Kind.RELU6 if is_relu6 else Kind.OTHER
    if unit.op == "MatMul":
        return Kind.LINEAR if is_stored(unit.weight.value) else Kind.OTHER
    if unit.op == "Gather" and constant(unit.weight.value) is not None:
        return Kind.MOVE
    return _KINDS.get(unit.op, Kind.OTHER)


def is_serial(name: str) -> bool:
    """Whether a name is only a position, as in `Conv_7`. One added node shifts all such names."""
    return re.fullmatch(r"[A-Za-z]*_*\d+", name) is not None


def depths(vertices: Iterable[Any], counts: Callable[[Any], bool]) -> dict[Any, int]:
    """For each vertex, in execution order, the most counted vertices on any path that leads to
    it."""
    found: dict[Any, int] = {}
    for vertex in vertices:
        before = (found.get(writer, 0) for writer in vertex.writers)
        found[vertex] = max(before, default=0) + counts(vertex)
    return found
