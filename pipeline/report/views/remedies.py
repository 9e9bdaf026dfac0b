"""What `sensitivity` and `tune` found, as small tables."""

from __future__ import annotations

from pipeline.core.results import Result, Row
from pipeline.report.decisions.readings import on_own_scale
from pipeline.report.formats import NOT_MEASURED, cell, group_name
from pipeline.report.views.tables import Grid

_BRIEFLY = 2


def advice_grid(result: Result) -> Grid:
    several = len(result.summary["models"]) > 1
    rows = [
        [
            _layer(row) + (f" [{row['model']}]" if several else ""),
            row["cause"].replace("_", " "),
            cell("sqnr_db", row["sqnr_db"]),
            cell("gain_db", row["gain_db"]),
            row["override_text"] or row.get("remedy") or NOT_MEASURED,
        ]
        for row in map(on_own_scale, result.tables["advice"])
    ]
    note = (
        "Alone: the output's SQNR with only that layer quantized. Gain: from its override, in "
        "simulation."
    )
    header = ["layer", "cause", "alone dB", "gain dB", "override"]
    return Grid(header, rows, note, labels=2, remarks=1)


def advice_in_brief(result: Result) -> str | None:
    """One line for a stage that found no fault."""
    if any(finding.severity != "info" for finding in result.findings):
        return None
    rows = list(map(on_own_scale, result.tables["advice"]))
    own = [row for row in rows if row["model"] == rows[-1]["model"] and row["sqnr_db"] is not None]
    worst = (f"{r['covers'][0]} ({cell('sqnr_db', r['sqnr_db'])} dB alone)" for r in own[:_BRIEFLY])
    return f"Most of {rows[-1]['model']}'s error comes from {', '.join(worst)}." if own else None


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
    return group_name(row["covers"], row["call"])
