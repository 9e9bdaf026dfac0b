"""The weights of torch.ao's fused, QAT and converted layers, under the float layer's names."""

from __future__ import annotations

import dataclasses
import inspect
import re
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.models.base import Weight
from pipeline.models.layer_graph import Kind
from pipeline.models.naming import ROLES
from pipeline.models.patterns import fold_batch_norm
from pipeline.models.quant_params import QuantParams
from pipeline.models.state import fake_quantizer_scale
from pipeline.models.torch_ao import modules
from pipeline.models.torch_ao.quantizers import observer_qparams, packs_float16, tensor_qparams

_QPARAM_BYTES = 8  # the kernels hold a float32 scale and an int32 zero point
_QPARAM_BUFFERS = ("scale", "zero_point", "weight_scale", "weight_zero_point", "weight_axis")
_GATES = re.compile(r"layers\.(\d+)\.layer_(fw|bw)\.cell\.([ih])gates\.(weight|bias)")


def layer_weights(module: nn.Module, plain: dict[str, Weight]) -> dict[str, Weight]:
    """A torch.ao layer's weights. `plain` holds the parameters and buffers of its first layer."""
    layer = modules.first_layer(module)
    found = {name: item for name, item in plain.items() if name not in _QPARAM_BUFFERS}
    if (norm := modules.inner_batch_norm(module)) is not None:
        found.update(_folded(layer, norm))
    if hasattr(layer, "weight_fake_quant") and "weight" in found:
        found["weight"] = fake_quantized(found["weight"].values, layer.weight_fake_quant)
    elif modules.is_reference(layer) and hasattr(layer, "get_quantized_weight"):
        quantized = layer.get_quantized_weight()
        found["weight"] = Weight.rounded(quantized.dequantize(), tensor_qparams(quantized))
    elif modules.is_converted(layer):
        half = packs_float16(layer)
        found.update({name: packed(t, half, name) for name, t in _unpacked(layer).items()})
    return found


def fake_quantized(values: Tensor, quantizer: nn.Module) -> Weight:
    """Applies a weight's quantizer. Call it inside `frozen`, as a new quantizer observes first."""
    device = next((buffer.device for buffer in quantizer.buffers()), values.device)
    rounded = quantizer(values.to(device))
    qparams = observer_qparams(quantizer)
    if qparams is None or fake_quantizer_scale(quantizer) is None:
        return Weight(values, qparams=qparams)
    return Weight.rounded(rounded, qparams)


def packed(tensor: Tensor, half: bool, name: str) -> Weight:
    """A weight from a tensor that was unpacked from a kernel. float16 comes out as float32."""
    if tensor.is_quantized:
        qparams = tensor_qparams(tensor)
        assert qparams.scale is not None and qparams.low is not None and qparams.high is not None
        bits = (qparams.high - qparams.low).bit_length()
        size = tensor.numel() * bits // 8 + qparams.scale.numel() * _QPARAM_BYTES
        return Weight.rounded(tensor.dequantize(), qparams, size)
    if half and name.startswith("weight"):
        return Weight.rounded(tensor, QuantParams.of(torch.float16), 2 * tensor.numel())
    return Weight(tensor.detach(), packed_bytes=tensor.numel() * tensor.element_size())


def packed_pair(parameters: Any) -> dict[str, Weight]:
    """The weight and bias in the packed object that an FX graph holds for a conv or linear."""
    if parameters._has_method("unpack"):
        weight, bias = parameters.unpack()
    else:
        weight, bias = parameters.__getstate__()[0]
    tensors = {"weight": weight, "bias": bias}
    return {name: packed(t, True, name) for name, t in tensors.items() if t is not None}


def _folded(layer: Any, norm: nn.BatchNorm2d) -> dict[str, Weight]:
    """Folds the BatchNorm that a layer fused for QAT still holds, since QAT quantizes that
    result."""
    given = {role: t for role, name in ROLES.items() if (t := getattr(norm, name)) is not None}
    weight, bias, _ = fold_batch_norm(Kind.CONV, layer.weight, layer.bias, given, norm.eps)
    return {"weight": Weight(weight.cpu()), "bias": Weight(bias.cpu())}


def _unpacked(layer: Any) -> dict[str, Tensor]:
    if hasattr(layer, "_weight_bias"):
        both = layer._weight_bias()
        is_recurrent = isinstance(both, dict)
        found = (
            both["weight"] | both["bias"] if is_recurrent else {"weight": both[0], "bias": both[1]}
        )
        return {name: tensor for name, tensor in found.items() if tensor is not None}
    weight = getattr(layer, "weight", None)
    if inspect.ismethod(weight):  # an embedding
        return {"weight": weight()}
    return {"weight": weight} if isinstance(weight, Tensor) and weight.is_quantized else {}


def is_rebuilt(module: nn.Module) -> bool:
    """Whether it is attention or an LSTM, which static quantization rebuilds out of Linears."""
    is_static = ".quantizable." in modules.ao_class(
        module
    ) or ".nn.quantized.modules." in modules.ao_class(module)
    return is_static and modules.ao_name(module) in ("LSTM", "MultiheadAttention")


def float_names(module: nn.Module, found: dict[str, Weight]) -> dict[str, Weight]:
    """Renames a rebuilt module's tensors to the float module's names. All names are relative."""
    if modules.ao_name(module) == "LSTM":
        return {_GATES.sub(_gate_name, name): item for name, item in found.items()}
    # It inherits projection weights that it never uses, and that were never loaded.
    named = {name: item for name, item in found.items() if not re.match(r"(in|[qkv])_proj_", name)}
    for role in ("weight", "bias"):
        parts = [named.pop(key) for key in (f"linear_{x}.{role}" for x in "QKV") if key in named]
        if role == "weight" and not module._qkv_same_embed_dim:
            named.update({f"{x}_proj_weight": part for x, part in zip("qkv", parts, strict=True)})
        elif parts:
            named[f"in_proj_{role}"] = _stacked(parts)
    return named


def _gate_name(match: re.Match[str]) -> str:
    layer, direction, side, role = match.groups()
    return f"{role}_{side}h_l{layer}" + ("_reverse" if direction == "bw" else "")


def _stacked(parts: list[Weight]) -> Weight:
    values = torch.cat([part.values for part in parts])
    size, qparams = sum(part.packed_bytes for part in parts), parts[0].qparams
    if qparams is None or any(part.scale is None for part in parts):
        return Weight(values, packed_bytes=size)
    rows = {
        field: torch.cat([getattr(p.qparams, field).expand(len(p.values)) for p in parts])
        for field in ("scale", "zero_point")
    }
    qparams = dataclasses.replace(
        qparams, axis=0, scale=rows["scale"], zero_point=rows["zero_point"]
    )
    return Weight.rounded(values, qparams, size)
