"""`latency`: how long a batch takes on each model, and whether the difference is real."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from pipeline.analysis.inputs import Models, analysis, named_models, on_this_processor
from pipeline.analysis.scores.findings import provider_findings
from pipeline.analysis.speed.attempts import Attempt, noisy_timing, require_any
from pipeline.analysis.speed.batches import batch_sizes, input_pool, listed
from pipeline.analysis.speed.generation import Generation, generation_measurements
from pipeline.analysis.speed.options import LatencyOptions
from pipeline.analysis.speed.side_by_side import Case, time_models
from pipeline.analysis.speed.slowness import Slowness, explain_slowness
from pipeline.core import progress
from pipeline.core.errors import InputError, did_you_mean
from pipeline.core.measurements import TIMINGS, measured
from pipeline.core.results import Finding, Result, Row
from pipeline.data.loading import as_data
from pipeline.models.base import Model
from pipeline.models.cut.pairing import cut_alike
from pipeline.models.onnx.model import has_kv_cache
from pipeline.profiling.memory.heap import return_freed_blocks
from pipeline.profiling.timing.figures import Timing
from pipeline.profiling.timing.settings import Budget, Launch
from pipeline.report.decisions.wording import TRY_RUNTIMES
from pipeline.report.formats import counted

_COMPILED = "torch.compile"
_FIRST_COLUMNS = (
    *("model", "device", "runtime", "threads", "simulated", "isolated", "batch_size", "runs"),
    *("median_ms", "mean_ms", "p90_ms", "p99_ms", "iqr_ms", "sample_ms", "fps"),
)
_NOT_TIMED = ["model", "reason", "runtime", "threads", "batch_size", "failed"]
_GENERAL_ADVICE = (
    "Float fallbacks, 16-bit activations, very small layers and dynamically quantized convs can "
    "all cost more in conversions than integer kernels save. Run `+experiment=profile` to see the "
    "time of each layer."
)


@analysis(LatencyOptions)
def latency(models: Models, data: Any, options: LatencyOptions) -> Result:
    """Time each model at each batch size and thread count, side by side in a fresh process.

    Raises DeviceAbsentError when no model can use the device, and InputError when none was timed.
    """
    _check_compile_options(options)
    named = named_models(models)
    named, stream = cut_alike(named, as_data(data, next(iter(named.values())), structure_only=True))
    for decoder in filter(has_kv_cache, named.values()):
        decoder.unload()  # an idle session here would hold as much as the one that is timed
        return_freed_blocks()
    named = options.applied_to(named)
    sizes = batch_sizes(options.batch_size, named, stream)
    decoders = list(filter(has_kv_cache, named.values()))
    text = Generation(named, stream.first(), options) if decoders else None
    pools = {} if text else {size: input_pool(stream, size, options.pool_size) for size in sizes}
    counts = listed(options.threads or torch.get_num_threads())
    budget = Budget(options.warmup, options.runs, options.max_seconds)
    timed, samples, missing, attempts = [], [], [], list[tuple[str, Attempt]]()
    for (way, device), group in _groups(named, options).items():
        runtimes = {name: way or it.runtime for name, it in group.items()}
        progress.announce(f"timing on {', '.join(dict.fromkeys(runtimes.values()))}")
        compiling = (options.compile_options or {}) if way == _COMPILED else None
        how = device, options.sync, options.stream, options.cuda_graph, compiling
        each = [(size, Launch(count, *how)) for size in sizes for count in counts]
        cases = [text.case(n, it, budget) if text else Case(pools[n], it) for n, it in each]
        outcomes = time_models(group, cases, budget, options.timeout_seconds)
        for (size, launch), case, outcome in zip(each, cases, outcomes, strict=True):
            attempts += outcome.items()
            for name, it in outcome.items():
                where = {"runtime": runtimes[name], "threads": launch.threads, "batch_size": size}
                own: Row = {"model": name, **where}
                if it.reason is not None:
                    missing.append({"model": name, "reason": it.reason, **where})
                    missing[-1]["failed"] = it.status != "absent"
                    continue
                labels = own | {"simulated": group[name].simulated, "isolated": it.isolated}
                timing, more = text.read(labels, case, it.value) if text else (it.value, {})
                timed.append(_row(labels, timing) | more)
                for number, calls in enumerate(timing.rounds_ms if timed[-1]["runs"] else ()):
                    samples += [own | {"round": number, "ms": ms} for ms in calls]
    require_any(attempts)
    timed.sort(key=lambda row: list(named).index(row["model"]))

    def explain(row: Row) -> Slowness | None:
        if row["runtime"] == _COMPILED:  # a profile would be of the eager call
            return None
        model, size = named[row["model"]], row["batch_size"]
        batch = text.step(model, size, text.lengths[0]) if text else pools[size][0]
        among = decoders or named.values()
        return explain_slowness(model, batch, row["threads"], row["device"], among)

    if text:
        facts: Row = {"context_lengths": text.lengths}
        figures = [it for row in timed for it in generation_measurements(row)]
    else:
        facts = {"sample_shapes": [list(it.shape[1:]) for it in pools[sizes[0]][0].inputs]}
        figures = measured(timed, *TIMINGS, conditions=facts)
    figures += measured(_common(timed), "common_speedup", conditions={} if text else facts)
    summary = {"device": [row["device"] for row in timed], "threads": counts, "batch_size": sizes}
    contexts = {"contexts": text.rows} if text else {}
    findings = [*_findings(timed, explain, named), *_not_timed(missing, timed)]
    return Result(
        kind="latency",
        summary={key: _one_or_all(values) for key, values in summary.items()}
        | {"warmup": options.warmup, **facts},
        tables={"timings": timed, **contexts, "not_timed": missing, "samples": samples},
        columns={} if missing else {"not_timed": _NOT_TIMED},
        measurements=figures + measured(missing, "speedup"),
        findings=findings + list(text.findings() if text else ()),
    )


def _groups(
    named: Mapping[str, Model], options: LatencyOptions
) -> dict[tuple[str, str], dict[str, Model]]:
    """Group the models that are timed side by side. Deployed models are grouped by device, whatever
    their runtime. Torch models do not ship, so they form separate groups for eager and compiled."""
    torch_ways = {"eager": "torch", "compile": _COMPILED}
    groups: dict[tuple[str, str], dict[str, Model]] = defaultdict(dict)
    # A group's first model is its reference, which for a language model must decode too.
    for name, model in sorted(named.items(), key=lambda it: not has_kv_cache(it[1])):
        ways = [runtime for way, runtime in torch_ways.items() if way in options.torch_runtime]
        for runtime in ways if model.runtime == "torch" else [""]:
            groups[runtime, options.device_of(model)][name] = model
    return groups


def _check_compile_options(options: LatencyOptions) -> None:
    known = [name for name in inspect.signature(torch.compile).parameters if name != "model"]
    for key in options.compile_options or ():
        if key not in known:
            raise InputError(f"compile_options.{key}: unknown key. {did_you_mean(key, known)}")


def _row(labels: Row, timing: Timing) -> Row:
    size, median = labels["batch_size"], timing.median_ms
    rates = {"sample_ms": median / size, "fps": 1000 * size / median if median else None}
    row = dict.fromkeys(_FIRST_COLUMNS) | vars(timing) | labels | rates
    del row["rounds_ms"]
    return row


def _common(rows: Sequence[Row]) -> Iterator[Row]:
    """The rows that have a common speed-up, each with that speed-up's reference and noise."""
    noises = {(it["model"], it["batch_size"], it["threads"]): it["noise"] for it in rows}
    for it in (it for it in rows if it["common_speedup"]):
        noise = it["noise"] or noises[it["common_reference"], it["batch_size"], it["threads"]]
        yield it | {"reference": it["common_reference"], "noise": noise, "reason": None}


