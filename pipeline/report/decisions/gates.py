"""Holds a finished run against `fail_on`, `limits` and the goals of `tune`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal

from pydantic import Field, field_validator

from pipeline.core.configs import Options
from pipeline.core.errors import InputError
from pipeline.core.results import LAST_BIT, SEVERITY_RANK
from pipeline.report.decisions.readings import (
    Readings,
    Timing,
    model_to_ship,
    models_of,
    readings_of,
)
from pipeline.report.formats import cell, counted
from pipeline.report.store.files import Report
from pipeline.report.store.manifest import GateRecord

_DIGITS = 4
_GOAL = ("wanted", "reached")
_UNITS = {"min_sqnr_db": " dB", "min_speedup": "×"}


class Limits(Options):
    model: str | None = None  # None: the model to ship
    max_accuracy_drop: float | None = Field(None, ge=0)
    min_agreement: float | None = Field(None, ge=0)
    min_sqnr_db: float | None = None
    min_speedup: float | None = Field(None, gt=0)
    max_partitions: int | None = Field(None, ge=0)

    @field_validator("max_accuracy_drop", "min_agreement")
    @classmethod
    def _is_a_fraction(cls, share: float | None) -> float | None:
        if share is not None and share > 1:
            raise InputError(f"is a fraction, so for {share:g}% write {share / 100:g}")
        return share


@dataclass(frozen=True)
class _Found:
    """A figure and the words around it, or else why there is none."""

    value: float | None
    before: str
    after: str = ""
    remark: str = ""


def judge(report: Report, fail_on: str, limits: Limits | None) -> None:
    """Fills the manifest's `gates` and `failed_gates`."""
    report.manifest.gates = []  # earlier ones would name the model to ship
    wanted = (limits or Limits()).model_dump(exclude_none=True)
    model = wanted.pop("model", None) or model_to_ship(report)
    gates = [*_severity_gates(report, fail_on), *_limit_gates(report, model, wanted)]
    gates += _goal_gates(report)
    report.manifest.gates = [gate for gate, _ in gates]
    report.manifest.failed_gates = [brief for gate, brief in gates if not gate.passed]


def broken_limit(report: Report, model: str) -> str | None:
    """A gate that the model fails, or a limit that its figure breaks though another is gated."""
    gates = report.manifest.gates
    own = [gate for gate in gates if gate.model == model]
    limits = {it.name: it.limit for it in gates if it.name in _FIGURES and it.limit is not None}
    own += (gate for gate, _ in _limit_gates(report, model, limits) if gate.measured)
    return next((f"it fails a limit: {gate.message}" for gate in own if not gate.passed), None)


def _goal_gates(report: Report) -> Iterator[tuple[GateRecord, str]]:
    for row in report.rows("tune", "goals"):
        name, model = f"{row['model']}.{row['goal']}", row["model"]
        limit, found = (it if isinstance(it, int | float) else None for it in map(row.get, _GOAL))
        wanted, reached = (cell(row["goal"], row[key]) for key in _GOAL)
        brief = f"{model} reached {reached}" + f" ({row.get('reason')})" * bool(row.get("reason"))
        message = f"{brief}. The goal is {wanted}."
        gate = GateRecord(
            name=name, passed=row["met"], message=message, model=model, limit=limit, found=found
        )
        yield gate, f"{name}={wanted}: {brief}"


def _severity_gates(report: Report, fail_on: str) -> Iterator[tuple[GateRecord, str]]:
    if (least := SEVERITY_RANK.get(fail_on)) is None:
        return
    findings = (finding for result in report.results.values() for finding in result.findings)
    codes = ", ".join(dict.fromkeys(f.code for f in findings if SEVERITY_RANK[f.severity] >= least))
    kinds = "error" if fail_on == "error" else "warning or error"
    message = f"No {kinds} is allowed, and the run has {codes or 'none'}."
    yield (
        GateRecord(name="fail_on", passed=not codes, message=message),
        f"fail_on={fail_on}: {codes}",
    )


def _limit_gates(
    report: Report, model: str | None, wanted: dict[str, float]
) -> Iterator[tuple[GateRecord, str]]:
    if not wanted:
        return
    readings = readings_of(report).get(model or "", Readings())
    for name, limit in wanted.items():
        kind, figures = _FIGURES[name]
        found = list(figures(name, limit, readings))
        if model is None:
            found = [_Found(None, f"the experiment has no `{kind}` stage")]
        elif kind != "evaluate" or not found:  # quality is the first stage's alone
            found += [_Found(None, gap) for gap in _gaps(report, kind, model)]
        yield _gate(name, limit, model, found or [_Found(None, f"no `{kind}` stage lists it")])


def _gate(
    name: str, limit: float, model: str | None, found: list[_Found]
) -> tuple[GateRecord, str]:
    """The worst of the figures decides. One that breaks the limit says more than a missing one."""
    sign = 1 if name.startswith("min_") else -1

    def margin(figure: _Found) -> float:
        return -2 * LAST_BIT if figure.value is None else sign * (figure.value - limit)

    worst = min(found, key=margin)
    passed, bound = margin(worst) >= -LAST_BIT, f"{limit:.15g}"
    if worst.value is None:
        subject = f"not measured for {model}" if model else "not measured"
        brief, message = (
            subject,
            f"{name} is {bound}, but its figure was {subject}: {worst.before}.",
        )
    else:
        is_finite = math.isfinite(worst.value)
        figure = _that_would_pass(worst.value, limit, sign) if is_finite else ""
        brief = f"{model} has {worst.before}{figure}{worst.after}"
        wanted = f"{'at least' if sign > 0 else 'at most'} {bound}{_UNITS.get(name, '')}"
        message = f"{brief}{worst.remark}. The limit is {wanted}."
    value = worst.value if worst.value is not None and math.isfinite(worst.value) else None
    figures = {"limit": limit, "found": value, "measured": worst.value is not None}
    gate = GateRecord(name=name, passed=passed, message=message, model=model, **figures)
    return gate, f"{name}={bound}: {brief}"


