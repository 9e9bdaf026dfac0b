"""Reads what torchao's `quantize_` leaves in a module: tensor subclasses and fake quantizers.

They are recognised by their attributes, so that other models do not pay for importing torchao.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pipeline.core.errors import InputError, describe
from pipeline.models.base import Weight
from pipeline.models.deferred import Deferred
from pipeline.models.quant_params import QuantParams
from pipeline.models.state import is_dynamic_quantizer


def is_quantized(tensor: Tensor) -> bool:
    return any(base.__module__.startswith("torchao.") for base in type(tensor).__mro__)


def stored_bytes(tensor: Tensor) -> int:
    """The real storage size. A tensor subclass reports the float type that it stands for."""
    if hasattr(tensor, "__tensor_flatten__"):
        return sum(stored_bytes(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
    return tensor.numel() * tensor.element_size()


def unpack(tensor: Any) -> Weight:
    # torchao 0.17 wraps the weight of a layer that quantizes its input, and keeps scales in a
    # layout.
    tensor = getattr(tensor, "original_weight_tensor", tensor)
    holder = getattr(tensor, "tensor_impl", tensor)
    values = Deferred.of(tensor.shape, tensor.dtype, lambda: _dequantized(tensor).detach().cpu())
    dtype = getattr(tensor, "target_dtype", None) or _storage_type(tensor)
    scale, zero_point = getattr(holder, "scale", None), getattr(holder, "zero_point", None)
    if hasattr(tensor, "scale_and_zero"):  # (groups, rows, 2), with the offset as a float
        scale = tensor.scale_and_zero[..., 0].T
    return _with_blocks(values, QuantParams.of(dtype), scale, zero_point)


def input_qparams(weight: Any) -> QuantParams | None:
    """The parameters with which a layer that has this weight quantizes its input, if it does."""
    settings = (
        "act_quant_kwargs",
        "activation_quantization",
        "act_mapping_type",
        "input_quant_func",
    )
    given = (getattr(weight, name, None) for name in settings)
    setting = next((item for item in given if item is not None), None)
    if setting is None or not is_quantized(weight):
        return None
    qparams = QuantParams.of(getattr(setting, "float8_dtype", torch.int8))
    scale = getattr(weight, "act_quant_scale", None)
    if scale is None:
        return dataclasses.replace(qparams, dynamic=True, rounds_in_kernel=True)
    zero_point = getattr(weight, "act_quant_zero_point", None)
    zero_point = torch.zeros_like(scale, dtype=torch.long) if zero_point is None else zero_point
    return dataclasses.replace(
        qparams, scale=scale.detach().cpu().squeeze(), zero_point=zero_point.cpu().squeeze()
    )


def fake_quantizer_qparams(quantizer: Any) -> QuantParams:
    """The parameters of a QAT fake quantizer. By default it computes its scales on each call."""
    dtype: Any = getattr(quantizer.config, "dtype", "int4")
    return QuantParams.of(dtype, dynamic=is_dynamic_quantizer(quantizer))


def fake_quantized(weight: Tensor, quantizer: Any) -> Weight:
    """Applies a weight's quantizer. Call it inside `frozen`, as the quantizer stores its scales."""
    values = quantizer(weight).detach().cpu()
    if not quantizer.enabled:
        return Weight(values)
    qparams = dataclasses.replace(fake_quantizer_qparams(quantizer), dynamic=False)
    scale, zero_point = (getattr(quantizer, name, None) for name in ("scale", "zero_point"))
    return _with_blocks(values, qparams, scale, zero_point)


def _with_blocks(
    values: Tensor | Deferred, qparams: QuantParams, scale: Tensor | None, zero_point: Tensor | None
) -> Weight:
    """A weight with scales for the whole tensor, for each row, or for each group within a row."""
    if scale is None or (scale.numel() > 1 and scale.shape[0] != values.shape[0]):
        return Weight(values, qparams=qparams)
    scale = scale.detach().float().cpu()
    is_grouped = scale.numel() > values.shape[0]
    shape = scale.shape if is_grouped else (-1,) if scale.numel() > 1 else ()
    zero_point = None if zero_point is None else zero_point.detach().cpu().reshape(shape)
    axis = 0 if shape else None
    qparams = dataclasses.replace(
        qparams, scale=scale.reshape(shape), zero_point=zero_point, axis=axis
    )
    if is_grouped and scale.ndim == len(values.shape) and scale.shape[2:] == values.shape[2:]:
        qparams = dataclasses.replace(qparams, axis=1, block_size=values.shape[1] // scale.shape[1])
    elif is_grouped:
        return Weight(values, qparams=qparams)
    # A float8 type has no single step size.
    return (
        Weight.rounded(values, qparams) if qparams.is_integer else Weight(values, qparams=qparams)
    )


def _storage_type(tensor: Any) -> torch.dtype | str:
    if type(tensor).__name__.startswith("Int4"):  # two to a byte
        return "uint4" if hasattr(tensor, "scale_and_zero") else "int4"
    inner = getattr(tensor, tensor.__tensor_flatten__()[0][0])
    return _storage_type(inner) if hasattr(inner, "__tensor_flatten__") else inner.dtype


def _dequantized(tensor: Any) -> Tensor:
    try:
        return tensor.dequantize()
    except NotImplementedError as error:
        if tensor.ndim != 2:
            raise InputError(f"cannot read a {type(tensor).__name__}: {describe(error)}") from error
    # Only the kernel can read this layout, so multiply by the identity to get the weight back.
    identity = torch.eye(tensor.shape[1], dtype=tensor.dtype, device=tensor.device)
    return functional.linear(identity, tensor).T
