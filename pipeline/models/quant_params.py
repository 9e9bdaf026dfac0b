"""How a tensor is quantized, and where a model quantizes one, in terms that every format shares."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

import ml_dtypes
import numpy as np
import torch
from torch import Tensor

from pipeline.models.layer_graph import Tap

Part = Literal["inputs", "outputs", "weights"]
PARTS = ("inputs", "weights", "outputs")  # in the order in which a layer quantizes them

_PLAIN_NAMES = {"quint4x2": "uint4", "quint2x4": "uint2"}
_LEAST_SCALE = torch.finfo(torch.float32).eps  # as in torch's observers


@dataclass(frozen=True, eq=False)
class QuantParams:
    """A real number is `(level - zero_point) * scale`.

    There is one scale for the tensor, a vector of them along `axis`, or one for each block of
    `block_size` values along `axis`. Scales for blocks have the tensor's rank, as in ONNX.
    """

    dtype: str  # "uint8", "int4", "float8_e4m3fn", "float16"
    low: int | None  # the least and the greatest level; None for a float type
    high: int | None
    # None if they are computed for each batch, or have not been computed yet.
    scale: Tensor | None = None
    zero_point: Tensor | None = None
    axis: int | None = None
    block_size: int = 0
    symmetric: bool = False  # how `fit` chooses the parameters
    dynamic: bool = False
    # False when it has seen no data: its observer is empty, or it holds the library's defaults.
    calibrated: bool = True
    # True if the kernel quantizes internally, so that the float values cannot be read.
    rounds_in_kernel: bool = False
    # ONNX divides by the scale and torch multiplies by its reciprocal. They differ near ties.
    divides: bool = False
    saturates: bool = True  # otherwise a float type overflows, to infinity or NaN
    codebook: tuple[float, ...] = ()  # the values of a lookup type, such as "nf4"

    @staticmethod
    def of(dtype: torch.dtype | str, **given: Any) -> QuantParams:
        """Parameters for a type, such as "int3" or `torch.quint8`. By default it uses its whole
        range."""
        name = str(dtype).removeprefix("torch.")
        name = _PLAIN_NAMES.get(name, name.removeprefix("q"))
        ends: dict[str, Any] = {"low": None, "high": None}
        if "int" in name:
            levels = 2 ** int(name.rpartition("int")[2])
            low = 0 if name.startswith("u") else -levels // 2
            ends = {"low": low, "high": low + levels - 1}
        return QuantParams(name, **(ends | given))

    @property
    def bits(self) -> int:
        """The bit width of the type, even if the range uses fewer levels."""
        return int(re.findall(r"\d+", self.dtype)[0])

    @property
    def signed(self) -> bool:
        return not self.dtype.startswith("u")

    @property
    def is_integer(self) -> bool:
        return self.low is not None

    @property
    def granularity(self) -> Literal["tensor", "channel", "block"]:
        return "block" if self.block_size else "tensor" if self.axis is None else "channel"

    @property
    def limits(self) -> tuple[float, float]:
        """The smallest and largest level. It works for float types too."""
        if self.low is not None and self.high is not None:
            return self.low, self.high
        largest = max(self.codebook) if self.codebook else float(ml_dtypes.finfo(self.dtype).max)
        return -largest, largest

    @property
    def ends(self) -> tuple[Tensor, Tensor]:
        """The smallest and largest real number for each scale, in float64."""
        scale, zero_point = (part.double() for part in self._parameters())
        low, high = self.limits
        first, last = (low - zero_point) * scale, (high - zero_point) * scale
        return first.minimum(last), first.maximum(last)  # a scale may be negative

    @property
    def span(self) -> tuple[float, float]:
        """The smallest and largest real number over all scales."""
        low, high = self.ends
        return float(low.min()), float(high.max())

    def is_same(self, other: QuantParams) -> bool:
        layouts = {(it.dtype, it.limits, it.axis, it.block_size) for it in (self, other)}
        pairs = zip(self._parameters(), other._parameters(), strict=True)
        return len(layouts) == 1 and all(a.flatten().equal(b.flatten()) for a, b in pairs)

    def fit(self, values: Tensor) -> QuantParams:
        """A copy with the smallest scales that cover these values."""
        values = values.detach().float()
        if self.axis is None:
            return self.for_range(values.min(), values.max())
        if not self.block_size:
            rows = values.movedim(self.axis, 0).reshape(values.shape[self.axis], -1)
            return self.for_range(*rows.aminmax(dim=1))
        rows = values.movedim(self.axis, -1)
        rows = torch.nn.functional.pad(rows, (0, -rows.shape[-1] % self.block_size))
        low, high = rows.unflatten(-1, (-1, self.block_size)).aminmax(dim=-1)
        return self.for_range(low.movedim(-1, self.axis), high.movedim(-1, self.axis))

    def for_range(self, low: Tensor | float, high: Tensor | float) -> QuantParams:
        """A copy with scales that cover these ranges and zero, chosen as torch's observers do."""
        low, high = torch.as_tensor(low).float().clamp(max=0), torch.as_tensor(high).float().relu()
        least, most = self.limits
        if self.symmetric or not self.is_integer:
            scale = (high.maximum(-low) / ((most - least) / 2)).clamp(min=_LEAST_SCALE)
            zero_point = torch.full_like(scale, 0 if self.signed else (least + most + 1) // 2)
        else:
            scale = ((high - low) / (most - least)).clamp(min=_LEAST_SCALE)
            zero_point = (least - (low / scale).round()).clamp(least, most)
        return replace(self, scale=scale, zero_point=zero_point.long(), calibrated=True)

    def quantize(self, values: Tensor) -> Tensor:
        """The quantized levels, as float32, or as float64 if float32 cannot hold them."""
        scale, zero_point = self.broadcast(values)
        values = values.float()
        steps = values / scale.float() if self.divides else values * scale.reciprocal().float()
        if self.codebook:
            known = torch.tensor(sorted(self.codebook), device=values.device)
            return known[torch.bucketize(steps.contiguous(), (known[1:] + known[:-1]) / 2)]
        if not self.is_integer:
            steps = steps + zero_point.float()
            steps = steps.clamp_(*self.limits) if self.saturates else steps
            with np.errstate(over="ignore", invalid="ignore"):
                levels = steps.numpy(force=True).astype(self.dtype).astype(np.float32)
            return torch.from_numpy(levels).to(values.device)
        steps = steps.round_().double() if self.bits > 24 else steps.round_()
        if zero_point.any():
            steps += zero_point.to(steps.dtype)
        return steps.clamp_(*self.limits)

    def dequantize(self, levels: Tensor) -> Tensor:
        """The real numbers, as float32."""
        return self._rescale(levels.to(torch.float32, copy=True))

    def fake_quantize(self, values: Tensor) -> Tensor:
        """Quantizes and dequantizes, keeping the type. A dynamic quantizer is first fitted to
        `values`."""
        own = self.fit(values) if self.dynamic and self.scale is None else self
        return own._rescale(own.quantize(values).float()).to(values.dtype)

    def broadcast(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The scale and the zero point, shaped to broadcast against `values`."""

        def shaped(part: Tensor) -> Tensor:
            part = part.to(values.device)
            if part.numel() == 1 or self.axis is None:
                return part.reshape(()) if part.numel() == 1 else part
            axis = self.axis % values.ndim
            if self.block_size:
                blocks = torch.arange(values.shape[axis], device=part.device) // self.block_size
                return part.index_select(axis, blocks)
            return part.reshape([-1 if n == axis else 1 for n in range(values.ndim)])

        scale, zero_point = self._parameters()
        return shaped(scale), shaped(zero_point)

    def scale_of(self, values: Tensor) -> Tensor:
        """The step size of each value. It skips the zero points, which would double the memory."""
        scale = self._parameters()[0].abs()
        return replace(self, scale=scale, zero_point=None).broadcast(values)[0]

    def permuted(self, order: Sequence[int]) -> QuantParams:
        """The parameters for the same tensor with its axes in this order."""
        if self.axis is None:
            return self
        parts = {"scale": self.scale, "zero_point": self.zero_point} if self.block_size else {}
        moved: dict[str, Any] = {
            name: part.permute(*order)
            for name, part in parts.items()
            if part is not None and part.ndim == len(order)
        }
        return replace(self, axis=list(order).index(self.axis % len(order)), **moved)

    def placed(self, name: str, layer: str, part: Part, **place: Any) -> Quantizer:
        own = {item.name: getattr(self, item.name) for item in fields(QuantParams)}
        return Quantizer(name=name, layer=layer, part=part, **own, **place)

    def _parameters(self) -> tuple[Tensor, Tensor]:
        if self.scale is None and self.is_integer:
            raise ValueError(f"these {self.dtype} parameters have no scale yet")
        scale = torch.ones(()) if self.scale is None else self.scale
        return scale, torch.tensor(0) if self.zero_point is None else self.zero_point

    def _rescale(self, levels: Tensor) -> Tensor:
        parts, view = self._parameters(), levels
        axis = (self.axis or 0) % max(levels.ndim, 1)
        # This way no scale has to be repeated.
        if self.block_size and levels.shape[axis] % self.block_size == 0:
            view = levels.unflatten(axis, (-1, self.block_size))
            scale, zero_point = (
                it.to(levels.device).unsqueeze(axis + 1 if it.numel() > 1 else 0) for it in parts
            )
        else:
            scale, zero_point = self.broadcast(levels)
        if zero_point.any():
            view -= zero_point.float()
        view *= scale.float()
        return levels


@dataclass(frozen=True, eq=False, kw_only=True)
class Quantizer(QuantParams):
    """One place where a model quantizes a tensor."""

    name: str  # the format's name for it. Entries of a shared quantizer have the same name
    layer: str  # the layer that writes or owns the tensor; for `inputs`, the one that reads it
    part: Part
    call: int | None = 0  # None: its layer does not run for the batch
    tap: Tap | None = None  # the activation that it quantizes, if that is a step's output
    weight: str | None = None  # the key in `Model.weights()` of the tensor that it quantizes


def are_defaults(scale: Tensor, zero_point: Tensor) -> bool:
    """Whether these are the values that an observer gives, with only a warning, if it saw no
    data."""
    return bool((scale == 1).all() and (zero_point == 0).all())
