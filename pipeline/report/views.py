"""Writes the CSV, Markdown and HTML views of stored reports."""

from __future__ import annotations

import csv
import importlib.util
import io
import json
from pathlib import Path
from typing import Any

from pipeline.report import digest, store
from pipeline.report.breakdowns import breakdowns
from pipeline.report.charts import error_charts
from pipeline.report.grids import figure_grid
from pipeline.report.input_notes import input_notes
from pipeline.report.sweep_table import TABLE, sweep_table
from pipeline.report.templating import render
from pipeline.results import Result

_CHART_LIBRARY = "plotly.min.js"
_MAX_ROWS = 3000  # of a table on the page. One with a row for each channel would stall a browser
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def write_tables(folder: Path, result: Result) -> None:
    for name, rows in result.tables.items():
        text = io.StringIO()
        columns = result.columns_of(name)
        writer = csv.writer(text)
        writer.writerow(map(_csv_cell, columns))
        writer.writerows([_csv_cell(row.get(column)) for column in columns] for row in rows)
        store.write_text(folder / f"{name}.csv", text.getvalue())


def write_pages(report: store.Report) -> None:
    if report.manifest.jobs is not None:
        table = sweep_table(report)
        store.write_json(report.folder / f"{TABLE}.json", table)
        write_tables(report.folder, table)
    charts = error_charts(report)
    fields: dict[str, Any] = {
        "report": report,
        "verdict": digest.verdict(report),
        "figures": figure_grid(report),
        "breakdowns": breakdowns(report),
        "topics": digest.topics(report),
        "problems": digest.problems(report),
        "notes": input_notes(report),
        "charts": charts,
        "max_rows": _MAX_ROWS,
    }
    if charts and report.is_job:  # a sweep's jobs share one copy of the library
        store.write_text(report.folder.parent / _CHART_LIBRARY, _chart_library())
        fields["library_url"] = f"../{_CHART_LIBRARY}"
    elif charts:
        fields["library"] = _chart_library()
    store.write_text(report.folder / "index.html", render("report.html", fields))
    store.write_text(report.folder / "report.md", render("report.md", fields))


def _chart_library() -> str:
    spec = importlib.util.find_spec("plotly")  # found, not imported, which is slow
    assert spec is not None and spec.origin is not None
    return (Path(spec.origin).parent / "package_data" / _CHART_LIBRARY).read_text(encoding="utf-8")


def _csv_cell(value: Any) -> Any:
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False)
    is_formula = isinstance(value, str) and value.startswith(_FORMULA_STARTS)
    return f"'{value}" if is_formula else value
