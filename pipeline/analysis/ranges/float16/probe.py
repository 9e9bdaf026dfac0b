"""What the search for overflows needs of a model, whatever its form."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import NamedTuple

from torch import Tensor

from pipeline.data.batch import Batch

FLOAT16_MAX = 65504.0
OVERFLOWS_AT = 65520.0  # less rounds to the largest value


class Place(NamedTuple):
    """An operation that writes a float16 tensor."""

    layer: str | None
    op: str
    name: str  # tells it from the layer's other operations


class Run(NamedTuple):
    outputs: dict[str, Tensor]
    overflows: dict[Place, float]  # in running order, each with its value furthest from zero


# Runs a batch, and lets values become infinite at these places and nowhere else.
Probe = Callable[[Batch, Collection[Place]], Run]