def _one_or_all(values: Sequence[Any]) -> Any:
    distinct = list(dict.fromkeys(values))
    return distinct[0] if len(distinct) == 1 else distinct


def _findings(
    rows: Sequence[Row], explain: Callable[[Row], Slowness | None], named: Mapping[str, Model]
) -> Iterator[Finding]:
    """A model gets one finding for each cause, however many of its rows share that cause."""
    for model in dict.fromkeys(row["model"] for row in rows):
        own = [row for row in rows if row["model"] == model]
        real = [row for row in own if not row["simulated"]]
        slower = sorted((r for r in real if r["verdict"] == "slower"), key=lambda r: r["speedup"])
        if slower:
            worst, why = slower[0], explain(slower[0])
            message = (
                "{model} {verb} at {speedup:.2f}× the speed of {reference} on {device} (95% "
                "interval {speedup_low:.2f} to {speedup_high:.2f})"
            ).format(**worst, verb="decodes" if "context_length" in worst else "runs")
            # Other runtimes refuse the recipes of language models.
            elsewhere = "" if "context_length" in worst else f" {TRY_RUNTIMES}"
            found = Finding(
                code="slower",
                severity="warning",
                model=model,
                message=message + _where(slower, len(own)) + (f". {why.sentence}" if why else ""),
                advice=(why.advice if why else _GENERAL_ADVICE) + elsewhere,
                cause=why and why.cause,
            )
            yield from on_this_processor([found], named[model])
        if noisy := [row for row in real if row["noise"]]:
            yield noisy_timing(model, noisy[0]["noise"] + _where(noisy, len(own)))
        yield from provider_findings(own)
        if not own[0]["isolated"]:
            yield Finding(
                code="timed_in_process",
                severity="info",
                model=model,
                message="the model was timed in the main process, because a model of its runtime "
                "could not be saved for a fresh process. The run's other work may have affected "
                "the timing",
            )


def _not_timed(rows: Sequence[Row], timed: Sequence[Row]) -> Iterator[Finding]:
    for model, reason in dict.fromkeys((row["model"], row["reason"]) for row in rows):
        own = [row for row in rows if (row["model"], row["reason"]) == (model, reason)]
        is_only_some = len(own) < sum(row["model"] == model for row in (*rows, *timed))
        cases = f" ({'; '.join(map(_condition, own))})" if is_only_some else ""
        yield Finding(
            code="timing_failed" if own[0]["failed"] else "device_absent",
            severity="error" if own[0]["failed"] else "warning",
            model=model,
            message=f"not timed{cases}: {reason}",
        )


def _where(rows: Sequence[Row], of: int) -> str:
    others = f" and in {len(rows) - 1} more of its {of} rows" if len(rows) > 1 else ""
    return f", with {_condition(rows[0])}{others}" if of > 1 else ""


def _condition(row: Row) -> str:
    return f"{row['runtime']}, batch {row['batch_size']}, {counted(row['threads'], 'thread')}"
