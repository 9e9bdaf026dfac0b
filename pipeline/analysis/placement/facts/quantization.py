"""Facts of how an operator is quantized. Only a provider's targets know them."""

from __future__ import annotations

from pipeline.analysis.placement.facts.registry import fact
from pipeline.analysis.placement.ops import Op, QuantParams


def _of_weight(op: Op) -> QuantParams | None:
    weight = op.input(1)
    return weight.params if weight and weight.is_constant else None


@fact
def is_quantized(op: Op) -> bool:
    """quantized"""
    return any(item.params for item in (*op.inputs, *op.outputs) if item)


@fact
def quantized_type(op: Op) -> list[str]:
    """type of a quantized activation"""
    return [item.params.dtype for item in op.tensors if item.params]


@fact
def activation_scales(op: Op) -> list[int]:
    """number of an activation's scales"""
    return [len(item.params.scales) for item in op.tensors if item.params]


@fact
def has_quantized_output(op: Op) -> bool:
    """a quantized output"""
    return op.outputs[0].params is not None


@fact
def output_scale(op: Op) -> list[float]:
    """scale of the output"""
    params = op.outputs[0].params
    return list(params.scales) if params else []


@fact
def output_zero_point(op: Op) -> list[int]:
    """zero point of the output"""
    params = op.outputs[0].params
    return list(params.zero_points) if params else []


@fact
def requantizes(op: Op) -> bool:
    """another scale or zero point for the output than for the input"""
    return any(item.params != op.outputs[0].params for item in op.features)


@fact
def quantized_weight_type(op: Op) -> str | None:
    """type of the quantized weights"""
    params = _of_weight(op)
    return params.dtype if params else None


@fact
def weight_scales(op: Op) -> int | None:
    """number of the weights' scales"""
    params = _of_weight(op)
    return len(params.scales) if params else None


@fact
def weight_zero_point(op: Op) -> list[int]:
    """zero point of the weights"""
    params = _of_weight(op)
    return list(params.zero_points) if params else []
