"""Some exporters number nodes by position, as in `Conv_7`. One node more shifts all later names."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol, Self, TypeVar

_SERIAL = re.compile(r"[A-Za-z]*_*\d+")


class _Vertex(Protocol):
    @property
    def writers(self) -> Sequence[Self | None]: ...


_V = TypeVar("_V", bound=_Vertex)


def is_serial(name: str) -> bool:
    return _SERIAL.fullmatch(name) is not None


def depths(vertices: Iterable[_V], is_weighted: Callable[[_V], bool]) -> dict[_V, int]:
    """The most convs and linears on a way to each vertex, which quantizing does not change."""
    found: dict[_V, int] = {}
    for vertex in vertices:
        before = (found.get(writer, 0) for writer in vertex.writers if writer is not None)
        found[vertex] = max(before, default=0) + is_weighted(vertex)
    return found
