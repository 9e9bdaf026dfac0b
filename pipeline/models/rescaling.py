"""Records how equalisation scaled a model's channels, so it can still be compared with its
source."""

from __future__ import annotations

import base64
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipeline.models.layer_graph import Key

FACTORS = "equalization"  # marks a stored tensor that applies or undoes channel factors


class Slot(NamedTuple):
    """An axis of a stored tensor that runs over the scaled channels."""

    name: str
    axis: int
    groups: int = 1  # the groups of a conv that reads the channels


@dataclass(frozen=True)
class Rescaling:
    """Each channel of one tensor is `factors` times the float model's."""

    packed: bytes  # the factors, in float32
    axis: int
    layers: tuple[Key, ...]  # the layers that output the tensor. Empty if a Mul scales it
    multiplied: tuple[Slot, ...]
    divided: tuple[Slot, ...]

    @property
    def factors(self) -> Tensor:
        return torch.from_numpy(np.frombuffer(self.packed, "<f4").astype(np.float32))

    def transposed(self, names: Collection[str]) -> Rescaling:
        """The same rescaling, for a model that stores the named matrices transposed."""
        multiplied, divided = (
            tuple(it._replace(axis=1 - it.axis) if it.name in names else it for it in slots)
            for slots in (self.multiplied, self.divided)
        )
        return replace(self, multiplied=multiplied, divided=divided)

    def to_plain(self) -> dict[str, Any]:
        return vars(self) | {"packed": base64.b64encode(self.packed).decode()}

    @classmethod
    def from_plain(cls, fields: Mapping[str, Any]) -> Rescaling:
        return cls(
            base64.b64decode(fields["packed"]),
            fields["axis"],
            tuple(Key(*key) for key in fields["layers"]),
            tuple(Slot(*slot) for slot in fields["multiplied"]),
            tuple(Slot(*slot) for slot in fields["divided"]),
        )


def pack(factors: Tensor) -> bytes:
    return factors.numpy().astype("<f4").tobytes()


def spread(factors: Tensor, slot: Slot, weight: Tensor) -> Tensor:
    """The factors, shaped to broadcast against a stored tensor."""
    if slot.groups > 1:
        by_output = factors.reshape(slot.groups, -1).repeat_interleave(
            len(weight) // slot.groups, 0
        )
        return by_output.reshape(*by_output.shape, *[1] * (weight.ndim - 2))
    return factors.reshape(-1, *[1] * (weight.ndim - 1 - slot.axis))


class Units:
    """Converts one model's tensors to the channel scaling that they have in another model."""

    def __init__(self, source: Iterable[Rescaling], goal: Iterable[Rescaling]) -> None:
        source, goal = list(source), list(goal)
        self._steps = [(item, 1 / item.factors) for item in source if item not in goal]
        self._steps += [(item, item.factors) for item in goal if item not in source]

    @property
    def names(self) -> set[str]:
        """The names of the stored tensors whose scaling differs."""
        return {slot.name for item, _ in self._steps for slot in (*item.multiplied, *item.divided)}

    def of_layer(self, key: Key) -> Tensor | None:
        """What to multiply a layer's output by, if anything."""
        found = [f.reshape(-1, *[1] * (-1 - r.axis)) for r, f in self._steps if key in r.layers]
        return torch.stack(found).prod(0) if found else None

    def weight(self, name: str, values: Tensor) -> Tensor:
        for item, factors in self._steps:
            for slots, own in ((item.multiplied, factors), (item.divided, 1 / factors)):
                for slot in (slot for slot in slots if slot.name == name):
                    values = values * spread(own, slot, values)
        return values
