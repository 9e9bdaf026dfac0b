"""Quicker forms of torch's quantize, dequantize and max pool, which give the same bit for bit."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pipeline.models.base import along


def quick_form(target: Any) -> Callable[..., Any]:
    """The target itself, unless there is a quicker one."""
    return _QUICK.get(str(target), target) if isinstance(target, torch._ops.OpOverload) else target


def _quantize(
    x: Tensor, scale: float, zero_point: int, low: int, high: int, dtype: torch.dtype
) -> Tensor:
    levels = (x.float() * (1.0 / scale)).round_().add_(zero_point).clamp_(low, high)
    return _cast(levels, dtype)


def _dequantize(
    x: Tensor, scale: float, zero_point: int, *_: Any, out_dtype: torch.dtype | None = None
) -> Tensor:
    return x.to(out_dtype or torch.float32, copy=True).sub_(zero_point).mul_(scale)


def _quantize_channels(
    x: Tensor, scale: Tensor, zero_point: Tensor, axis: int, low: int, high: int, dtype: torch.dtype
) -> Tensor:
    steps = (x.float() * along(1.0 / scale, x, axis)).round_()
    steps = steps.add_(along(zero_point, x, axis).to(steps.dtype))
    return _cast(steps.clamp_(low, high), dtype)


def _dequantize_channels(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    axis: int,
    *_: Any,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    if zero_point is not None and zero_point.any():
        x = x - along(zero_point, x, axis)
    return x.to(scale.dtype, copy=True).mul_(along(scale, x, axis)).to(out_dtype or torch.float32)


def _cast(levels: Tensor, dtype: torch.dtype) -> Tensor:
    """torch casts floats to bytes one by one, and to int32 several at a time."""
    return (levels.int() if dtype in (torch.uint8, torch.int8) else levels).to(dtype)


def _max_pool(x: Tensor, *arguments: Any) -> Tensor:
    """Only with the channels last is torch's kernel vectorised, which pays for two copies."""
    if not (x.ndim == 4 and x.is_cpu and x.is_contiguous()):
        return torch.max_pool2d(x, *arguments)
    pooled = torch.max_pool2d(x.contiguous(memory_format=torch.channels_last), *arguments)
    return pooled.contiguous()


_QUICK: dict[str, Callable[..., Any]] = {
    "aten.max_pool2d.default": _max_pool,
    "quantized_decomposed.quantize_per_tensor.default": _quantize,
    "quantized_decomposed.dequantize_per_tensor.default": _dequantize,
    "quantized_decomposed.quantize_per_channel.default": _quantize_channels,
    "quantized_decomposed.dequantize_per_channel.default": _dequantize_channels,
}
