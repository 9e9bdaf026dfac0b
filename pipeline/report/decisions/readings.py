"""What a run measured of each model, in the one shape that gates, `diff` and the index compare."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pydantic import BaseModel, Field

from pipeline.core.errors import InputError, describe
from pipeline.core.results import Result, Row
from pipeline.report.formats import cell, counted
from pipeline.report.store.files import Report

# In the order in which they get to name the model to ship.
MEASURING_KINDS = ("evaluate", "latency", "tune", "deploy_device", "kernels", "memory")
CONDITIONS = ("runtime", "device", "batch_size", "threads")
_BALANCED = {
    "sqnr_db": "balanced_sqnr_db",
    "error_share": "balanced_share",
    "gain_db": "balanced_gain_db",
}
_SAME_SPEED = 0.95
_TUNED_PARTITIONS = re.compile(r"(\d+) partition")


# The index's memo must read an infinite SQNR back, where pydantic would store null.
class Quality(BaseModel, ser_json_inf_nan="constants"):
    stage: str
    reference: str
    is_reference: bool = False
    state: str | None = None
    accuracy: float | None = None
    accuracy_drop: float | None = None
    agreement: float | None = None
    sqnr_db: float | None = None
    output: str | None = None
    other_outputs: dict[str, float] = Field(default_factory=dict)  # each one's ranked SQNR
    worst_channels: dict[str, float] = Field(default_factory=dict)  # that SQNR, by output
    unmatched_outputs: list[str] = Field(default_factory=list)
    ruined_outputs: list[str] = Field(default_factory=list)  # those with a ruined channel
    reason: str | None = None

    @property
    def ranked_sqnr_db(self) -> float | None:
        return ranked_sqnr_db(self.sqnr_db, self.state)


class Conditions(BaseModel):
    stage: str
    runtime: str | None = None
    device: str | None = None
    batch_size: int | None = None
    threads: int | None = None

    @property
    def where(self) -> str:
        threads = self.threads and counted(self.threads, "thread")
        batch = self.batch_size and f"batch {self.batch_size}"
        return ", ".join(str(part) for part in (self.runtime, self.device, batch, threads) if part)


class Timing(Conditions):
    median_ms: float
    iqr_ms: float | None = None
    min_ms: float | None = None
    simulated: bool = False
    reference: str | None = None
    speedup: float | None = None
    speedup_low: float | None = None
    speedup_high: float | None = None
    noise: str | None = None
    reference_noise: str | None = None
    hardware: str | None = None
    provider: str | None = None
    timer: str | None = None
    sync: str | None = None
    cuda_graph: bool | None = None
    sample_shapes: Any = None

    @property
    def speedup_noise(self) -> str | None:
        return self.noise or self.reference_noise

    @property
    def differs(self) -> bool:
        """Whether a difference from the reference's speed was shown."""
        if self.speedup_noise or not (self.speedup and self.speedup_low and self.speedup_high):
            return False
        is_clear = not self.speedup_low <= 1 <= self.speedup_high
        return is_clear and min(self.speedup, 1 / self.speedup) < _SAME_SPEED

    @property
    def is_faster(self) -> bool:
        return self.differs and (self.speedup or 0) > 1

    @property
    def in_words(self) -> str:
        """A ratio is quoted only where a difference was shown."""
        if not self.speedup:
            return f"{cell('median_ms', self.median_ms)} ms a batch"
        if self.speedup_noise or not (self.speedup_low and self.speedup_high):
            why = "the timing was noisy" if self.speedup_noise else "too few calls were timed"
        else:
            why = f"95% interval {self.speedup_low:.2f} to {self.speedup_high:.2f}"
        if not self.differs:
            return f"no difference in speed from {self.reference} was shown ({why})"
        slower = "" if self.is_faster else "slower, at "
        return f"{slower}{self.speedup:.2f}× the speed of {self.reference} ({why})"


class Peak(Conditions):
    peak_bytes: int
    default_peak_bytes: int | None = None


class Placement(BaseModel):
    stage: str
    target: str
    partitions: int
    mac_share: float | None = None
    example: bool = False  # the user chose no target


class Kernels(BaseModel):
    integer_kernels: int
    quantized_layers: int
    device: str = "cpu"


