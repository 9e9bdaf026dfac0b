"""Tensors inside nested outputs, addressed by paths such as `boxes.0`."""

from __future__ import annotations

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from torch import Tensor

from pipeline.core.errors import InputError

MAX_DEPTH, MAX_VALUES = 64, 1_000_000

Leaf = TypeVar("Leaf")


def flatten(value: Any) -> dict[str, Tensor]:
    """Every tensor in a value, by path. A lone tensor has the empty path."""
    return {"": value} if isinstance(value, Tensor) else paths_of(value, Tensor)


def paths_of(value: Any, leaf_type: type[Leaf]) -> dict[str, Leaf]:
    return _paths_of(_within_limits(value), leaf_type, "")


def map_tensors(value: Any, change: Callable[[str, Tensor], Tensor]) -> Any:
    """The same structure with `change(path, tensor)` in place of each tensor."""
    return _map_tensors(_within_limits(value), change, "")


def to_builtin(value: Any) -> Any:
    """Dataclasses and other containers as plain dicts and tuples. Paths stay the same."""
    return _to_builtin(_within_limits(value))


def _within_limits(value: Any) -> Any:
    """Refuses a structure that is too large or too deep. One that contains itself is too deep."""
    level, room = [value], MAX_VALUES
    for _ in range(MAX_DEPTH + 1):
        inner = (
            item for each in level if not isinstance(each, Tensor) for _, item in _children(each)
        )
        level = list(itertools.islice(inner, room + 1))
        room -= len(level)
        if not level:
            return value
        if room < 0:
            break
    excess = f"holds over {MAX_VALUES:,} values" if room < 0 else f"is nested over {MAX_DEPTH} deep"
    raise InputError(
        f"an input or output of the model, or of one of its layers, {excess} or contains itself. "
        "Pass and return tensors in a flatter structure."
    )


def _paths_of(value: Any, leaf_type: type[Leaf], path: str) -> dict[str, Leaf]:
    if isinstance(value, leaf_type):
        return {path: value}
    found: dict[str, Leaf] = {}
    for key, item in _children(value):
        found.update(_paths_of(item, leaf_type, _join(path, key)))
    return found


def _map_tensors(value: Any, change: Callable[[str, Tensor], Tensor], path: str) -> Any:
    if isinstance(value, Tensor):
        return change(path, value)
    before = dict(_children(value))
    after = {key: _map_tensors(item, change, _join(path, key)) for key, item in before.items()}
    changed = {key: item for key, item in after.items() if item is not before[key]}
    if not changed:
        return value
    if isinstance(value, tuple | list):
        is_namedtuple = hasattr(value, "_make")
        return value._make(after.values()) if is_namedtuple else type(value)(list(after.values()))  # type: ignore[union-attr]
    rebuilt = copy.copy(value)
    for key, item in changed.items():
        if isinstance(value, Mapping):
            rebuilt[key] = item
        else:
            object.__setattr__(rebuilt, key, item)  # the dataclass may be frozen
    return rebuilt


def _to_builtin(value: Any) -> Any:
    children = {key: _to_builtin(item) for key, item in _children(value)}
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(children.values())
    return children or value


def _children(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, tuple | list):
        return enumerate(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
    return ()


def _join(path: str, key: Any) -> str:
    return f"{path}.{key}" if path else str(key)
