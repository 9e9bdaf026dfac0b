"""`profile_ops`: the time, memory and FLOPs of each layer, from its runtime's own profiler."""

import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from pydantic import NonNegativeInt, PositiveInt

from pipeline.analysis.inputs import Models, checks_options
from pipeline.analysis.lineup import common_batch_size, line_up
from pipeline.analysis.ranges.tensor_files import made_folder
from pipeline.analysis.speed.onnx_profile import record_onnx
from pipeline.analysis.speed.op_profile_rows import ModelProfile
from pipeline.core import progress
from pipeline.core.errors import DeviceAbsentError, InputError, describe
from pipeline.core.results import NO_LAYER, Finding, Result, Row
from pipeline.data.batch import Batch
from pipeline.models.base import Model
from pipeline.models.device_names import device_type
from pipeline.models.name_map import NameMap
from pipeline.models.onnx.model import OnnxModel
from pipeline.profiling.actions.files import file_stem, worker_name
from pipeline.profiling.ops import files
from pipeline.profiling.ops.events import Event, Window
from pipeline.profiling.ops.merging import Merged
from pipeline.profiling.ops.plan import Detail, Plan, Preset
from pipeline.profiling.ops.torch_runtime import record_torch
from pipeline.runtimes.onnxruntime.session_setup import (
    ProviderOptions,
    SessionOptions,
    SessionSetup,
)

_OFTEN_EMPTY = {
    "shapes": ["model", "layer", "call", "kernel", "shapes"],
    "not_measured": ["model", "figure", "reason"],
    "not_profiled": ["model", "reason"],
    "files": ["model", "content", "file"],
}
_TABLES = ("totals", "layers", "operators", *_OFTEN_EMPTY)


@checks_options
def profile_ops(
    models: Models,
    data: Any,
    *,
    device: str = "cpu",
    threads: PositiveInt | None = None,
    batch_size: PositiveInt | None = None,
    provider: str | None = None,
    provider_options: ProviderOptions | None = None,
    session_options: SessionOptions | None = None,
    skip_first: NonNegativeInt = 2,
    wait: NonNegativeInt = 0,
    warmup: NonNegativeInt = 1,
    active: PositiveInt = 5,
    repeat: PositiveInt = 2,
    preset: Preset = "standard",
    shapes: bool | None = None,
    flops: bool | None = None,
    memory: bool | None = None,
    stacks: bool | None = None,
    trace: bool = True,
    gzip: bool = False,
    worker: str | None = None,
    folder: str | Path | None = None,
) -> Result:
    """Profile one batch on each model. A step of the schedule is one call.

    `shapes`, `flops`, `memory` and `stacks` override the `preset`. Traces and flame-graph stacks
    are written only with a `folder`. Raises DeviceAbsentError when no model can use the device.
    """
    device_type(device)
    named, stream = line_up(models, data, structure_only=True)
    batch = stream.first()
    if batch_size := batch_size or common_batch_size(named):
        batch = stream.with_batch_size(batch_size).first().resized(batch_size)
    detail = Detail.of(preset, shapes=shapes, flops=flops, memory=memory, stacks=stacks)
    schedule = {"skip_first": skip_first, "wait": wait, "warmup": warmup}
    schedule |= {"active": active, "repeat": repeat}
    plan = Plan(**schedule, threads=threads or torch.get_num_threads(), detail=detail)
    setup = SessionSetup(provider, provider_options or {}, session_options or {})
    writer = None if folder is None else _Writer(folder, worker, trace, gzip)
    tables: dict[str, list[Row]] = {name: [] for name in _TABLES}
    findings: list[Finding] = []
    errors: dict[str, Exception] = {}
    for name, model in named.items():
        progress.announce(f"profiling {name}")
        try:
            placed = model.with_options(**vars(setup)).on(model.resolve_device(device))
            windows = _record(placed, batch, plan)
        except Exception as error:
            errors[name] = error
            tables["not_profiled"].append({"model": name, "reason": describe(error)})
            findings.append(_not_profiled(name, error))
            continue
        profile = ModelProfile(name, placed, plan, len(batch), windows)
        for table, rows in profile.tables().items():
            tables[table] += rows
        findings += profile.findings()
        if writer is not None:
            tables["files"] += writer.write(name, windows, profile.merged)
    if len(errors) == len(named):
        _refuse(errors)
    summary = {"device": device, "threads": plan.threads, "batch_size": len(batch), **schedule}
    summary["input_shapes"] = [list(tensor.shape) for tensor in batch.inputs]
    summary |= {"preset": preset, **dataclasses.asdict(detail)}
    return Result(
        kind="profile_ops", summary=summary, tables=tables, findings=findings, columns=_OFTEN_EMPTY
    )


def _record(model: Model, batch: Batch, plan: Plan) -> list[Window]:
    if isinstance(model, OnnxModel):
        windows = record_onnx(model, batch, plan)
    else:
        windows = record_torch(model, batch, plan)
    for window in windows if model.name_map else ():
        window.steps = [[_renamed(e, model.name_map) for e in step] for step in window.steps]
    return windows


def _renamed(event: Event, names: NameMap) -> Event:
    if event.layer == NO_LAYER:
        return event
    covers = tuple(map(names, event.covers))
    return dataclasses.replace(event, layer=names(event.layer), covers=covers)


def _not_profiled(name: str, error: Exception) -> Finding:
    is_absent = isinstance(error, DeviceAbsentError)
    return Finding(
        code="device_absent" if is_absent else "profile_failed",
        severity="warning" if is_absent else "error",
        model=name,
        message=f"not profiled: {describe(error)}",
    )


def _refuse(errors: dict[str, Exception]) -> None:
    failed = {n: error for n, error in errors.items() if not isinstance(error, DeviceAbsentError)}
    if not failed:
        raise next(iter(errors.values()))
    reasons = "; ".join(f"{name}: {describe(error)}" for name, error in failed.items())
    raise InputError(reasons) from next(iter(failed.values()))


class _Writer:
    def __init__(self, folder: str | Path, worker: str | None, trace: bool, gzip: bool) -> None:
        self._folder = made_folder(Path(folder))
        self._worker = worker or worker_name()
        self._trace_suffix = files.trace_suffix(gzip) if trace else None
        self._taken: set[str] = set()

    def write(self, model: str, windows: list[Window], merged: Merged) -> Iterator[Row]:
        stem = self._new_stem(model)
        if self._trace_suffix:
            name = stem + self._trace_suffix
            files.write_trace(self._folder / name, (window.trace for window in windows))
            yield {"model": model, "content": "Chrome trace", "file": name}
        files.write_layer_stacks(self._folder / (name := f"{stem}.layers.folded"), merged)
        yield {"model": model, "content": "flame graph by layer", "file": name}
        if any(stack for _, stack, _ in merged.stacks):
            files.write_python_stacks(self._folder / (name := f"{stem}.python.folded"), merged)
            yield {"model": model, "content": "flame graph by Python call", "file": name}

    def _new_stem(self, model: str) -> str:
        """Two names may differ only in what a file's name cannot hold, or in case."""
        stems = (file_stem(model, str(n or ""), self._worker) for n in itertools.count())
        stem = next(stem for stem in stems if stem.lower() not in self._taken)
        self._taken.add(stem.lower())
        return stem
