"""`profile_ops`: the time, memory and FLOPs of each layer, from its runtime's own profiler."""

import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from pipeline.analysis.inputs import Models, analysis
from pipeline.analysis.lineup import common_batch_size, line_up
from pipeline.analysis.ranges.tensor_files import made_folder
from pipeline.analysis.speed.attempts import attempt, not_measured, require_any
from pipeline.analysis.speed.options import ProfileOpsOptions
from pipeline.core import progress
from pipeline.core.results import NO_LAYER, Finding, Result, Row
from pipeline.data.batch import Batch
from pipeline.models.base import Model
from pipeline.profiling.actions.files import file_stem, worker_name
from pipeline.profiling.ops.events import Detail, Plan, Window
from pipeline.profiling.ops.merging import Merged, trace_suffix, write_trace
from pipeline.runtimes.readings import renamed

_SCHEDULE = ("skip_first", "wait", "warmup", "active", "repeat")
_OFTEN_EMPTY = {
    "shapes": ["model", "layer", "call", "kernel", "shapes"],
    "not_measured": ["model", "figure", "reason"],
    "not_profiled": ["model", "reason"],
    "files": ["model", "content", "file"],
}


@analysis(ProfileOpsOptions)
def profile_ops(models: Models, data: Any, options: ProfileOpsOptions) -> Result:
    """Profile one batch on each model. A step of the schedule is one call.

    Traces and flame-graph stacks are written only with a `folder`. Raises DeviceAbsentError when no
    model can use the device.
    """
    named, stream = line_up(models, data, structure_only=True)
    batch = stream.first()
    if size := options.batch_size or common_batch_size(named):
        batch = stream.with_batch_size(size).first().resized(size)
    switches = {field.name: getattr(options, field.name) for field in dataclasses.fields(Detail)}
    detail = Detail.of(options.preset, **switches)
    threads = options.threads or torch.get_num_threads()
    given = {key: count for key in _SCHEDULE if (count := getattr(options, key)) is not None}
    plan = Plan(**given, may_shorten=not given, threads=threads, detail=detail)
    folder = None if options.folder is None else made_folder(Path(options.folder))
    tables: dict[str, list[Row]] = {n: [] for n in ("totals", "layers", "operators", *_OFTEN_EMPTY)}
    findings, attempts, stems = [], [], set[str]()
    for name, model in options.applied_to(named).items():
        progress.announce(f"profiling {name}")
        device = options.device_of(model)
        attempts.append((name, it := attempt(profiled, model, device, batch, plan)))
        if it.reason is not None:
            findings.append(_not_profiled(name, it.reason, it.status))
            tables["not_profiled"].append({"model": name, "reason": it.reason})
            continue
        merged = Merged(windows := it.value)
        gaps = _gaps(merged, detail)
        totals = {"runtime": model.runtime, "device": device, "provider": windows[0].provider}
        totals |= {"threads": plan.threads, "batch_size": len(batch), "simulated": model.simulated}
        totals |= _totals(merged, gaps)
        labels = {"device": device, "simulated": model.simulated}
        own = {
            "totals": [totals],
            "layers": [row | labels for row in merged.layer_rows()],
            "operators": merged.operator_rows(),
            "shapes": merged.shape_rows(),
            "not_measured": [{"figure": figure, "reason": why} for figure, why in gaps.items()],
        }
        if folder is not None:
            stem = folder / _new_stem(name, options.worker or worker_name(), stems)
            own["files"] = list(_write(stem, windows, merged, options))
        for table, rows in own.items():
            tables[table] += [{"model": name, **row} for row in rows]
        if reason := gaps.get("layer"):
            findings.append(_unnamed(name, totals["no_layer_share"], reason))
    require_any(attempts)
    summary = {"device": options.device or "cpu", "threads": plan.threads, "batch_size": len(batch)}
    # If a slow model got fewer steps, the summary cannot state one schedule.
    is_kept = all(row["steps"] == plan.active * plan.repeat for row in tables["totals"])
    summary |= {key: getattr(plan, key) if is_kept else None for key in _SCHEDULE}
    summary["input_shapes"] = [list(tensor.shape) for tensor in batch.inputs]
    summary |= {"preset": options.preset, **dataclasses.asdict(detail)}
    return Result(
        kind="profile_ops", summary=summary, tables=tables, findings=findings, columns=_OFTEN_EMPTY
    )


def profiled(model: Model, device: str, batch: Batch, plan: Plan) -> list[Window]:
    """The model's profile, under the user's names for its layers."""
    windows = model.backend.profile(model.on(device), batch, plan)
    for window in windows if model.name_map else ():
        window.steps = [[renamed(event, model.name_map) for event in step] for step in window.steps]
    return windows


def _not_profiled(model: str, reason: str, status: str) -> Finding:
    if status != "failed":
        return not_measured(model, "by a profiler", reason, status)
    message = f"not profiled: {reason}"
    return Finding(code="profile_failed", severity="error", model=model, message=message)


def _unnamed(model: str, share: Any, reason: str) -> Finding:
    said = f"{share:.0%} of the time could not be assigned to a layer: {reason}"
    advice = (
        "The table `operators` still shows that time by kernel. If the module is compiled, profile "
        "it without `torch.compile`."
    )
    return Finding(code="unnamed_time", severity="info", model=model, message=said, advice=advice)


def _totals(merged: Merged, gaps: dict[str, str]) -> Row:
    unnamed = (tally.total_ms for (layer, _), tally in merged.layers.items() if layer == NO_LAYER)
    return {
        "steps": merged.steps,
        **merged.whole.figures(merged.steps),
        **({"flops": None} if "flops" in gaps else {}),
        **{f"{role}_share": share for role, share in merged.role_shares().items()},
        "no_layer_share": merged.share(sum(unnamed)),
    }


def _gaps(merged: Merged, detail: Detail) -> dict[str, str]:
    """Why a figure is null, or means less than its name says."""
    gaps = dict(merged.not_measured)
    if not detail.memory:
        gaps["allocated_bytes"] = "`memory` is off"
    if not detail.flops:
        gaps["flops"] = "`flops` is off"
    elif merged.whole.uncounted:
        gaps["flops"] = merged.whole.uncounted
    elif "layer" in gaps:
        gaps["flops"] = "the operators without a layer may include convs or matrix products"
    elif "flops" not in merged.whole.amounts:
        gaps.setdefault("flops", "the model runs no conv and no matrix product")
    if merged.steps == 1:
        gaps["ucl_ms"] = "the spread cannot be computed from one step"
    return gaps


def _new_stem(model: str, worker: str | None, taken: set[str]) -> str:
    """A unique file stem. Two model names may differ only in case or in characters that files
    forbid."""
    stems = (file_stem(model, str(number or ""), worker) for number in itertools.count())
    stem = next(stem for stem in stems if stem.lower() not in taken)
    taken.add(stem.lower())
    return stem


def _write(
    stem: Path, windows: list[Window], merged: Merged, options: ProfileOpsOptions
) -> Iterator[Row]:
    if options.trace:
        path = Path(f"{stem}{trace_suffix(options.gzip)}")
        write_trace(path, [window.trace for window in windows])
        yield {"content": "Chrome trace", "file": path.name}
    merged.write_stacks(path := Path(f"{stem}.layers.folded"))
    yield {"content": "flame graph by layer", "file": path.name}
    if any(stack for _, stack, _ in merged.stacks):
        merged.write_stacks(path := Path(f"{stem}.python.folded"), by_python_call=True)
        yield {"content": "flame graph by Python call", "file": path.name}
