"""How results and reports show in Python: a short line of text, and HTML for a notebook."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from pipeline.core.errors import with_home
from pipeline.core.measurements import STANDARD
from pipeline.core.results import SEVERITY_RANK, Result, Row
from pipeline.report.decisions.candidates import candidates_of
from pipeline.report.decisions.commands import as_call
from pipeline.report.decisions.next_step import next_step
from pipeline.report.decisions.topics import topics
from pipeline.report.formats import NOT_MEASURED, Grid, cell, counted
from pipeline.report.store.files import read_report
from pipeline.report.views import digest
from pipeline.report.views.runtime_table import runtime_grids
from pipeline.report.views.summary_table import figure_grid
from pipeline.report.views.templating import render

_ROWS, _COLUMNS = 8, 9


class Report:
    """What `run` returns. `Report(path)` opens a stored report, such as `outputs/quantize/v0001`.

    - `path`: its folder, which holds the page `index.html`.
    - `candidates`: a dict of `model`, `decision`, `reason` and `file` for each model that could be
      shipped. `path / file` is a file that the run made.
    - `results`: each stage's `Result`, by the stage's id.
    - `failed_gates`: a line for each gate that failed. The command would exit with status 3.
    - `problems`: why stages failed or were skipped.
    - `jobs`: a sweep's reports, by job number.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._stored = stored = read_report(with_home(path))
        self.path: Path = stored.folder
        self.candidates: list[Row] = [it.model_dump() for it in candidates_of(stored)]
        self.results: dict[str, Result] = stored.results
        self.failed_gates: list[str] = stored.manifest.failed_gates
        self.problems: list[str] = stored.problems()
        self.jobs: dict[int, Report] = {n: Report(it.folder) for n, it in stored.jobs.items()}

    def __repr__(self) -> str:
        decisions = [f"{it['decision']} {it['model']}" for it in self.candidates]
        gates = ["a gate failed"] * bool(self.failed_gates)
        status = self._stored.manifest.status
        state = ", ".join([*[status] * (status != "ok"), *decisions, *gates]) or status
        return f"<Report {self.path}: {state}>"

    def _repr_html_(self) -> str:
        report, found = self._stored, topics(self._stored)
        fields = {
            "report": report,
            "digest": digest,
            "choices": list(runtime_grids(report)),
            "figures": None if report.manifest.choices else figure_grid(report, True, True),
            "alarms": [it for it in found if it.is_alarm],
            "step": next_step(report, found),
            "as_call": as_call,
        }
        return render("notebook.html", fields)


def result_html(result: Result) -> str:
    """The most serious findings, the summary's plain values, and the start of each table."""
    plain = (item for item in result.summary.items() if isinstance(item[1], str | int | float))
    fields: dict[str, Any] = {
        "result": result,
        "findings": sorted(result.findings, key=lambda it: -SEVERITY_RANK[it.severity]),
        "summary": {key: cell(key, value) for key, value in plain},
        "tables": {name: _start_of(result, name) for name, rows in result.tables.items() if rows},
    }
    return render("notebook.html", fields)


def _start_of(result: Result, table: str) -> Grid:
    """Prefers the columns that name a row or hold a measurement, and then those that vary."""
    rows, every = result.tables[table], result.columns_of(table)
    texts = {it: [cell(it, row.get(it)) for row in rows[:_ROWS]] for it in every}
    main = {"model", "layer", *STANDARD, *(it.name for it in result.measurements)}
    filled = (it for it in every if set(texts[it]) - {"", NOT_MEASURED})
    best = sorted(filled, key=lambda it: (it not in main, len(set(texts[it])) == 1))[:_COLUMNS]
    columns = [it for it in every if it in best]
    cells = [list(row) for row in zip(*(texts[it] for it in columns), strict=True)]
    is_cut = len(rows) > _ROWS or len(every) > len(columns)
    size = f"{counted(len(rows), 'row')} and {counted(len(every), 'column')}"
    return Grid(columns, cells, f".tables[{table!r}] has {size}." * is_cut)
