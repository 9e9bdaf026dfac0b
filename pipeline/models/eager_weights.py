"""An eager module's stored tensors, as its layers use them."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.models.base import Weight, along
from pipeline.models.eager_watch import class_name, watched_modules
from pipeline.models.flow import Kind
from pipeline.models.naming import ROLES
from pipeline.models.patterns import fold_batch_norm
from pipeline.models.state import fake_quantizer_scale


def module_weights(root: nn.Module) -> dict[str, Weight]:
    found: dict[str, Weight] = {}
    for path, module in [("", root), *watched_modules(root)]:
        if path and _holds_batch_norm(root.get_submodule(path.rpartition(".")[0])):
            continue
        owner = _layer_path(root, path)
        for name, weight in _own_weights(module).items():
            found[f"{owner}.{name}" if owner else name] = weight
    return found


def _layer_path(root: nn.Module, path: str) -> str:
    """`fuse_modules` moves a layer to index 0 of a fused container that takes the layer's name."""
    parent, _, name = path.rpartition(".")
    fused = name == "0" and class_name(root.get_submodule(parent)).startswith("torch.ao.nn.")
    return parent if fused else path


def _own_weights(module: nn.Module) -> dict[str, Weight]:
    tensors: dict[str, Tensor] = dict(module.named_parameters(recurse=False))
    found = {name: Weight(tensor.detach().cpu()) for name, tensor in tensors.items()}
    for name, buffer in module.named_buffers(recurse=False):
        if buffer.is_floating_point():
            found[name] = Weight(buffer.cpu(), is_buffer=True)
    computed = getattr(module, "weight", None)  # by pruning or a parametrization
    if "weight" not in found and isinstance(computed, Tensor) and computed.is_floating_point():
        found["weight"] = Weight(computed.detach().cpu(), is_buffer=True)
    if _holds_batch_norm(module):
        found.update(_with_batch_norm_folded(module))
    quantizer = getattr(module, "weight_fake_quant", None)
    scale = fake_quantizer_scale(quantizer)
    if scale is not None and quantizer and "weight" in tensors:
        values = quantizer(found["weight"].values.to(scale.device)).cpu()
        found["weight"] = Weight(values, along(scale.cpu(), values, max(quantizer.ch_axis, 0)))
    if inspect.ismethod(getattr(module, "weight", None)):
        found.update(_packed_weights(module))
    return found


def _holds_batch_norm(module: nn.Module) -> bool:
    """torch.ao's QAT conv keeps its BatchNorm inside, and rounds the folded weight."""
    return hasattr(module, "weight_fake_quant") and hasattr(module, "bn")


def _with_batch_norm_folded(module: Any) -> dict[str, Weight]:
    norm = {
        role: tensor
        for role, name in ROLES.items()
        if (tensor := getattr(module.bn, name)) is not None
    }
    weight, bias, _ = fold_batch_norm(Kind.CONV, module.weight, module.bias, norm, module.bn.eps)
    return {"weight": Weight(weight.cpu()), "bias": Weight(bias.cpu())}


def _packed_weights(module: Any) -> dict[str, Weight]:
    packed = module.weight()
    if not packed.is_quantized:
        found = {"weight": Weight(packed)}
    elif packed.qscheme() == torch.per_tensor_affine:
        found = {"weight": Weight(packed.dequantize(), torch.tensor(packed.q_scale()))}
    else:
        scale = along(packed.q_per_channel_scales(), packed, packed.q_per_channel_axis())
        found = {"weight": Weight(packed.dequantize(), scale)}
    bias = module.bias() if inspect.ismethod(getattr(module, "bias", None)) else None
    return found if bias is None else {**found, "bias": Weight(bias.detach())}
