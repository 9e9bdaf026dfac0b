"""What an ONNX model takes in a session as users start it, with its arena and memory pattern on."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from pipeline.core import scratch
from pipeline.data.batch import Batch
from pipeline.models.device_names import device_type
from pipeline.models.onnx.model import OnnxModel
from pipeline.profiling.memory.peak import gauge_rise
from pipeline.profiling.memory.usage import Usage
from pipeline.runtimes.onnxruntime.sessions import start_session

_HELD = "mem_arena_held"
_RUNS = 3  # the memory pattern takes its block in the second, beside what the first left behind


def default_peak_bytes(model: OnnxModel, batch: Batch, threads: int, needs: Usage) -> int | None:
    """The arena grows in steps and gives nothing back, so all that it holds counts."""
    if needs.peak_bytes is None:
        return None
    feed = model.feed(batch, fill=False)
    with scratch.folder() as folder:

        def profiled(options: Any) -> None:
            options.enable_profiling = True
            options.profile_file_prefix = str(Path(folder) / "profile")

        session = start_session(model.file, model.device, threads, model.backend, profiled)

        def run() -> None:
            for _ in range(_RUNS):
                session.run(None, feed)

        rise = gauge_rise(run, "cpu")
        held = _held_bytes(session)
    if held:
        taken = held + needs.weight_bytes - needs.arena_weight_bytes
    elif device_type(model.device) == "cpu":  # the user turned the arena off, or it tells nothing
        taken = rise + needs.weight_bytes
    else:
        return None
    return max(taken + needs.input_bytes, needs.peak_bytes)  # a kernel may go past the arena


def _held_bytes(session: Any) -> int:
    text = Path(session.end_profiling()).read_text(encoding="utf-8", errors="replace")
    provider = session.get_providers()[0]
    figures = (event.get("args", {}) for event in json.loads(text))
    return max(
        (int(it.get(_HELD, 0)) for it in figures if it.get("provider") == provider), default=0
    )
