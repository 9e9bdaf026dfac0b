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
            cell("sqnr_db", row["sqnr_db"]),
            row["cause"].replace("_", " "),
            cell("gain_db", row["gain_db"]),
            row["override_text"] or NOT_MEASURED,
        ]
        for row in result.tables["advice"]
    ]
    note = (
        "The output's SQNR with only that layer quantized, and what the whole model gained from "
        "each recipe override on its own, in simulation."
    )
    return Grid(["layer", "alone dB", "cause", "gain dB", "override"], rows, note, labels=1)


def frontier_grid(result: Result) -> Grid:
    points = result.tables["frontier"]
    columns = {"SQNR dB": "sqnr_db", "agreement": "agreement", "accuracy": "accuracy"}
    columns |= {"median ms": "median_ms", "speed-up": "speedup", "frontier": "on_frontier"}
    columns = {h: name for h, name in columns.items() if any(p[name] is not None for p in points)}
    rows = [
        [
            point["trial"] + (" (chosen)" if point["chosen"] else ""),
            *(cell(name, point[name]) for name in columns.values()),
            point["changes"],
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
    return Grid(["trial", *columns, "changes"], rows, note, labels=1, remarks=1)


def _layer(row: Row) -> str:
    first, *rest = row["covers"]
    call = f" (call {row['call']})" if row["call"] and not rest else ""
    return f"{first}{f' + {len(rest)} fused' if rest else ''}{call}"
