"""Describes an option's type and default in words, for the reference."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

_PLAIN = {bool: "boolean", int: "integer", float: "number", str: "text", Any: "any"}
_BOUNDS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}


class Called(str):
    """Gives an `Annotated` type a name for users, where the Python type says too little."""


def type_words(field: FieldInfo) -> str:
    """The type in words. Null is omitted, since the default or the description mentions it."""
    return _words(field.annotation, field.metadata)


def default_words(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    return f"`{_as_yaml(field.get_default(call_default_factory=True))}`"


def _words(annotation: Any, marks: Sequence[Any] = ()) -> str:
    origin, parts = get_origin(annotation), get_args(annotation)
    if called := [mark for mark in marks if isinstance(mark, Called)]:
        return called[-1]
    if origin is Annotated:
        return _words(parts[0], [*parts[1:], *marks])
    if origin in (Union, UnionType):
        return " or ".join(_words(part, marks) for part in parts if part is not NoneType)
    if origin is Literal:
        return ", ".join(f"`{_as_yaml(part)}`" for part in parts)
    if origin in (list, Sequence):
        return f"list of {_grouped(parts[0])}"
    if origin is dict:
        is_free = parts[1] is Any
        return "mapping" if is_free else f"mapping of {_grouped(parts[0])} to {_grouped(parts[1])}"
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return f"mapping of `{'`, `'.join(annotation.model_fields)}`"
    return " ".join(filter(None, (_PLAIN[annotation], ", ".join(_bounds(marks)))))


def _grouped(annotation: Any) -> str:
    words = _words(annotation)
    return f"({words})" if " or " in words or ", " in words else words


def _bounds(marks: Iterable[Any]) -> list[str]:
    flat = [part for mark in marks for part in getattr(mark, "metadata", [mark])]
    found = ((sign, getattr(mark, name, None)) for name, sign in _BOUNDS.items() for mark in flat)
    return [f"{sign} {bound}" for sign, bound in found if bound is not None]


def _as_yaml(value: Any) -> str:
    if isinstance(value, BaseModel):
        value = dict(value)
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {_as_yaml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_as_yaml, value))}]"
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:g}" if isinstance(value, float) else str(value) or '""'
