"""`latency`: how long a batch takes on each model, and whether the difference is real."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from pipeline.analysis.inputs import Models, checks_options, named_models
from pipeline.analysis.lineup import common_batch_size
from pipeline.analysis.speed import rows as tables
from pipeline.analysis.speed.findings import not_timed_findings, timing_findings
from pipeline.analysis.speed.rows import Condition, NotTimedRow, SampleRow, TimingRow
from pipeline.analysis.speed.slowness import explain_slowness
from pipeline.core import progress
from pipeline.core.errors import DeviceAbsentError, InputError, did_you_mean
from pipeline.core.results import Result, Table
from pipeline.data.loading import as_data
from pipeline.models.base import Model
from pipeline.profiling.timing.measure import Case, Setup
from pipeline.profiling.timing.pool import input_pool
from pipeline.profiling.timing.settings import (
    Budget,
    Counts,
    CudaLaunch,
    StreamName,
    Sync,
    TorchRuntimes,
    listed,
)
from pipeline.profiling.timing.supervision import measure_cases
from pipeline.runtimes.onnxruntime.session_setup import (
    ProviderOptions,
    SessionOptions,
    SessionSetup,
)

_COMPILED = "torch.compile"


@checks_options
def latency(
    models: Models,
    data: Any,
    *,
    device: str = "cpu",
    threads: Counts | None = None,
    batch_size: Counts | None = None,
    warmup: NonNegativeInt = 5,
    runs: PositiveInt | None = 200,
    max_seconds: PositiveFloat | None = 2.0,
    pool_size: PositiveInt = 4,
    torch_runtime: TorchRuntimes = "eager",
    compile_options: dict[str, Any] | None = None,
    provider: str | None = None,
    provider_options: ProviderOptions | None = None,
    session_options: SessionOptions | None = None,
    sync: Sync = "each",
    stream: StreamName = "default",
    cuda_graph: bool = False,
    timeout_seconds: PositiveFloat | None = 600.0,
) -> Result:
    """Time each model at each batch size and thread count, in a subprocess for each runtime.

    `batch_size` defaults to a model's fixed one or else the data's, and `threads` to torch's
    current number. A model's runs end at `runs` or `max_seconds`. Raises DeviceAbsentError when no
    model can use the device, and InputError when none could be timed.
    """
    session = SessionSetup(provider, provider_options or {}, session_options or {})
    setup = Setup(
        device, Budget(warmup, runs, max_seconds), CudaLaunch(sync, stream, cuda_graph), session
    )
    named = {
        name: model.with_options(**vars(session)) for name, model in named_models(models).items()
    }
    torch_runtimes = [torch_runtime] if isinstance(torch_runtime, str) else torch_runtime
    groups = list(_groups(named, setup, torch_runtimes, compile_options or {}))
    samples = as_data(data, next(iter(named.values())), structure_only=True)
    sizes = listed(batch_size or common_batch_size(named) or len(samples.first()))
    pools = {size: input_pool(samples, size, pool_size) for size in sizes}
    counts = listed(threads or torch.get_num_threads())
    cases = [Case(pools[size], count) for size in sizes for count in counts]

    timed: list[TimingRow] = []
    raw: list[SampleRow] = []
    missing: list[NotTimedRow] = []
    for runtime, group, own in groups:
        progress.announce(f"timing on {runtime}")
        outcomes, isolated = _measure(group, cases, own, timeout_seconds)
        for case, outcome in zip(cases, outcomes, strict=True):
            condition = Condition(own.device, runtime, case.threads, len(case.pool[0]))
            timed += tables.timing_rows(group, outcome, condition, isolated)
            raw += tables.sample_rows(outcome, condition)
            missing += tables.not_timed_rows(outcome, condition)
    if not timed:
        raise _why_none(missing)
    timed.sort(key=lambda row: list(named).index(row.model))

    def explain(row: TimingRow) -> tuple[str, str] | None:
        if row.runtime == _COMPILED:  # a profile would be of the eager call
            return None
        found = explain_slowness(
            named[row.model], pools[row.batch_size][0], row.threads, row.device, named.values()
        )
        return (found.sentence, found.advice) if found else None

    return Result(
        kind="latency",
        summary={
            "device": _one_or_all([row.device for row in timed]),
            "threads": _one_or_all(counts),
            "batch_size": _one_or_all(sizes),
            "warmup": warmup,
            "sample_shapes": [tensor.shape[1:] for tensor in pools[sizes[0]][0].inputs],
        },
        tables={
            "timings": Table(TimingRow, timed),
            "not_timed": Table(NotTimedRow, missing),
            "samples": Table(SampleRow, raw),
        },
        findings=[*timing_findings(timed, explain), *not_timed_findings(missing, timed)],
    )


def _groups(
    named: Mapping[str, Model],
    setup: Setup,
    torch_runtimes: Sequence[str],
    compile_options: Mapping[str, Any],
) -> Iterator[tuple[str, dict[str, Model], Setup]]:
    """The models that are timed side by side: those of one runtime on one device."""
    _check_compile_options(compile_options, torch_runtimes)
    groups: dict[tuple[str, str], dict[str, Model]] = {}
    for name, model in named.items():
        groups.setdefault((model.runtime, model.resolve_device(setup.device)), {})[name] = model
    for (runtime, device), group in groups.items():
        own = replace(setup, device=device)
        if runtime != "torch" or "eager" in torch_runtimes:
            yield runtime, group, own
        if runtime == "torch" and "compile" in torch_runtimes:
            yield _COMPILED, group, replace(own, compile_options=compile_options)


def _check_compile_options(options: Mapping[str, Any], torch_runtimes: Sequence[str]) -> None:
    if options and "compile" not in torch_runtimes:
        raise InputError("`compile_options` needs `torch_runtime: compile`")
    known = [name for name in inspect.signature(torch.compile).parameters if name != "model"]
    for key in options:
        if key not in known:
            raise InputError(f"compile_options.{key}: unknown key. {did_you_mean(key, known)}")


def _measure(
    models: Mapping[str, Model], cases: Sequence[Case], setup: Setup, timeout_seconds: float | None
) -> tuple[list[Case], bool]:
    absent = {}
    for name, model in models.items():
        try:
            model.require_device(setup.device)
        except DeviceAbsentError as error:
            absent[name] = str(error)
    present = {name: model for name, model in models.items() if name not in absent}
    outcomes, isolated = measure_cases(present, cases, setup, timeout_seconds)
    return [replace(case, absent=absent | case.absent) for case in outcomes], isolated


def _why_none(missing: Sequence[NotTimedRow]) -> Exception:
    if failures := dict.fromkeys(f"{row.model}: {row.reason}" for row in missing if row.failed):
        return InputError("; ".join(failures))
    return DeviceAbsentError(missing[0].reason)


def _one_or_all(values: Sequence[Any]) -> Any:
    distinct = list(dict.fromkeys(values))
    return distinct[0] if len(distinct) == 1 else distinct
