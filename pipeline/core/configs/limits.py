"""Limits on the size of a config. Each is checked before the work that it would make too slow."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sized
from typing import Any

from pipeline.core.errors import InputError

MAX_STAGES = 1_000
MAX_DEPTH = 32
MAX_VALUES = 50_000
MAX_FILE_BYTES = 5_000_000

TOO_DEEP = f"is nested over {MAX_DEPTH} deep, or refers to itself"
TOO_MANY = f"holds over {MAX_VALUES:,} keys and values, counting each use of an alias or reference"

_REFERENCE = re.compile(r"\$\{\s*(\.*)([\w.\[\]-]+)\s*}")
_Place = tuple[str, ...]


def require_few_stages(stages: Sized) -> None:
    if len(stages) > MAX_STAGES:
        raise InputError(
            f"there are {len(stages):,} stages, and the limit is {MAX_STAGES:,}. "
            "Split the experiment, or use a sweep."
        )


def require_bounded(config: Any) -> None:
    """Checks a composed config before it is resolved, since `${references}` can multiply it."""
    pending: list[tuple[Any, _Place, int]] = [(config, (), 0)]
    count = 0
    while pending:
        value, place, depth = pending.pop()
        if isinstance(value, str):
            inner = list(_referenced(value, place, config))
        else:
            inner = [(item, (*place, key)) for key, item in _items(value).items()]
        count += len(inner) * (2 if isinstance(value, dict) else 1)
        if count > MAX_VALUES or depth > MAX_DEPTH:
            raise InputError(f"the config {TOO_MANY if count > MAX_VALUES else TOO_DEEP}")
        pending += [(*entry, depth + 1) for entry in inner]


def _referenced(text: str, place: _Place, config: Any) -> Iterator[tuple[Any, _Place]]:
    for dots, path in _REFERENCE.findall(text):
        target = (*(place[: -len(dots)] if dots else ()), *re.findall(r"[\w-]+", path))
        value = config
        for key in target:
            value = _items(value).get(key)
        yield value, target


def _items(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict | list):
        return {}
    pairs = value.items() if isinstance(value, dict) else enumerate(value)
    return {str(key): item for key, item in pairs}
