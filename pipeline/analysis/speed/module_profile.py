"""`profile_module`: one submodule alone, and how its time and memory grow with the sequence."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from pipeline.analysis.inputs import Models, analysis
from pipeline.analysis.lineup import line_up
from pipeline.analysis.speed import attempts
from pipeline.analysis.speed.attempts import Attempt
from pipeline.analysis.speed.batches import at_length, batch_sizes, input_pool, sequence_axes
from pipeline.analysis.speed.options import ProfileModuleOptions
from pipeline.core.errors import InputError
from pipeline.core.results import Finding, Result, Row
from pipeline.data.batch import Batch
from pipeline.models.base import Model
from pipeline.profiling.timing.settings import Budget

_STEEP = 1.5  # half way from linear to quadratic
_FIGURES = (
    *("median_ms", "iqr_ms", "runs", "time_exponent", "peak_bytes", "weight_bytes", "input_bytes"),
    *("activation_bytes", "memory_exponent", "method", "isolated", "reason"),
)
_GROWTH = ["model", "layer", "lengths", "time_exponent", "memory_exponent"]
_OTHER_LENGTHS = (
    "An exported model takes other lengths only if the lengths varied in the data that it was "
    "exported with. For text, set `data.max_length=null`."
)


@analysis(ProfileModuleOptions)
def profile_module(models: Models, data: Any, options: ProfileModuleOptions) -> Result:
    """Measure the time and memory of one call of `module`, on the inputs that it receives when the
    whole model runs a batch.

    The batch is cut or repeated to each of `sequence_lengths`. Without them it is used as it is.
    """
    named, stream = line_up(models, data, structure_only=True)
    threads = options.threads or torch.get_num_threads()
    budget = Budget(options.warmup, options.runs, options.max_seconds)
    (batch,) = input_pool(stream, *batch_sizes(options.batch_size, named, stream))
    batches: dict[int | None, Batch] = {None: batch}
    if options.sequence_lengths:
        axes = sequence_axes(stream, options.sequence_axis)
        batches = {n: at_length(batch, axes, n) for n in sorted(options.sequence_lengths)}
    rows, growth, findings, tried = [], [], [], []
    for name, model in options.applied_to(named).items():
        device, own, is_found = options.device_of(model), [], True
        try:
            part = model.backend.find_part(model, options.module, options.call, batch)
        except InputError as error:
            found, is_found = [Attempt.ended_by(error)] * len(batches), False
        else:
            measures = [partial(_measure, part, b, threads, budget) for b in batches.values()]
            found = attempts.attempt_apart(model, device, measures, options.timeout_seconds)
        for (length, given), attempt in zip(batches.items(), found, strict=True):
            if length and is_found and attempt.status == "failed" and _refuses(model, given):
                attempt = replace(attempt, reason=f"{attempt.reason} {_OTHER_LENGTHS}")
            tried.append((name, attempt))
            row = {"model": name, "layer": options.module, "sequence_length": length}
            row |= {"device": device, "runtime": model.runtime, "simulated": model.simulated}
            own.append(row | _figures(attempt))
            if reason := own[-1]["reason"]:
                where = f"at length {length}" if length and is_found else "alone"
                has_no_meter = attempt.value and isinstance(attempt.value[1], str)
                status = "unsupported" if has_no_meter else attempt.status
                findings.append(attempts.not_measured(name, where, str(reason), status))
        noise = [it.value[0].noise for it in found if it.value and it.value[0].noise]
        findings += [attempts.noisy_timing(name, cause) for cause in noise[-1:]]
        rows += own
        if len(timed := [row for row in own if row["runs"]]) > 1:
            growth.append(_growth(timed))
            findings += _steep(*timed[-2:])
    attempts.require_any(tried)
    summary = {"module": options.module, "call": options.call, "batch_size": len(batch)}
    return Result(
        kind="profile_module",
        summary=summary | {"threads": threads},
        tables={"lengths": rows, "growth": growth},
        columns={} if growth else {"growth": _GROWTH},
        findings=list(dict.fromkeys(findings)),
    )


def exponent(points: Sequence[tuple[int, float | None]]) -> float | None:
    """The slope of the least-squares line through (length, figure), both on a log scale."""
    known = [(length, figure) for length, figure in points if figure]
    if len(known) < 2:
        return None
    lengths, figures = np.log(np.array(known, dtype=float)).T
    return float(np.polyfit(lengths, figures, deg=1)[0])


def _measure(part: Any, batch: Batch, threads: int, budget: Budget, model: Model) -> Any:
    return model.backend.measure_part(model, part, batch, threads, budget)


def _refuses(model: Model, batch: Batch) -> bool:
    """Whether an exported model refuses the batch's shapes, which it checks before it runs."""
    return bool(attempts.attempt(model.backend.inputs, model, batch).reason)


def _figures(attempt: Attempt) -> Row:
    row = dict.fromkeys(_FIGURES) | {"reason": attempt.reason, "isolated": attempt.isolated}
    if attempt.value:
        timing, usage = attempt.value
        row |= {"median_ms": timing.median_ms, "iqr_ms": timing.iqr_ms, "runs": timing.runs}
        row |= {"reason": usage} if isinstance(usage, str) else usage.columns()
    return row


def _growth(rows: Sequence[Row]) -> Row:
    """Fit the exponents over all lengths, and give each row the exponents since the previous
    length."""
    for pair in itertools.pairwise(rows):
        pair[1].update(_exponents(pair))
    lengths = [row["sequence_length"] for row in rows]
    labels = {"model": rows[0]["model"], "layer": rows[0]["layer"], "lengths": lengths}
    return labels | _exponents(rows)


def _exponents(rows: Sequence[Row]) -> Row:
    columns = {"time_exponent": "median_ms", "memory_exponent": "activation_bytes"}
    return {
        name: exponent([(row["sequence_length"], row[column]) for row in rows])
        for name, column in columns.items()
    }


def _steep(before: Row, last: Row) -> Iterator[Finding]:
    """A note on steep growth of memory. Time is not judged, since two noisy timings give any
    slope."""
    if (slope := last["memory_exponent"] or 0) >= _STEEP:
        yield Finding(
            code="superlinear_memory",
            severity="info",
            model=last["model"],
            layer=last["layer"],
            message=f"the activation memory of {last['layer']} grows as length^{slope:.1f} between "
            f"the lengths {before['sequence_length']} and {last['sequence_length']}, so long "
            "inputs need much more memory",
            advice="This is typical of attention that builds its whole matrix of scores. A fused "
            "kernel, such as torch's `scaled_dot_product_attention`, avoids it.",
        )
