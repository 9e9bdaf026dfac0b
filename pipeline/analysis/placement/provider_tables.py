"""Reads the tables of operators that onnxruntime ships for its mobile providers."""

from __future__ import annotations

import importlib.util
import re
from functools import cache
from pathlib import Path

from pipeline.core.errors import InputError, did_you_mean

# One row has a dot where the others have a colon: `ai.onnx.ReduceSum`.
_ROW = re.compile(r"^\|\s*([\w.]+)[:.](\w+)\s*\|", re.MULTILINE)


def is_in_table(table: str, domain: str, op_type: str) -> bool:
    """Case is ignored, since the MLProgram table spells ArgMax as `Argmax`."""
    return (domain or "ai.onnx", op_type.lower()) in read_table(table)


@cache
def read_table(table: str) -> frozenset[tuple[str, str]]:
    """The domain and the lower-case name of each operator."""
    spec = importlib.util.find_spec("onnxruntime")  # found, not imported: its tools import torch
    assert spec is not None and spec.origin is not None
    folder = Path(spec.origin).parent / "tools" / "mobile_helpers"
    files = {file.name: file for file in folder.glob("*.md")}
    if table not in files:
        hint = did_you_mean(table, files) or "Install a build of it that has its mobile helpers."
        raise InputError(f"the installed onnxruntime ships no table '{table}'. {hint}")
    rows = _ROW.findall(files[table].read_text(encoding="utf-8"))
    if not rows:
        raise InputError(f"{files[table]} lists no operators in a form that is known here")
    return frozenset((domain, op_type.lower()) for domain, op_type in rows)
