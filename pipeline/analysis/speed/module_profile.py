"""`profile_module`: one submodule alone, and how its time and memory grow with the sequence."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from pipeline.analysis.inputs import Models, checks_options
from pipeline.analysis.lineup import common_batch_size, line_up
from pipeline.analysis.speed.attempts import not_measured, require_any
from pipeline.analysis.speed.growth import exponent
from pipeline.core.errors import InputError
from pipeline.core.results import Finding, Result, Table
from pipeline.profiling.cases import Attempt, Case, attempt_all
from pipeline.profiling.parts.finding import find_part
from pipeline.profiling.parts.lengths import sequence_axes
from pipeline.profiling.parts.measuring import Effort, PartFigures, measure_part
from pipeline.profiling.timing.pool import input_pool
from pipeline.profiling.timing.settings import Budget
from pipeline.runtimes.onnxruntime.session_setup import (
    ProviderOptions,
    SessionOptions,
    SessionSetup,
)

_STEEP = 1.5  # half way from linear to quadratic
_WRONG_SHAPE = re.compile(r"input '.*' must have shape")  # how an exported model refuses one


@dataclass
class LengthRow:
    model: str
    layer: str
    sequence_length: int | None
    device: str
    runtime: str
    simulated: bool
    median_ms: float | None = None
    iqr_ms: float | None = None
    runs: int | None = None
    time_exponent: float | None = None
    peak_bytes: int | None = None
    weight_bytes: int | None = None
    input_bytes: int | None = None
    activation_bytes: int | None = None
    memory_exponent: float | None = None
    method: str | None = None
    isolated: bool | None = None
    reason: str | None = None


@dataclass
class GrowthRow:
    model: str
    layer: str
    lengths: list[int]
    time_exponent: float | None
    memory_exponent: float | None


@checks_options
def profile_module(
    models: Models,
    data: Any,
    *,
    module: Annotated[str, Field(min_length=1)],
    sequence_lengths: Annotated[list[PositiveInt], Field(min_length=1)] | None = None,
    sequence_axis: int | dict[str | int, int | list[int]] | None = None,
    call: NonNegativeInt = 0,
    device: str = "cpu",
    batch_size: PositiveInt | None = None,
    threads: PositiveInt | None = None,
    warmup: NonNegativeInt = 3,
    runs: PositiveInt = 50,
    max_seconds: PositiveFloat = 1.0,
    provider: str | None = None,
    provider_options: ProviderOptions | None = None,
    session_options: SessionOptions | None = None,
    timeout_seconds: PositiveFloat | None = 600.0,
) -> Result:
    """Time and measure one call of `module`, on what it gets when the whole model runs a batch.

    The batch is brought to each of `sequence_lengths`, or else is used as it is.
    """
    named, stream = line_up(models, data, structure_only=True)
    setup = SessionSetup(provider, provider_options or {}, session_options or {})
    effort = Effort(threads or torch.get_num_threads(), Budget(warmup, runs, max_seconds))
    batch = input_pool(stream, batch_size or common_batch_size(named) or len(stream.first()), 1)[0]
    axes = sequence_axes(stream, sequence_axis) if sequence_lengths else ()
    lengths: list[int | None] = [*sorted(set(sequence_lengths or ()))] or [None]
    places = {
        n: model.with_options(**vars(setup)).resolve_device(device) for n, model in named.items()
    }
    cases: dict[tuple[str, int | None], Case] = {}
    refused: dict[str, Attempt] = {}
    for name, model in named.items():
        try:
            part = find_part(model, module, call, batch)
        except InputError as error:
            refused[name] = Attempt(reason=str(error))
            continue
        for length in lengths:
            measure = partial(measure_part, part, batch, axes, length, effort)
            cases[name, length] = Case(name, places[name], measure)
    measured = attempt_all(named, list(cases.values()), setup, timeout_seconds)
    attempts = {
        (name, length): _with_remedy(attempt) if length else attempt
        for (name, length), attempt in zip(cases, measured, strict=True)
    }
    attempts = {
        key: refused.get(key[0]) or attempts[key] for key in itertools.product(named, lengths)
    }
    require_any([(name, attempt) for (name, _), attempt in attempts.items()])
    rows: list[LengthRow] = []
    findings: list[Finding] = []
    for (name, length), attempt in attempts.items():
        model = named[name]
        row = LengthRow(name, module, length, places[name], model.runtime, model.simulated)
        rows.append(_filled(row, attempt))
        if row.reason is not None:
            where = "alone" if length is None or name in refused else f"at length {length}"
            findings.append(not_measured(name, where, row.reason, attempt.is_absent))
    findings += _noise(attempts)
    timed = {name: [r for r in rows if r.model == name and r.runs] for name in named}
    growth = [_growth(own) for own in timed.values() if len(own) > 1]
    findings += [finding for own in timed.values() if len(own) > 1 for finding in _steep(own)]
    return Result(
        kind="profile_module",
        summary={
            "module": module,
            "call": call,
            "batch_size": len(batch),
            "threads": effort.threads,
        },
        tables={"lengths": Table(LengthRow, rows), "growth": Table(GrowthRow, growth)},
        findings=list(dict.fromkeys(findings)),
    )


def _with_remedy(attempt: Attempt) -> Attempt:
    if not _WRONG_SHAPE.match(attempt.reason or ""):
        return attempt
    remedy = (
        "An export takes other lengths only if they varied in the data that it was made with: "
        "for text, set data.max_length=null."
    )
    return replace(attempt, reason=f"{attempt.reason} {remedy}")


def _filled(row: LengthRow, attempt: Attempt) -> LengthRow:
    figures: PartFigures | None = attempt.value
    if figures is None:
        row.reason = attempt.reason
        return row
    timing, row.isolated = figures.timing, attempt.isolated
    row.median_ms, row.iqr_ms, row.runs = timing.median_ms, timing.iqr_ms, timing.runs
    usage, made = figures.usage, figures.usage.activations
    row.weight_bytes, row.input_bytes = usage.weight_bytes, usage.input_bytes
    row.peak_bytes, row.activation_bytes = usage.peak_bytes, made.peak_bytes
    row.method, row.reason = made.method, made.reason
    return row


def _growth(rows: Sequence[LengthRow]) -> GrowthRow:
    """It also gives each row the exponents since the length before."""
    for pair in itertools.pairwise(rows):
        pair[1].time_exponent, pair[1].memory_exponent = _exponents(pair)
    lengths = [row.sequence_length or 0 for row in rows]
    return GrowthRow(rows[0].model, rows[0].layer, lengths, *_exponents(rows))


def _exponents(rows: Sequence[LengthRow]) -> tuple[float | None, float | None]:
    return (
        exponent([(row.sequence_length or 0, row.median_ms) for row in rows]),
        exponent([(row.sequence_length or 0, row.activation_bytes) for row in rows]),
    )


def _noise(attempts: Mapping[tuple[str, int | None], Attempt]) -> list[Finding]:
    """One finding for a model, however many of its lengths were disturbed."""
    causes = {
        name: a.value.timing.noise
        for (name, _), a in attempts.items()
        if a.value and a.value.timing.noise
    }
    advice = "Time it again on a quiet machine, or with fewer threads, before you quote it."
    return [
        Finding(code="noisy_timing", severity="warning", model=name, message=cause, advice=advice)
        for name, cause in causes.items()
    ]


def _steep(rows: Sequence[LengthRow]) -> Iterator[Finding]:
    """Of memory alone: two timings on a busy machine can give any slope."""
    before, last = rows[-2:]
    if last.memory_exponent is not None and last.memory_exponent >= _STEEP:
        yield Finding(
            code="superlinear_memory",
            severity="info",
            model=last.model,
            layer=last.layer,
            message=f"the activations of {last.layer} grow as length^{last.memory_exponent:.1f} "
            f"from {before.sequence_length} to {last.sequence_length}",
            advice="Attention that builds its whole matrix of scores does that. A fused kernel, "
            "such as torch's scaled_dot_product_attention, need not.",
        )
