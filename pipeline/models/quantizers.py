"""A quantizer, in terms that every form shares."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from pipeline.models.layer_graph import Tap

Part = Literal["inputs", "outputs", "weights"]
PARTS = ("inputs", "weights", "outputs")  # in the order in which a layer rounds them


@dataclass(frozen=True, eq=False)
class Quantizer:
    """One place where a model rounds a tensor."""

    name: str  # the form's own name for it; the same in each entry of a shared one
    layer: str  # the layer that writes or owns the tensor; for `inputs`, the one that reads it
    part: Part
    dtype: str  # "uint8", "int8", "int4", "float16"
    low: int | None  # the ends of the integer range; None for a float type
    high: int | None
    # None when they are worked out anew for each batch, or have not been worked out yet.
    scale: Tensor | None = None
    zero_point: Tensor | None = None
    axis: int | None = None  # of a per-channel one
    call: int | None = 0  # None: its layer does not run for the batch
    tap: Tap | None = None  # the activation that it rounds, where that is a step's output
    weight: str | None = None  # the key in `Model.weights()` of the tensor that it rounds
    dynamic: bool = False
    # False when it has seen no data: its observer is empty, or it holds the library's defaults.
    calibrated: bool = True
    # True when the kernel rounds inside itself, so the values from before cannot be seen.
    rounds_in_kernel: bool = False
