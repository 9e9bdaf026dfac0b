"""`memory`: the most that each model holds while it runs a batch, in total and by layer."""

from dataclasses import asdict, fields
from functools import partial
from typing import Any

import torch

from pipeline.analysis.inputs import Models, analysis
from pipeline.analysis.lineup import line_up
from pipeline.analysis.speed.attempts import attempt, attempt_apart, not_measured, require_any
from pipeline.analysis.speed.batches import batch_sizes, input_pool
from pipeline.analysis.speed.options import MemoryOptions
from pipeline.core import progress
from pipeline.core.measurements import measured
from pipeline.core.results import Result
from pipeline.data.batch import Batch
from pipeline.models.base import Model
from pipeline.runtimes.readings import LayerUsage, Usage, renamed

_FIGURES = (
    *("peak_bytes", "weight_bytes", "input_bytes", "activation_bytes", "resident_bytes"),
    *("method", "isolated", "reason", "default_peak_bytes"),
)
_LAYER_COLUMNS = ["model", "batch_size", *(field.name for field in fields(LayerUsage))]


@analysis(MemoryOptions)
def memory(models: Models, data: Any, options: MemoryOptions) -> Result:
    """Measure each model's peak on one batch of each size, in a fresh process.

    Raises DeviceAbsentError when no model can use the device.
    """
    named, stream = line_up(models, data, structure_only=True)
    threads = options.threads or torch.get_num_threads()
    batches = [input_pool(stream, n)[0] for n in batch_sizes(options.batch_size, named, stream)]
    rows, layers, findings, attempts = [], [], [], []
    for name, model in options.applied_to(named).items():
        progress.announce(f"measuring {name}")
        device = options.device_of(model)
        measures = [partial(_usage, batch, threads) for batch in batches]
        found = attempt_apart(model, device, measures, options.timeout_seconds)
        for batch, it in zip(batches, found, strict=True):
            attempts.append((name, it))
            usage, where = it.value, f"at batch size {len(batch)}"
            row = {"model": name, "device": device, "runtime": model.runtime, "threads": threads}
            row |= {"batch_size": len(batch), "simulated": model.simulated}
            rows.append(row := row | dict.fromkeys(_FIGURES))
            row |= {"reason": it.reason, "isolated": it.isolated}
            if usage:
                row |= usage.columns() | {"default_peak_bytes": usage.default_peak_bytes}
                row["resident_bytes"] = usage.activations.resident_bytes
            if reason := row["reason"]:
                findings.append(not_measured(name, where, str(reason), it.status))
            if usage and options.by_layer:
                own = attempt(_layers, model, device, batch, threads, usage)
                labels = {"model": name, "batch_size": len(batch)}
                layers += [labels | asdict(renamed(one, model.name_map)) for one in own.value or ()]
                if own.reason:
                    findings.append(not_measured(name, f"by layer {where}", own.reason))
    require_any(attempts)
    return Result(
        kind="memory",
        summary={"threads": threads},
        tables={"memory": rows, "layers": layers},
        columns={} if layers else {"layers": _LAYER_COLUMNS},
        measurements=measured(rows, "peak_bytes", "default_peak_bytes"),
        findings=list(dict.fromkeys(findings)),
    )


def _usage(batch: Batch, threads: int, model: Model) -> Usage:
    return model.backend.memory(model, batch, threads)


def _layers(
    model: Model, device: str, batch: Batch, threads: int, usage: Usage
) -> list[LayerUsage]:
    """A model may have to run again in this process, since only here does it have the layer names
    that it took from the other models."""
    if usage.layers is not None:
        return usage.layers
    return model.backend.layer_memory(model.on(device), batch, threads)
