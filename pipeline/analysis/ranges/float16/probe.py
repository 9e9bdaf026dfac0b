"""What the search for overflows needs of a model, whatever its form."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple, Protocol

from torch import Tensor

from pipeline.data.batch import Batch

FLOAT16_MAX = 65504.0
OVERFLOWS_AT = 65520.0  # less rounds to the largest value


class Place(NamedTuple):
    """An operation that writes a float16 tensor."""

    layer: str | None
    op: str
    name: str  # tells it from the layer's other operations


class Probe(Protocol):
    def overflows(self, batch: Batch) -> dict[Place, float]:
        """In running order, each with the true value that is furthest from zero."""

    def run(self, batch: Batch, overflowing: Collection[Place]) -> dict[str, Tensor]:
        """The outputs when values become infinite at these places, and nowhere else."""
