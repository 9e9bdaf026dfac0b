"""The values to which a model rounds a tensor, and a weight together with them."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pipeline.models.base import Weight, along
from pipeline.models.quantizers import Part, Quantizer

_PLAIN_NAMES = {"quint4x2": "uint4", "quint2x4": "uint2"}


@dataclass(frozen=True, eq=False)
class QuantParams:
    """The fields of a Quantizer that do not depend on where it sits."""

    dtype: str
    low: int | None
    high: int | None
    scale: Tensor | None = None
    zero_point: Tensor | None = None
    axis: int | None = None
    dynamic: bool = False
    calibrated: bool = True
    rounds_in_kernel: bool = False

    @classmethod
    def of(cls, dtype: torch.dtype | str, **fields: Any) -> QuantParams:
        """The whole range of a type, unless `fields` narrow it."""
        name = str(dtype).removeprefix("torch.")
        name = _PLAIN_NAMES.get(name, name.removeprefix("q"))
        ends: dict[str, Any] = {"low": None, "high": None}
        if "int" in name:
            levels = 2 ** int(name.rpartition("int")[2])
            low = 0 if name.startswith("u") else -levels // 2
            ends = {"low": low, "high": low + levels - 1}
        return cls(name, **(ends | fields))

    def placed(self, name: str, layer: str, part: Part, **place: Any) -> Quantizer:
        own = {item.name: getattr(self, item.name) for item in dataclasses.fields(self)}
        return Quantizer(name=name, layer=layer, part=part, **own, **place)


@dataclass(frozen=True)
class Stored:
    """A weight, with its grid if it is rounded."""

    weight: Weight
    qparams: QuantParams | None = None
    packed_bytes: int = 0  # set when it is neither a Parameter nor a buffer

    @classmethod
    def rounded(cls, values: Tensor, qparams: QuantParams, packed_bytes: int = 0) -> Stored:
        scale = qparams.scale
        if scale is not None:
            scale = (
                scale.reshape(()) if qparams.axis is None else along(scale, values, qparams.axis)
            )
        return cls(Weight(values.detach().cpu(), scale), qparams, packed_bytes)


def are_defaults(scale: Tensor, zero_point: Tensor) -> bool:
    """What an observer that has seen nothing gives, with no more than a warning."""
    return bool((scale == 1).all() and (zero_point == 0).all())