class Readings(BaseModel, validate_assignment=True):
    """Of one model. Each list is in the order of the stages."""

    qualities: list[Quality] = Field(default_factory=list)
    timings: list[Timing] = Field(default_factory=list)
    placements: list[Placement] = Field(default_factory=list)
    peaks: list[Peak] = Field(default_factory=list)
    kernels: Kernels | None = None
    size_bytes: int | None = None
    file_bytes: int | None = None


def ranked_sqnr_db(sqnr_db: float | None, state: str | None) -> float | None:
    """With the infinities that JSON stores as null, so that any two can be put in order."""
    return {"identical": math.inf, "nonfinite": -math.inf}.get(state or "", sqnr_db)


@contextmanager
def damage_refused(report: object) -> Iterator[None]:
    """To the store a row is any mapping, so a lost or mistyped column shows only when read."""
    try:
        yield
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{report} is damaged: {describe(error)}") from error


def readings_of(report: Report) -> dict[str, Readings]:
    """By model. What `tune` measured stands in where no other stage measured the same."""
    found: dict[str, Readings] = defaultdict(Readings)
    for stage, result in _of_kind(report, "evaluate"):
        _add_scores(found, stage, result)
    for stage, result in _of_kind(report, "latency"):
        _add_timings(found, stage, result, shared_host=not _was_alone(report, stage))
    for stage, result in _of_kind(report, "deploy_device"):
        summary, shares = result.summary, result.summary.get("mac_share", {})
        for model, count in summary.get("partitions", {}).items():
            facts = {"target": summary["target"], "mac_share": shares.get(model)}
            facts["example"] = summary.get("example", False)
            found[model].placements.append(Placement(stage=stage, partitions=count, **facts))
    for stage, result in _of_kind(report, "memory"):
        for row in result.tables.get("memory", []):
            if row.get("peak_bytes") is not None:
                found[row["model"]].peaks.append(Peak.model_validate(row | {"stage": stage}))
    for _, result in _of_kind(report, "kernels"):
        for model, census in result.summary.get("models", {}).items():
            found[model].kernels = found[model].kernels or _kernels(census)
    for stage, result in _of_kind(report, "tune"):
        _add_tuned(found[stage], stage, result)
    for model, own in found.items():
        made = report.results[model].summary if model in report.results else {}
        own.size_bytes = made.get("size_bytes", own.size_bytes)
        own.file_bytes = made.get("file_bytes", own.file_bytes)
        own.kernels = own.kernels or _kernels(made)
    return dict(found)


def model_to_ship(report: Report) -> str | None:
    """The one held to the limits, or else the last that the first `evaluate` stage lists.

    Without one, the last to be timed, or else tuned, placed, read for its kernels or weighed.
    """
    limits = (gate for gate in report.manifest.gates if "." not in gate.name)  # no goals of `tune`
    if judged := next((gate.model for gate in limits if gate.model), None):
        return judged
    # A user's own stage may return a built-in analysis's result.
    kinds = report.manifest.kinds | {stage: own.kind for stage, own in report.results.items()}
    for kind in MEASURING_KINDS:
        stages = [stage for stage, own in kinds.items() if own == kind]
        if kind == "tune" and stages:
            return stages[-1]
        listed = (models_of(report, stage) for stage in stages[: 1 if kind == "evaluate" else None])
        if models := dict.fromkeys(model for own in listed for model in own):
            return list(models)[-1]
    return None


def models_of(report: Report, stage: str) -> list[str]:
    """Those that an analysis was given, even if it failed or was skipped on some of them."""
    manifest = report.manifest
    if stage in manifest.needs:
        return [need for need in manifest.needs[stage] if manifest.kinds.get(need) != "load_data"]
    tables = report.results[stage].tables.values() if stage in report.results else ()
    return list(dict.fromkeys(row["model"] for rows in tables for row in rows if "model" in row))


def _of_kind(report: Report, kind: str) -> Iterator[tuple[str, Result]]:
    return ((stage, result) for stage, result in report.results.items() if result.kind == kind)


def score_rows(result: Result) -> dict[str, Row]:
    """By model. Format 1 began without the column `accuracy_drop`."""
    rows = {row["model"]: row for row in result.tables.get("scores", [])}

    def drop(row: Row) -> float | None:
        before, after = rows.get(row["reference"], {}).get("accuracy"), row.get("accuracy")
        return None if before is None or after is None else before - after

    return {model: {"accuracy_drop": drop(row)} | row for model, row in rows.items()}


