"""Static quantization rebuilds attention and LSTMs out of Linears. This restores their names."""

from __future__ import annotations

import dataclasses
import re

import torch
from torch import nn

from pipeline.models.base import Weight
from pipeline.models.torch_ao.modules import ao_class, ao_name

_GATES = re.compile(r"layers\.(\d+)\.layer_(fw|bw)\.cell\.([ih])gates\.(weight|bias)")


def is_rebuilt(module: nn.Module) -> bool:
    is_static = ".quantizable." in ao_class(module) or ".nn.quantized.modules." in ao_class(module)
    return is_static and ao_name(module) in ("LSTM", "MultiheadAttention")


def float_names(module: nn.Module, found: dict[str, Weight]) -> dict[str, Weight]:
    """`found` holds the tensors of the module and of its parts, by names relative to it."""
    if ao_name(module) == "LSTM":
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
