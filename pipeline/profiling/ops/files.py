"""Writes Chrome traces, and stacks in the folded format that flame-graph tools read."""

from __future__ import annotations

import gzip
import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pipeline.core.errors import InputError
from pipeline.profiling.ops.merging import Merged


def trace_suffix(compressed: bool) -> str:
    return ".trace.json.gz" if compressed else ".trace.json"


def write_trace(path: Path, traces: Sequence[dict[str, Any]]) -> None:
    """One trace of several windows of one clock, compressed if the path ends in `.gz`."""
    events = [event for trace in traces for event in trace["traceEvents"]]
    content = json.dumps(traces[0] | {"traceEvents": events}).encode()
    _write(path, gzip.compress(content, compresslevel=6) if path.suffix == ".gz" else content)


def write_layer_stacks(path: Path, merged: Merged) -> None:
    """A frame for each part of the layer's name, and then the kernel."""
    _write_stacks(path, merged, lambda layer, _: re.findall(r"[^.:]+|:[^.:]+", layer))


def write_python_stacks(path: Path, merged: Merged) -> None:
    """The Python calls, and then the kernel. Time between kernels has its layer in their place."""
    _write_stacks(path, merged, lambda layer, stack: stack or [layer])


def _write_stacks(
    path: Path, merged: Merged, frames: Callable[[str, Sequence[str]], Sequence[str]]
) -> None:
    """Each line ends in the microseconds of all steps."""
    totals: Counter[str] = Counter()
    for (layer, stack, kernel), nanoseconds in merged.stacks.items():
        names = (re.sub(r"[;\s]+", " ", name) for name in (*frames(layer, stack), kernel))
        totals[";".join(names)] += nanoseconds
    lines = [f"{stack} {us}\n" for stack, ns in totals.items() if (us := round(ns / 1000))]
    _write(path, "".join(lines).encode())


def _write(path: Path, content: bytes) -> None:
    try:
        path.write_bytes(content)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
