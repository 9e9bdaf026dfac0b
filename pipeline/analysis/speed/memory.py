"""`memory`: the most that each model holds while it runs a batch, in all and by layer."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import torch
from pydantic import PositiveFloat, PositiveInt

from pipeline.analysis.inputs import Models, checks_options
from pipeline.analysis.lineup import common_batch_size, line_up
from pipeline.analysis.speed.attempts import not_measured, require_any
from pipeline.core import progress
from pipeline.core.errors import describe
from pipeline.core.results import Finding, Result, Table
from pipeline.data.batch import Batch
from pipeline.models.base import Model
from pipeline.profiling.cases import Attempt, Case, attempt_all
from pipeline.profiling.memory.of_models import layer_usage, usage_meter
from pipeline.profiling.memory.usage import Usage
from pipeline.profiling.timing.pool import input_pool
from pipeline.profiling.timing.settings import Counts, listed
from pipeline.runtimes.onnxruntime.session_setup import (
    ProviderOptions,
    SessionOptions,
    SessionSetup,
)


@dataclass
class MemoryRow:
    model: str
    device: str
    runtime: str
    threads: int
    batch_size: int
    simulated: bool
    peak_bytes: int | None = None
    weight_bytes: int | None = None
    input_bytes: int | None = None
    activation_bytes: int | None = None
    resident_bytes: int | None = None
    method: str | None = None
    isolated: bool | None = None
    reason: str | None = None
    default_peak_bytes: int | None = None


@dataclass
class LayerRow:
    model: str
    batch_size: int
    layer: str
    call: int
    covers: list[str]
    type: str | None
    weight_bytes: int
    output_bytes: int | None
    live_bytes: int | None
    activation_bytes: int | None


@checks_options
def memory(
    models: Models,
    data: Any,
    *,
    device: str = "cpu",
    batch_size: Counts | None = None,
    threads: PositiveInt | None = None,
    by_layer: bool = True,
    provider: str | None = None,
    provider_options: ProviderOptions | None = None,
    session_options: SessionOptions | None = None,
    timeout_seconds: PositiveFloat | None = 600.0,
) -> Result:
    """Measure each model's peak on one batch of each size, in a fresh process.

    `batch_size` defaults to a model's fixed one or else the data's, and `threads` to torch's
    current number. Raises DeviceAbsentError when no model can use the device.
    """
    named, stream = line_up(models, data, structure_only=True)
    setup = SessionSetup(provider, provider_options or {}, session_options or {})
    threads = threads or torch.get_num_threads()
    sizes = listed(batch_size or common_batch_size(named) or len(stream.first()))
    batches = [input_pool(stream, size, 1)[0] for size in sizes]
    places = {
        n: model.with_options(**vars(setup)).resolve_device(device) for n, model in named.items()
    }
    wanted = [(name, batch) for name in named for batch in batches]
    cases = [Case(n, places[n], usage_meter(named[n], batch, threads)) for n, batch in wanted]
    attempts = attempt_all(named, cases, setup, timeout_seconds)
    require_any([(case.model, attempt) for case, attempt in zip(cases, attempts, strict=True)])
    rows: list[MemoryRow] = []
    layers: list[LayerRow] = []
    findings: list[Finding] = []
    for (name, batch), attempt in zip(wanted, attempts, strict=True):
        where = f"at batch size {len(batch)}"
        model = named[name]
        row = MemoryRow(name, places[name], model.runtime, threads, len(batch), model.simulated)
        rows.append(_filled(row, attempt))
        if row.reason is not None:
            findings.append(not_measured(name, where, row.reason, attempt.is_absent))
        if by_layer and attempt.value is not None:
            progress.announce(f"measuring the layers of {name}")
            try:
                layers += list(_layers(row, model, attempt.value, batch))
            except Exception as error:
                findings.append(not_measured(name, f"by layer {where}", describe(error)))
    return Result(
        kind="memory",
        summary={"threads": threads},
        tables={"memory": Table(MemoryRow, rows), "layers": Table(LayerRow, layers)},
        findings=list(dict.fromkeys(findings)),
    )


def _filled(row: MemoryRow, attempt: Attempt) -> MemoryRow:
    row.reason = attempt.reason
    usage: Usage | None = attempt.value
    if usage is not None:
        made = usage.activations
        row.weight_bytes, row.input_bytes = usage.weight_bytes, usage.input_bytes
        row.peak_bytes, row.activation_bytes = usage.peak_bytes, made.peak_bytes
        row.resident_bytes, row.method, row.reason = made.resident_bytes, made.method, made.reason
        row.isolated, row.default_peak_bytes = attempt.isolated, usage.default_peak_bytes
    return row


def _layers(whole: MemoryRow, model: Model, usage: Usage, batch: Batch) -> Iterator[LayerRow]:
    for layer in layer_usage(model, usage, batch, whole.device, whole.threads):
        names: dict[str, Any] = {
            "layer": model.name_map(layer.layer),
            "covers": [*map(model.name_map, layer.covers)],
        }
        yield LayerRow(whole.model, whole.batch_size, **asdict(layer) | names)
