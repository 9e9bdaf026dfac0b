"""Checks the operators and attributes that a target file names against ONNX's own."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from functools import cache

from pipeline.core.errors import did_you_mean


def is_slip_for(name: str, op_type: str) -> bool:
    """Wrong case, two letters swapped, or one dropped or doubled.

    No more than that, since a data sheet may well list `Rsqrt` or `Relu6`, which ONNX lacks.
    """
    if name == op_type or name in _attributes():
        return False
    word = op_type.lower()
    slips = {word}
    for n in range(len(word)):
        before, letter, after = word[:n], word[n], word[n + 1 :]
        slips |= {before + after, before + after[:1] + letter + after[1:], word[: n + 1] + word[n:]}
    return name.lower() in slips


def require_attributes(op_type: str | None, keys: Iterable[str]) -> None:
    """A misspelt one would never break its rule. None stands for any operator."""
    by_type = _attributes()
    if op_type is not None and op_type not in by_type:
        return  # a runtime's own operator, whose attributes ONNX does not know
    known = by_type[op_type] if op_type else set().union(*by_type.values())
    for key in keys:
        if key not in known:
            owner = f"{op_type} has no" if op_type else "no ONNX operator has an"
            raise ValueError(f"{owner} attribute '{key}'. {did_you_mean(key, known)}".strip())


@cache
def _attributes() -> dict[str, set[str]]:
    """Of each ONNX operator, in any opset."""
    import onnx  # not while a config is checked

    found: dict[str, set[str]] = defaultdict(set)
    for schema in onnx.defs.get_all_schemas_with_history():
        found[schema.name] |= set(schema.attributes)
    return dict(found)
