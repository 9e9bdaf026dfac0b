"""Traversal of any directed graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeVar

Vertex = TypeVar("Vertex")


def reachable(starts: Iterable[Vertex], step: Callable[[Vertex], Iterable[Vertex]]) -> set[Vertex]:
    """The vertices that can be reached from `starts` in one or more steps."""
    found: set[Vertex] = set()
    waiting = list(starts)
    while waiting:
        new = set(step(waiting.pop())) - found
        found |= new
        waiting += new
    return found
