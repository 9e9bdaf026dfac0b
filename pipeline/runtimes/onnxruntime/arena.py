"""Makes onnxruntime's shared CPU arena a meter: exact, and with loading kept out of its mark.

Packing a weight needs a temporary copy of it. The mark cannot be reset, so a run that needs less
than that copy would be given its size. Filling the arena up to the mark lets the run set a new one.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from onnx import TensorProto, helper

from pipeline.runtimes.onnxruntime.providers import CPU

MARK, IN_USE, CHANGE = "mem_in_use_peak", "mem_bytes_in_use", "mem_in_use_delta"
_GRAIN = 256  # the arena rounds a block up to a multiple of this


@contextmanager
def tight_arena() -> Iterator[None]:
    """The default arena counts a block as in use up to twice its size. This one splits it."""
    arena = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    place = onnxruntime.OrtMemoryInfo("Cpu", arena, 0, onnxruntime.OrtMemType.DEFAULT)
    exact = onnxruntime.OrtArenaCfg({"arena_extend_strategy": 1, "max_dead_bytes_per_chunk": 1})
    onnxruntime.create_and_register_allocator(place, exact)
    try:
        yield
    finally:
        onnxruntime.create_and_register_allocator(place, exact)  # which lets go of the used one


def statistics(session: Any) -> list[dict[str, Any]]:
    """End a session's profiling, for the arguments of each event."""
    text = Path(session.end_profiling()).read_text(encoding="utf-8", errors="replace")
    return [event.get("args", {}) for event in json.loads(text)]


def use_shared_arena(options: Any) -> None:
    options.add_session_config_entry("session.use_env_allocators", "1")


@contextmanager
def filled_to_its_mark(folder: Path) -> Iterator[int]:
    """Gives the bytes that it holds in the arena meanwhile. `folder` takes a scratch file."""
    session = _filler(folder)
    _fill(session, 0)
    levels = (level for level in statistics(session) if MARK in level)
    gap = next((int(level[MARK]) - int(level[IN_USE]) for level in levels), 0)
    gap += -gap % _GRAIN
    held = _fill(session, gap)
    yield gap
    del held


def _filler(folder: Path) -> Any:
    byte = helper.make_tensor("byte", TensorProto.UINT8, [1], [0])
    graph = helper.make_graph(
        [helper.make_node("ConstantOfShape", ["size"], ["block"], value=byte)],
        "filler",
        [helper.make_tensor_value_info("size", TensorProto.INT64, [1])],
        [helper.make_tensor_value_info("block", TensorProto.UINT8, [None])],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.enable_mem_pattern = 1, False
    options.enable_profiling, options.profile_file_prefix = True, str(folder / "filler")
    use_shared_arena(options)
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=[CPU])


def _fill(session: Any, size: int) -> Any:
    """The block stays in the arena, as it would not if it were made an array."""
    shape = onnxruntime.OrtValue.ortvalue_from_numpy(np.array([size], dtype=np.int64))
    return session.run_with_ort_values(None, {"size": shape})
