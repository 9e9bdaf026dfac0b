"""A run's headline figures, joined across its stages: what its first table and a sweep's show."""

from __future__ import annotations

import math
from dataclasses import dataclass

from pipeline.core.results import Result, Row
from pipeline.report.decisions.readings import (
    CONDITIONS,
    other_outputs,
    ranked_sqnr_db,
    score_rows,
    tuned_placement,
    tuned_timing,
)
from pipeline.report.formats import counted
from pipeline.report.store.files import Report


@dataclass
class Figures:
    """Of one model, under one set of conditions. What no stage measured is None."""

    model: str | None = None
    accuracy: float | None = None
    agreement: float | None = None
    sqnr_db: float | None = None
    quality_reference: str | None = None
    quality_state: str | None = None
    size_bytes: int | None = None
    file_bytes: int | None = None
    stage: str | None = None  # the one that timed it
    runtime: str | None = None
    provider: str | None = None
    device: str | None = None
    hardware: str | None = None
    batch_size: int | None = None
    threads: int | None = None
    simulated: bool | None = None
    median_ms: float | None = None
    p90_ms: float | None = None
    fps: float | None = None
    reference: str | None = None
    speedup: float | None = None
    speedup_low: float | None = None
    speedup_high: float | None = None
    verdict: str | None = None
    noise: str | None = None
    peak_bytes: int | None = None
    default_peak_bytes: int | None = None
    integer_kernels: int | None = None
    quantized_layers: int | None = None
    target: str | None = None
    partitions: int | None = None
    mac_share: float | None = None


_SIZES = ("size_bytes", "file_bytes")
_CENSUS = ("integer_kernels", "quantized_layers")
_TIMING = (
    *CONDITIONS,
    *("provider", "hardware", "simulated", "median_ms", "p90_ms", "fps"),
    *("reference", "speedup", "speedup_low", "speedup_high", "verdict", "noise"),
)


def figures_of(report: Report) -> list[Figures]:
    """A line for each timing of each model, or one for a model that was not timed."""
    of_model: dict[str, Row] = {model: _quality(row) for model, row in scores(report).items()}
    measured = _measurements(report)
    for model, figures in (*((model, {}) for model in measured), *_graphs(report)):
        of_model.setdefault(model, {}).update(figures)
    for model, figures in of_model.items():
        made = report.results[model].summary if model in report.results else {}
        figures |= {name: made.get(name, figures.get(name)) for name in _SIZES}
    return [
        Figures(model=model, **figures, **measurement)
        for model, figures in of_model.items()
        for measurement in measured.get(model, [{}])
    ]


def scores(report: Report) -> dict[str, Row]:
    """By model, from the first `evaluate` stage: the others may use other references."""
    result = _first(report, "evaluate", "scores")
    return score_rows(result) if result else {}


def scored_output(report: Report) -> str | None:
    """Its path, which is empty for a model that returns one tensor."""
    result = _first(report, "evaluate", "scores")
    return result.summary.get("output") if result else None


def is_example_target(report: Report) -> bool:
    result = _first(report, "deploy_device", "placement")
    return bool(result and result.summary.get("example"))


def worse_output(report: Report, model: str) -> str | None:
    """In words, what the scored output's SQNR hides: ruined channels, or a worse output."""
    result, row = _first(report, "evaluate", "scores"), scores(report).get(model)
    for own in result.tables.get("outputs", []) if result else ():
        if own["model"] == model and own["ruined_channels"]:
            channels = counted(len(own["ruined_channels"]), "ruined channel")
            return f"{channels}, down to {own['worst_channel_sqnr_db']:z.1f} dB"
    others = other_outputs(result, model) if result else {}
    if not (others and row):
        return None
    path, scored = min(others, key=others.__getitem__), ranked_sqnr_db(row["sqnr_db"], row["state"])
    if others[path] >= (math.inf if scored is None else scored):
        return None
    figure = f"{others[path]:.1f} dB" if math.isfinite(others[path]) else "NaN or infinity"
    return f"{figure} at its output '{path}'"


def _first(report: Report, kind: str, table: str) -> Result | None:
    results = report.results.values()
    return next((each for each in results if each.kind == kind and each.tables.get(table)), None)


def _quality(row: Row) -> Row:
    figures = {name: row.get(name) for name in ("accuracy", "agreement", "sqnr_db", *_SIZES)}
    return figures | {"quality_reference": row["reference"], "quality_state": row["state"]}


def _measurements(report: Report) -> dict[str, list[Row]]:
    """A peak stands beside the timings taken under its conditions, or else on a line of its own."""
    lines: dict[str, list[Row]] = {}
    for stage_id, result in report.results.items():
        for row in result.tables.get("timings", []) if result.kind == "latency" else []:
            line = {name: row.get(name) for name in _TIMING}
            lines.setdefault(row["model"], []).append(line | {"stage": stage_id})
    for stage_id, result in report.results.items():
        if result.kind == "tune" and stage_id not in lines and (timed := tuned_timing(result)):
            lines[stage_id] = [{name: timed.get(name) for name in _TIMING} | {"stage": stage_id}]
    for row in report.rows("memory", "memory"):
        own = lines.setdefault(row["model"], [])
        alike = [line for line in own if all(line[name] == row.get(name) for name in CONDITIONS)]
        if not alike:
            alike = [{name: row.get(name) for name in (*CONDITIONS, "simulated")}]
            own += alike
        for line in alike:
            for name in ("peak_bytes", "default_peak_bytes"):
                line.setdefault(name, row.get(name))
    return lines


def _graphs(report: Report) -> list[tuple[str, Row]]:
    """What `tune`, and the first `kernels` and `deploy_device` stages, say of each model."""
    found: list[tuple[str, Row]] = [
        (stage_id, {name: result.summary.get(name) for name in _CENSUS} | tuned_placement(result))
        for stage_id, result in report.results.items()
        if result.kind == "tune" and result.summary
    ]
    if kernels := _first(report, "kernels", "kernels"):
        found += [
            (model, {name: census.get(name) for name in _CENSUS})
            for model, census in kernels.summary["models"].items()
        ]
    if placement := _first(report, "deploy_device", "placement"):
        summary = placement.summary
        shares, target = summary.get("mac_share", {}), summary["target"]
        found += [
            (model, {"target": target, "partitions": count, "mac_share": shares.get(model)})
            for model, count in summary["partitions"].items()
        ]
    return found