def on_own_scale(row: Row) -> Row:
    """A row of `sensitivity`, with the figures that it is ranked by in the pooled ones' place."""
    return row | {pooled: row[own] for pooled, own in _BALANCED.items() if own in row}


def _add_scores(found: dict[str, Readings], stage: str, result: Result) -> None:
    for model, row in score_rows(result).items():
        own = {"stage": stage, "output": result.summary.get("output")}
        own["is_reference"] = model == row["reference"]
        own["other_outputs"] = other_outputs(result, model)
        found[model].qualities.append(Quality.model_validate(row | own | _channels(result, model)))
        found[model].size_bytes = row.get("size_bytes")
        found[model].file_bytes = row.get("file_bytes")


def _channels(result: Result, model: str) -> Row:
    rows = [row for row in result.tables.get("outputs", []) if row["model"] == model]
    worst = {row["output"]: row["worst_channel_sqnr_db"] for row in rows}
    return {
        "worst_channels": {path: it for path, it in worst.items() if it is not None},
        "unmatched_outputs": [row["output"] for row in rows if row["state"] == "not_measured"],
        "ruined_outputs": [row["output"] for row in rows if row["ruined_channels"]],
    }


def other_outputs(result: Result, model: str) -> dict[str, float]:
    """The ranked SQNR of the outputs that an `evaluate` stage did not score."""
    rows = (row for row in result.tables.get("other_outputs", []) if row["model"] == model)
    ranked = {row["output"]: ranked_sqnr_db(row["sqnr_db"], row["state"]) for row in rows}
    return {path: value for path, value in ranked.items() if value is not None}


def _was_alone(report: Report, stage: str) -> bool:
    record = report.manifest.stages.get(stage)
    return record is None or record.alone is not False


def _add_timings(found: dict[str, Readings], stage: str, result: Result, shared_host: bool) -> None:
    rows = result.tables.get("timings", [])
    simulated = {row["model"] for row in rows if row.get("simulated")}
    noises = {(row["model"], *map(row.get, CONDITIONS)): row.get("noise") for row in rows}
    for row in rows:
        own = {"stage": stage, "sample_shapes": result.summary.get("sample_shapes")}
        own["reference_noise"] = noises.get((row.get("reference"), *map(row.get, CONDITIONS)))
        if shared_host:
            own["noise"] = row.get("noise") or "another run worked on this host"
        if {row["model"], row.get("reference")} & simulated:  # a ratio to a simulation says nothing
            own |= dict.fromkeys(("speedup", "speedup_low", "speedup_high"))
        found[row["model"]].timings.append(Timing.model_validate(row | own))


def _kernels(census: dict[str, Any]) -> Kernels | None:
    return None if census.get("integer_kernels") is None else Kernels.model_validate(census)


def _add_tuned(own: Readings, stage: str, result: Result) -> None:
    summary = result.summary
    goals = {row["goal"]: row for row in result.tables.get("goals", [])}
    if not own.qualities:
        is_exact = summary.get("sqnr_db") is None and goals.get("min_sqnr_db", {}).get("met")
        facts = {"stage": stage, "reference": "float", "state": "identical" if is_exact else None}
        own.qualities.append(Quality.model_validate(summary | facts | _channels(result, stage)))
    if all(it.speedup is None for it in own.timings) and (timed := tuned_timing(result)):
        own.timings.append(Timing.model_validate(timed | {"stage": stage}))
    if not own.placements and (placed := tuned_placement(result)):
        own.placements.append(Placement(stage=stage, **placed))


def tuned_timing(result: Result) -> Row:
    """Empty without one. `tune` times against a float ONNX model of its own, which is no stage."""
    if not result.summary.get("median_ms"):
        return {}
    said = (finding.message for finding in result.findings if finding.code == "noisy_timing")
    noise = next(said, result.summary.get("noise"))
    fixed = {"runtime": "onnxruntime", "device": "cpu", "simulated": False}
    return result.summary | fixed | {"reference": "float ONNX", "noise": noise}


def tuned_placement(result: Result) -> Row:
    """Empty without a target. It reads the goal's words, which every report of format 1 has."""
    for goal in result.tables.get("goals", []):
        if goal["goal"] == "target" and (count := _TUNED_PARTITIONS.match(str(goal["reached"]))):
            share = result.summary.get("mac_share")
            return {"target": goal["wanted"], "partitions": int(count[1]), "mac_share": share}
    return {}
