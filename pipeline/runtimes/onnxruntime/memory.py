"""The memory of an ONNX model, from the statistics of onnxruntime's arena in its profile."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from pipeline.core import scratch
from pipeline.core.processes import Child
from pipeline.data.batch import Batch
from pipeline.models.device_names import device_type
from pipeline.models.layer_graph import Key
from pipeline.models.onnx.model import OnnxModel
from pipeline.profiling.memory.peak import Peak, gauge_rise, with_resident
from pipeline.runtimes.onnxruntime import plain_process
from pipeline.runtimes.onnxruntime.profile import NodeEvent, read_profile
from pipeline.runtimes.onnxruntime.running.graph import RunGraph, RunNode, running
from pipeline.runtimes.onnxruntime.session_setup import SessionSetup
from pipeline.runtimes.onnxruntime.sessions import (
    CPU,
    SIDE_FILE_FOLDER,
    end_profile,
    profile_into,
    provider_list,
    setup_of,
    start_session,
)
from pipeline.runtimes.readings import LayerUsage, Usage

_ARENA = "onnxruntime arena"
_RUNS = 2  # the memory pattern allocates its block in the second run, on top of the first run's
MARK, IN_USE, CHANGE = "mem_in_use_peak", "mem_bytes_in_use", "mem_in_use_delta"
_GRAIN = 256  # the arena rounds a block up to a multiple of this


def memory(model: OnnxModel, batch: Batch, threads: int) -> Usage:
    feed, is_cpu = model.feed(batch, fill=False), device_type(model.device) == "cpu"
    with tight_arena(), running(model, threads, profile=True, adjust=use_shared_arena) as graph:
        with filled_to_its_mark(graph.folder) as filler:
            graph.run(feed)
        events = read_profile(graph, runs=1)[0].nodes
        provider = graph.session.get_providers()[0]
        # A provider that compiles its part of the graph does not use the arena for it.
        counted = _with_statistics(events, provider) if graph.file else []
        start = int(counted[0].args[IN_USE]) - int(counted[0].args[CHANGE]) if counted else 0
        # On the CPU, only the weights that kernels have packed are in the arena.
        packed = start - filler if is_cpu and counted else 0
        weights = packed + _unpacked_bytes(graph, counted if is_cpu else ())
        layers = _layers(graph, events, counted, start)
    made = max((int(event.args[MARK]) - start for event in counted), default=None)
    if is_cpu:
        activations = with_resident(made, _ARENA, _resident_rise(model, feed, threads))
    elif made and run_set_the_mark([event.args for event in counted]):
        activations = Peak(model.device, made, _ARENA)
    else:
        why = (
            "reports a peak that may come from loading" if made else "reports no memory statistics"
        )
        activations = Peak(model.device, None, None, reason=f"{provider} {why}")
    usage = Usage(weights, sum(array.nbytes for array in feed.values()), activations, layers)
    if usage.peak_bytes is not None:
        held, rise = _default_session(model, feed, threads)
        # If there is no figure for the arena, the user turned it off or it reports no statistics.
        taken = held + weights - (packed if is_cpu else weights) if held else rise + weights
        if held or is_cpu:  # a kernel may allocate outside the arena
            usage.default_peak_bytes = max(taken + usage.input_bytes, usage.peak_bytes)
    return usage


def generation_peaks(
    model: OnnxModel, pairs: Sequence[tuple[Batch, Batch]], threads: int, timeout: float | None
) -> list[int]:
    file, own, cache = model.file, setup_of(model), model.cache_names
    beside = {SIDE_FILE_FOLDER: str(file.path.parent)} if file.path else {}
    setup = SessionSetup(session_options={**own.session_options, **beside})
    feeds = [
        (model.feed(prompt), {k: it for k, it in model.feed(step).items() if k not in cache})
        for prompt, step in pairs
    ]
    with scratch.folder() as folder, Child("the measuring process", fork=False) as child:
        # A session that is loaded from bytes would keep a second copy of the weights in them.
        given = file.proto.SerializeToString() if beside else str(file.write(Path(folder, "model")))
        how = given, provider_list("cpu", own), setup, threads, cache, feeds
        return list(child.stream(plain_process.peaks, *how, timeout=timeout))


def _default_session(model: OnnxModel, feed: dict[str, Any], threads: int) -> tuple[int, int]:
    """The size of a default session's arena after a few runs, and the rise of the resident set.

    The arena grows in steps and never shrinks, so its whole size counts.
    """
    with scratch.folder() as folder:
        profiled = partial(profile_into, Path(folder))
        session = start_session(model.file, model.device, threads, setup_of(model), profiled)

        def run() -> None:
            for _ in range(_RUNS):
                session.run(None, feed)

        rise = gauge_rise(run, "cpu")
        own = (it for it in statistics(session) if it.get("provider") == session.get_providers()[0])
        return max((int(it.get("mem_arena_held", 0)) for it in own), default=0), rise


def run_set_the_mark(levels: Sequence[Mapping[str, Any]]) -> bool:
    """Whether the high-water mark comes from the run rather than from loading. It cannot be reset,
    so it must have risen during the run, or that much memory must have been seen in use."""
    marks, in_use = ([int(level[key]) for level in levels] for key in (MARK, IN_USE))
    return max(marks) > marks[0] or max(in_use) >= marks[0]


def _with_statistics(events: Sequence[NodeEvent], provider: str) -> list[NodeEvent]:
    """The provider's events with memory statistics, sorted by end time, when those were read."""
    own = (event for event in events if MARK in event.args and event.args["provider"] == provider)
    return sorted(own, key=lambda event: event.end_us)


