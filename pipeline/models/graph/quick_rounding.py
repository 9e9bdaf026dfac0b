"""torch's quantize and dequantize of activations, bit for bit, without their temporary tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def quick_form(target: Any) -> Callable[..., Any]:
    """The target itself, unless there is a quicker one."""
    return _QUICK.get(str(target), target) if isinstance(target, torch._ops.OpOverload) else target


def _quantize(
    x: Tensor, scale: float, zero_point: int, low: int, high: int, dtype: torch.dtype
) -> Tensor:
    return (x.float() * (1.0 / scale)).round_().add_(zero_point).clamp_(low, high).to(dtype)


def _dequantize(
    x: Tensor, scale: float, zero_point: int, *_: Any, out_dtype: torch.dtype | None = None
) -> Tensor:
    return x.to(out_dtype or torch.float32, copy=True).sub_(zero_point).mul_(scale)


_QUICK: dict[str, Callable[..., Any]] = {
    "quantized_decomposed.quantize_per_tensor.default": _quantize,
    "quantized_decomposed.dequantize_per_tensor.default": _dequantize,
}
