"""Collects the facts under the names that target files use."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from pipeline.analysis.placement.ops import Op
from pipeline.core.errors import did_you_mean

Function = TypeVar("Function", bound=Callable[[Op], Any])
Kind = Literal["a number", "text", "true or false"]

ATTRIBUTE = "attribute."


@dataclass(frozen=True)
class Fact:
    label: str  # shown in a broken rule
    kind: Kind | None  # None for an attribute, which may be anything
    function: Callable[[Op], Any]

    def of(self, op: Op) -> Any:
        """A value, or a list of which every entry must keep a rule. None does not apply."""
        try:
            return self.function(op)
        except (IndexError, ValueError, ZeroDivisionError):  # the operator has no such axis
            return None


FACTS: dict[str, Fact] = {}


def fact(function: Function) -> Function:
    """The function's name, docstring and return type give the fact's name, label and kind."""
    returns = str(function.__annotations__["return"])
    kind: Kind = (
        "true or false" if "bool" in returns else "text" if "str" in returns else "a number"
    )
    FACTS[function.__name__] = Fact(function.__doc__ or function.__name__, kind, function)
    return function


def fact_named(name: str) -> Fact:
    if name.startswith(ATTRIBUTE):
        key = name.removeprefix(ATTRIBUTE)
        return Fact(key, None, lambda op: _attribute(op, key))
    if name not in FACTS:
        raise ValueError(
            f"unknown fact '{name}'. {did_you_mean(name, FACTS)} "
            f"An ONNX attribute is written {ATTRIBUTE}{name}."
        )
    return FACTS[name]


def _attribute(op: Op, key: str) -> Any:
    """Later opsets turn some into inputs, such as a reduction's axes and a Clip's bounds."""
    import onnx  # not while a config is checked

    if key in op.attributes or op.domain or not onnx.defs.has(op.type, op.opset):
        value = op.attributes.get(key)
        return list(value) if isinstance(value, tuple) else value
    names = [item.name.lower() for item in onnx.defs.get_schema(op.type, op.opset).inputs]
    return op.setting(key, names.index(key)) if key in names else None
