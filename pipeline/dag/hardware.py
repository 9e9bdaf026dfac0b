"""What the manifest says of the machine that only torch and onnxruntime can tell."""

from __future__ import annotations

from typing import Any


def runtime_facts(threads: int) -> dict[str, Any]:
    return {"threads": threads}