def _that_would_pass(value: float, limit: float, sign: int) -> str:
    """Rounded towards failing, but never across the limit, so that it can be pasted as one."""
    rounding, meets = (
        ROUND_FLOOR if sign > 0 else ROUND_CEILING,
        sign * (value - limit) >= -LAST_BIT,
    )
    exact = Decimal(f"{value:.10f}")
    for digits in range(_DIGITS, 16):
        shown = float(Context(digits, rounding).plus(exact))
        if not meets or sign * (shown - limit) >= 0:
            return f"{shown:z.15g}"
    return f"{limit:.15g}"


def _quality(name: str, limit: float, readings: Readings) -> Iterator[_Found]:
    held = [own for own in readings.qualities if not own.is_reference]
    if not held:
        if readings.qualities:
            yield _Found(None, "it is the reference of the `evaluate` stage")
        return
    own, against = held[0], f" against {held[0].reference}"
    if name == "max_accuracy_drop":
        found = _Found(own.accuracy_drop, "an accuracy drop of ", remark=against)
    elif name == "min_agreement":
        found = _Found(own.agreement, "an agreement of ", remark=f" with {own.reference}")
    elif own.state == "identical":
        found = _Found(math.inf, f"the same output as {own.reference}")
    elif own.state == "nonfinite":
        found = _Found(-math.inf, f"an output that is not finite where {own.reference}'s is")
    else:
        found = _Found(own.sqnr_db, "an output SQNR of ", " dB", against)
    for path, sqnr_db in own.other_outputs.items() if name == "min_sqnr_db" else ():
        remark = f"{against}. To hold one output alone to it, set `output` in {own.stage}"
        if math.isfinite(sqnr_db):
            yield _Found(sqnr_db, "an SQNR of ", f" dB at its output '{path}'", remark)
        elif sqnr_db < 0:
            yield _Found(sqnr_db, f"an output '{path}' that is not finite", remark=remark)
    for path in own.unmatched_outputs if name == "min_sqnr_db" else ():
        yield _Found(None, f"its output '{path}' is missing, or has another shape")
    for path in own.ruined_outputs if name == "min_sqnr_db" else ():
        where = f" dB in a ruined channel of its output{f' {path!r}' * bool(path)}"
        yield _Found(own.worst_channels[path], "an SQNR of ", where, against)
    if found.value is not None:
        yield found
    elif name == "min_sqnr_db":
        yield _Found(None, "the reference's output is all zeros, or holds no real numbers")
    else:
        yield _Found(None, own.reason or "the data has no labels, or the output no class scores")


def _speedups(name: str, limit: float, readings: Readings) -> Iterator[_Found]:
    compared = [own for own in readings.timings if own.speedup is not None]
    for own in compared:
        if own.speedup_noise:
            yield _Found(None, f"the timing cannot be trusted, since {own.speedup_noise}")
        elif own.speedup_low is None:
            yield _Found(None, "too few calls were timed for an interval. Raise `runs`")
        else:
            yield _Found(own.speedup_low, "a speed-up of at least ", "×", _of_timing(own))
    if any(own.simulated for own in readings.timings):
        yield _Found(None, "it only simulates quantization. Time its ONNX export")
    elif readings.timings and not compared:
        yield _Found(
            None, "no real model of its runtime is listed before it in the `latency` stage"
        )


def _of_timing(own: Timing) -> str:
    where = f" ({own.where})" if own.where else ""
    return f" against {own.reference}{where}, by the 95% interval around {own.speedup:.2f}×"


def _partitions(name: str, limit: float, readings: Readings) -> Iterator[_Found]:
    for own in readings.placements:
        if own.partitions or not limit:
            noun = counted(own.partitions, "partition").removeprefix(str(own.partitions))
            yield _Found(own.partitions, "", f"{noun} on {own.target}")
        else:  # the fewest partitions, and the worst outcome
            yield _Found(math.inf, f"no layer at all on {own.target}")


def _gaps(report: Report, kind: str, model: str) -> Iterator[str]:
    """Where a stage was to measure the model, and did not."""
    for stage, record in report.manifest.stages.items():
        if record.kind != kind or model not in models_of(report, stage):
            continue
        if not record.succeeded:
            outcome = "failed" if record.status == "failed" else "was skipped"
            yield f"{stage} {outcome} ({record.reason})"
        elif result := report.results.get(stage):
            rows = result.tables.get("not_timed", [])
            yield from (row["reason"] for row in rows if row["model"] == model)
            yield from (
                f.message for f in result.findings if (f.code, f.model) == ("not_placed", model)
            )


_FIGURES: dict[str, tuple[str, Callable[[str, float, Readings], Iterator[_Found]]]] = {
    "max_accuracy_drop": ("evaluate", _quality),
    "min_agreement": ("evaluate", _quality),
    "min_sqnr_db": ("evaluate", _quality),
    "min_speedup": ("latency", _speedups),
    "max_partitions": ("deploy_device", _partitions),
}
