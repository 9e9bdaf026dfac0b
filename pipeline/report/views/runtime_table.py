"""The table that a sweep over runtimes ends with."""

from __future__ import annotations

from collections.abc import Iterator

from pipeline.core.measurements import conditions_text
from pipeline.core.results import Row
from pipeline.report.decisions.choice import contenders, leading_scores
from pipeline.report.decisions.figures import figures_of, scores
from pipeline.report.formats import NOT_MEASURED, Grid, cell, counted, figure_text, label
from pipeline.report.store.manifest import Choice
from pipeline.report.store.report import Report


def runtime_grids(sweep: Report) -> Iterator[tuple[Choice, Grid]]:
    for number, choice in enumerate(sweep.manifest.choices):
        run, rows = sweep.comparisons.get(number), contenders(sweep, number)
        quality = leading_scores(run) if run else []
        header = ["job", "runtime", "model", "decision", *(label(it.name) for it in quality)]
        header += ["on disk", "median ms", "vs own", "vs baseline (95%)"]
        header += ["reason"] * (has_reason := any(it["reason"] for it in rows))
        cells = [
            [
                *(cell(key, row[key]) for key in ("job", "runtime", "model")),
                row["decision"] or (row["status"] if row["model"] is None else NOT_MEASURED),
                *(figure_text(row.get(it.name), it.unit) for it in quality),
                *(cell(key, row[key]) for key in ("file_bytes", "median_ms", "speedup")),
                _against_baseline(row),
                *[cell("reason", row["reason"])] * has_reason,
            ]
            for row in rows
        ]
        yield choice, Grid(header, cells, _note(run) if run else "", 4, int(has_reason))


def _against_baseline(row: Row) -> str:
    text = "baseline" if row.get("is_baseline") else cell("speedup", row["common_speedup"])
    if row["common_speedup_low"]:
        text += " ({common_speedup_low:.2f}-{common_speedup_high:.2f})".format(**row)
    return text + " noisy" * bool(row["noise"])


def _note(run: Report) -> str:
    notes, host = [], run.manifest.environment.get("host")
    for own in list(scores(run).values())[:1]:
        samples = counted(own.items[0].samples or 0, "sample")
        notes.append(f"Quality: {samples}, against {own.reference}.")
    for own in figures_of(run, "speed")[:1]:
        conditions = conditions_text(own.conditions | {"runtime": None})
        notes.append(f"Time: measured in turns, in one process on {host} ({conditions}).")
    return " ".join([*notes, "vs own: the speed-up over the float model on the same runtime."])
