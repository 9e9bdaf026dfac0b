"""What `sensitivity` and `tune` found, as small tables."""

from __future__ import annotations

from pipeline.report.formats import NOT_MEASURED, cell
from pipeline.report.grids import Grid
from pipeline.results import Result, Row


def advice_grid(result: Result) -> Grid:
    several = len(result.summary["models"]) > 1
    rows = [
        [
            _layer(row) + (f" [{row['model']}]" if several else ""),
            row["cause"].replace("_", " "),
            row["override_text"] or NOT_MEASURED,
            cell("sqnr_db", row["sqnr_db"]),
            cell("gain_db", row["gain_db"]),
        ]
        for row in result.tables["advice"]
    ]
    note = (
        "The output's SQNR with only that layer quantized, and what the whole model gained from "
        "each recipe override on its own, in simulation."
    )
    return Grid(["layer", "cause", "override", "alone dB", "gain dB"], rows, note, labels=3)


def frontier_grid(result: Result) -> Grid:
    points = result.tables["frontier"]
    columns = {"SQNR dB": "sqnr_db", "agreement": "agreement", "accuracy": "accuracy"}
    columns |= {"median ms": "median_ms", "speed-up": "speedup", "frontier": "on_frontier"}
    columns = {h: name for h, name in columns.items() if any(p[name] is not None for p in points)}
    rows = [
        [
            point["trial"] + (" (chosen)" if point["chosen"] else ""),
            point["changes"],
            *(cell(name, point[name]) for name in columns.values()),
        ]
        for point in points
    ]
    samples, goals = result.summary["samples"], result.tables["goals"]
    note = (
        f"On onnxruntime's kernels, and on {samples['holdout']} samples that the search never saw."
    )
    if goals:
        verdicts = (f"{g['goal']} {g['wanted']} {'met' if g['met'] else 'MISSED'}" for g in goals)
        note += f" Goals: {', '.join(verdicts)}."
    return Grid(["trial", "changes", *columns], rows, note, labels=2)


def _layer(row: Row) -> str:
    first, *rest = row["covers"]
    call = f" (call {row['call']})" if row["call"] and not rest else ""
    return f"{first}{f' + {len(rest)} fused' if rest else ''}{call}"
