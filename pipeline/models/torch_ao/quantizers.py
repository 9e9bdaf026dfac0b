"""The parameters of torch.ao's observers, fake quantizers, kernels and quantized tensors."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.models.quant_params import QuantParams, are_defaults
from pipeline.models.state import has_seen_data, is_dynamic_quantizer
from pipeline.models.torch_ao import modules

# Dynamic kernels use 7 bits, so that their sums cannot saturate. qnnpack does not need that.
_DYNAMIC_HIGH = {"qnnpack": 255}


def observer_qparams(module: Any) -> QuantParams | None:
    """The parameters of an observer or fake quantizer. None if it only marks a float tensor."""
    observer = getattr(module, "activation_post_process", module)
    qparams = QuantParams.of(module.dtype)
    if qparams.dtype == "float32":
        return None
    if qparams.low is None:
        return qparams
    ends = {"low": observer.quant_min, "high": observer.quant_max}
    qparams = dataclasses.replace(qparams, **{k: v for k, v in ends.items() if v is not None})
    if is_dynamic_quantizer(module):
        return dataclasses.replace(qparams, dynamic=True)
    axis = getattr(observer, "ch_axis", None)
    if observer is not module:
        scale, zero_point = module.scale.detach(), module.zero_point.detach()
        calibrated = has_seen_data(module) or not are_defaults(scale, zero_point)
    elif has_seen_data(module) and hasattr(module, "qscheme"):
        (scale, zero_point), calibrated = module.calculate_qparams(), True
    else:
        return dataclasses.replace(qparams, axis=axis, calibrated=False)
    parameters = {"scale": scale.cpu().clone(), "zero_point": zero_point.cpu().clone()}
    if axis is None:
        parameters = {name: tensor.reshape(()) for name, tensor in parameters.items()}
    return dataclasses.replace(qparams, axis=axis, calibrated=calibrated, **parameters)


def tensor_qparams(tensor: Tensor) -> QuantParams:
    if (scale := modules.per_tensor_scale(tensor)) is not None:
        zero_point = torch.tensor(tensor.q_zero_point())
        return QuantParams.of(tensor.dtype, scale=torch.tensor(scale), zero_point=zero_point)
    return QuantParams.of(
        tensor.dtype,
        scale=tensor.q_per_channel_scales().float(),
        zero_point=tensor.q_per_channel_zero_points(),
        axis=tensor.q_per_channel_axis(),
    )


def activation_qparams(
    dtype: torch.dtype, scale: Any, zero_point: Any, in_kernel: bool
) -> QuantParams:
    scale, zero_point = torch.tensor(float(scale)), torch.tensor(int(zero_point))
    return QuantParams.of(
        dtype,
        scale=scale,
        zero_point=zero_point,
        calibrated=not are_defaults(scale, zero_point),
        rounds_in_kernel=in_kernel,
    )


def output_qparams(module: Any) -> QuantParams | None:
    """The parameters that a converted module holds for its output, known without running it."""
    is_static = modules.is_converted(module) and not modules.is_dynamic(module)
    if not (is_static and hasattr(module, "scale") and hasattr(module, "zero_point")):
        return None
    is_stub = modules.is_stub(module)
    dtype = module.dtype if is_stub else torch.quint8
    return activation_qparams(dtype, module.scale, module.zero_point, not is_stub)


def dynamic_qparams() -> QuantParams:
    high = _DYNAMIC_HIGH.get(torch.backends.quantized.engine, 127)
    return QuantParams.of(torch.quint8, high=high, dynamic=True, rounds_in_kernel=True)


def input_qparams(module: nn.Module) -> QuantParams | None:
    """The parameters of a dynamic layer's input quantizer. With float16 weights it has none."""
    return dynamic_qparams() if modules.is_dynamic(module) and not packs_float16(module) else None


def packs_float16(module: Any) -> bool:
    holder = getattr(module, "_packed_params", module)
    holder = holder if isinstance(holder, nn.Module) else module
    return torch.float16 in (getattr(holder, "dtype", None), getattr(holder, "weight_dtype", None))
