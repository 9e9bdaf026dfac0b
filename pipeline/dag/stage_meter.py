"""Measures a stage's time and memory, runs any chosen profiler, and records the figures."""

from __future__ import annotations

import logging
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from pipeline.core import plugins
from pipeline.core.errors import InputError, describe
from pipeline.dag.profiler_choice import ProfilerChoice
from pipeline.profiling.actions.base import Profiler
from pipeline.profiling.actions.cpu_memory import CpuMemoryProfiler
from pipeline.profiling.memory.gauges import gauge_of, resetting_peaks
from pipeline.report.store import files as store
from pipeline.report.store.manifest import ProfilerRecord, StageRecord
from pipeline.stages.base import Context
from pipeline.stages.registry import KINDS

_LOG = logging.getLogger(__name__)
_FOLDER = "profiler"


@contextmanager
def metered(record: StageRecord, context: Context, choice: ProfilerChoice | None) -> Iterator[None]:
    """The chosen profiler is outermost, so that writing its files is not counted as the stage."""
    action, stage = context.stage_id, context.stages[context.stage_id]
    with ExitStack() as stack:
        if choice is not None and choice.covers(action, stage):
            device = getattr(stage, "device", None)
            device = device if isinstance(device, str) else context.device
            stack.enter_context(_chosen(choice, record, action, context.folder / _FOLDER, device))
        if stage.measures_time and gauge_of("cpu").mark is None:
            record.memory_reason = (
                "on this system memory is sampled, which would disturb the timing"
            )
        else:
            stack.enter_context(_memory(record, action))
        stack.enter_context(resetting_peaks(stage.kind in KINDS))  # not in the user's own stage
        stack.enter_context(_duration(record))
        yield


@contextmanager
def _duration(record: StageRecord) -> Iterator[None]:
    start = time.perf_counter()
    try:
        yield
    finally:
        record.seconds = time.perf_counter() - start


@contextmanager
def _memory(record: StageRecord, action: str) -> Iterator[None]:
    _pass_on_peak()
    profiler = CpuMemoryProfiler(reset_peaks=True)
    try:
        with profiler.profile(action):
            yield
    finally:
        (row,) = profiler.result().tables["actions"]
        record.peak_bytes, record.rise_bytes = row["peak_bytes"], row["rise_bytes"]


def _pass_on_peak() -> None:
    """Keeps `time -v` right about the whole run, though each stage resets Linux's peak.

    A child inherits the peak as it starts, and the system reports the most of any descendant.
    """
    if sys.platform == "linux":
        with suppress(OSError):
            subprocess.run(["true"], check=False)


@contextmanager
def _chosen(
    choice: ProfilerChoice, record: StageRecord, action: str, folder: Path, device: str
) -> Iterator[None]:
    """Runs the user's chosen profiler. If the profiler fails, the stage still goes on."""
    record.profiler = note = ProfilerRecord(kind=choice.kind)
    profiler = None
    with _noting_failure(note):
        made = plugins.locate(choice.target or choice.kind)
        if not (isinstance(made, type) and issubclass(made, Profiler)):
            raise InputError(f"'{choice.kind}' is not a subclass of profiling.Profiler")
        profiler = made(dirpath=folder, **choice.arguments(device)).__enter__()
        profiler.start(action)
    try:
        yield
    finally:
        if profiler is not None:
            with _noting_failure(note):
                profiler.close()
                result = profiler.result()
                store.write_json(profiler.file(".json"), result)
                note.reason = note.reason or result.summary.get("reason")
        files = sorted(file for file in folder.rglob("*") if file.is_file())
        note.files = [f"{_FOLDER}/{file.relative_to(folder).as_posix()}" for file in files]


@contextmanager
def _noting_failure(note: ProfilerRecord) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _LOG.exception("the profiler failed")
        note.reason = note.reason or describe(error)
