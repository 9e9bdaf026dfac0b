"""Says which layer each torch call of a run belongs to, for profilers to mark."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pipeline.models.layer_graph import Member


@dataclass(frozen=True)
class Scope:
    """A call of a layer, or of a fused group, which is named after its last member."""

    layer: str | None  # None for work that no layer accounts for
    call: int = 0
    op: str = ""
    covers: tuple[str, ...] = ()
    converts: bool = False  # all of its work except convs and matmuls is quantizing or dequantizing

    @classmethod
    def of(cls, members: Sequence[Member], converts: bool = False) -> Scope:
        if not members:
            return cls(None, converts=converts)
        op = "+".join(member.type for member in members)
        return cls(*members[-1].key, op, tuple(member.layer for member in members), converts)


# around(scope, function, args, kwargs) makes the call, and returns its result.
Around = Callable[[Scope, Callable[..., Any], Sequence[Any], Mapping[str, Any]], Any]