def _resident_rise(model: OnnxModel, feed: dict[str, Any], threads: int) -> int:
    run = partial(model.backend.load(model.file, model.device, threads), feed)
    run()
    return gauge_rise(run, "cpu")


def _stored(item: RunNode) -> list[ir.Value]:
    return [value for value in item.node.inputs if value is not None and value.is_initializer()]


def _size(value: ir.Value) -> int:
    return value.const_value.nbytes if value.const_value else 0


def _unpacked_bytes(graph: RunGraph, events: Sequence[NodeEvent]) -> int:
    """The bytes of the weights that no kernel has packed. A kernel frees the original of a weight
    that it packs, and its profile event then leaves that weight out."""
    held = {value for item in graph.nodes for value in _stored(item)}
    for event in events:
        stored = sorted(_stored(event.node), key=_size, reverse=True) if event.node else []
        missing = sum(map(_size, stored)) - int(event.args["parameter_size"])
        for value in stored:
            if _size(value) <= missing:
                missing -= _size(value)
                held.discard(value)
    return sum(map(_size, held))


def _layers(
    graph: RunGraph, events: Sequence[NodeEvent], counted: Sequence[NodeEvent], start: int
) -> list[LayerUsage]:
    rows: dict[Key, LayerUsage] = {}
    row_of: dict[RunNode | None, LayerUsage] = {}
    seen: set[ir.Value] = set()
    for item in graph.nodes:
        scope = item.scope
        key = Key(scope.layer or item.name, scope.call)
        new = LayerUsage(*key, list(scope.covers) or [item.name], scope.op or item.kernel)
        rows[key] = row_of[item] = rows.pop(key, new)
        rows[key].weight_bytes += sum(map(_size, set(_stored(item)) - seen))
        seen.update(_stored(item))
    for event in events:
        if event.node in row_of:
            row_of[event.node].output_bytes = int(event.args["output_size"])
    # The high-water mark cannot be reset, so scratch memory shows only where a layer raises it.
    mark, holder = start, None
    for event in counted:
        row = row_of.get(event.node)
        if int(event.args[MARK]) > mark:
            mark, holder = int(event.args[MARK]), row
        if row is not None:
            row.live_bytes = max(row.live_bytes or 0, int(event.args[IN_USE]) - start)
            row.activation_bytes = mark - start if holder is row else None
    return list(rows.values())


@contextmanager
def tight_arena() -> Iterator[None]:
    """Use an arena that gives each block its exact size. The default one may count up to twice
    that."""
    arena = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    place = onnxruntime.OrtMemoryInfo("Cpu", arena, 0, onnxruntime.OrtMemType.DEFAULT)
    exact = onnxruntime.OrtArenaCfg({"arena_extend_strategy": 1, "max_dead_bytes_per_chunk": 1})
    onnxruntime.create_and_register_allocator(place, exact)
    try:
        yield
    finally:
        # Registering again frees the used arena.
        onnxruntime.create_and_register_allocator(place, exact)


def statistics(session: Any) -> list[dict[str, Any]]:
    """End a session's profiling, and return the arguments of each event."""
    return [event.get("args", {}) for event in end_profile(session)]


def use_shared_arena(options: Any) -> None:
    options.add_session_config_entry("session.use_env_allocators", "1")


@contextmanager
def filled_to_its_mark(folder: Path) -> Iterator[int]:
    """Fill the arena up to its high-water mark, so that any run raises it. Yields the bytes added.

    Packing a weight needs a temporary copy of it. The mark cannot be reset, so a run that needs
    less than that copy would otherwise be given the copy's size.
    """
    session = _filler(folder)
    _fill(session, 0)
    levels = (level for level in statistics(session) if MARK in level)
    gap = next((int(level[MARK]) - int(level[IN_USE]) for level in levels), 0)
    gap += -gap % _GRAIN
    held = _fill(session, gap)
    yield gap
    del held


def _filler(folder: Path) -> Any:
    model = onnx.parser.parse_model(
        '<ir_version: 7, opset_import: ["": 13]> filler (int64[1] size) => (uint8[N] block) '
        "{ block = ConstantOfShape <value = uint8[1] {0}> (size) }"
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.enable_mem_pattern = 1, False
    profile_into(folder, options)
    use_shared_arena(options)
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=[CPU])


def _fill(session: Any, size: int) -> Any:
    """Allocate a block as an OrtValue, which stays in the arena. A numpy array would not."""
    shape = onnxruntime.OrtValue.ortvalue_from_numpy(np.array([size], dtype=np.int64))
    return session.run_with_ort_values(None, {"size": shape})
