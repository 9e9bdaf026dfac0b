"""A module's weight, together with how it is quantized."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from pipeline.models.base import Weight
from pipeline.models.quant_params import QuantParams


@dataclass(frozen=True)
class Stored:
    weight: Weight
    qparams: QuantParams | None = None
    packed_bytes: int = 0  # set when it is neither a Parameter nor a buffer

    @classmethod
    def rounded(cls, values: Tensor, qparams: QuantParams, packed_bytes: int = 0) -> Stored:
        scale = None if qparams.scale is None else qparams.broadcast(values)[0].cpu()
        return cls(Weight(values.detach().cpu(), scale), qparams, packed_bytes)
