"""What the profiling and tuning stages found, as small tables that follow the models' figures."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from pipeline.core.results import NO_LAYER, Result, Row
from pipeline.report.formats import NOT_MEASURED, cell, counted, group_name, model_label
from pipeline.report.store.files import STAGES_FOLDER, Report
from pipeline.report.views.figures import scores
from pipeline.report.views.remedies import advice_grid, advice_in_brief, frontier_grid
from pipeline.report.views.tables import Grid

_ROLES = {"integer": "integer", "float": "float", "conversion": "conversions", "other": "other"}


@dataclass(frozen=True)
class Breakdown:
    stage: str
    title: str
    grid: Grid
    files: list[str] = field(default_factory=list)  # in the stage's folder
    brief: str | None = None  # stands for the grid on a screen that has other figures to show


def breakdowns(report: Report) -> list[Breakdown]:
    found = []
    for stage, result in report.results.items():
        if result.kind == "profile_ops" and result.tables.get("totals"):
            names = (row["file"] for row in result.tables.get("files", []))
            folder = report.folder / STAGES_FOLDER / stage
            # The stage's `folder` option may have sent them elsewhere.
            files = [name for name in names if (folder / name).is_file()]
            grid = _time_grid(result)
            # Beside quality, time by layer is a detail.
            brief = _time_in_brief(grid) if scores(report) else None
            found.append(Breakdown(stage, "Where the time goes", grid, files, brief))
        elif result.kind == "profile_module" and result.tables.get("lengths"):
            title = f"{result.summary['module']} alone"
            found.append(Breakdown(stage, title, _module_grid(result)))
        elif result.kind == "sensitivity" and result.tables.get("advice"):
            grid, brief = advice_grid(result), advice_in_brief(result)
            found.append(Breakdown(stage, "Layers to blame", grid, brief=brief))
        elif result.kind == "tune" and result.tables.get("frontier"):
            files = [result.summary["file"], result.summary["recipe_file"]]
            found.append(Breakdown(stage, "Tuning", frontier_grid(result), files))
    return found


def _time_grid(result: Result) -> Grid:
    rows = [
        [
            model_label(row),
            *(cell("share", row[f"{role}_share"]) for role in _ROLES),
            _costliest([own for own in result.tables["layers"] if own["model"] == row["model"]]),
        ]
        for row in result.tables["totals"]
    ]
    note = f"Shares of each model's time by kind of kernel, under a profiler: {_setting(result)}."
    for gap in result.tables.get("not_measured", []):
        if gap["figure"] in ("role", "device_ms"):
            note += f" {gap['model']}: {gap['reason']}."
    return Grid(["model", *_ROLES.values(), "costliest layer"], rows, note, labels=1)


def _time_in_brief(grid: Grid) -> str:
    model, *_, costliest = grid.rows[-1]
    return f"The costliest layer of {model} in time: {costliest}."


def _costliest(layers: Sequence[Row]) -> str:
    named = (row for row in layers if row["layer"] != NO_LAYER)
    row = max(named, key=lambda row: row["self_ms"], default=None)
    if row is None:
        return NOT_MEASURED
    # A fused group is named after its last member, but it is not the ReLU that takes the time.
    name = group_name(row["covers"] or [row["layer"]], row["call"])
    return f"{name}, {cell('share', row['share'])}"


def _module_grid(result: Result) -> Grid:
    growth = {row["model"]: row for row in result.tables.get("growth", [])}
    by_model: dict[str, list[Row]] = {}
    for row in result.tables["lengths"]:
        by_model.setdefault(row["model"], []).append(row)
    spans = {"length": "sequence_length", "median ms": "median_ms"}
    spans |= {"activations": "activation_bytes"}
    powers = {"time exponent": "time_exponent", "memory exponent": "memory_exponent"}
    powers = powers if growth else {}
    rows = []
    for model, own in by_model.items():
        measured = [row for row in own if row["median_ms"] is not None]
        fitted = (growth.get(model, {}).get(name) for name in powers.values())
        rows.append(
            [
                model_label(own[0]),
                *(_span(name, measured) for name in spans.values()),
                *(NOT_MEASURED if power is None else f"{power:.2f}" for power in fitted),
            ]
        )
    note = f"Measured on {_setting(result)}."
    note += " An exponent of 1 is linear in the length, and 2 quadratic." if growth else ""
    return Grid(["model", *spans, *powers], rows, note, labels=1)


def _span(column: str, rows: Sequence[Row]) -> str:
    """From the shortest length to the longest."""
    ends = rows if len(rows) < 2 else (rows[0], rows[-1])
    return " to ".join(cell(column, row[column]) for row in ends) or NOT_MEASURED


def _setting(result: Result) -> str:
    summary = result.summary
    return f"a batch of {summary['batch_size']}, {counted(summary['threads'], 'thread')}"
