"""Writes the CSV, Markdown and HTML views of stored reports."""

from __future__ import annotations

import csv
import io
import json
from pathlib import Path
from typing import Any

from pipeline.core.results import Result
from pipeline.report.decisions.next_step import next_step
from pipeline.report.decisions.topics import topics
from pipeline.report.store import atomic
from pipeline.report.store import files as store
from pipeline.report.store.manifest import Manifest, StageRecord
from pipeline.report.store.migration import migrate_result
from pipeline.report.views import digest
from pipeline.report.views.breakdowns import breakdowns
from pipeline.report.views.continuations import continuations
from pipeline.report.views.page.content import page_text
from pipeline.report.views.runtime_table import runtime_grids
from pipeline.report.views.summary_table import SWEEP, figure_grid, sweep_table
from pipeline.report.views.templating import render
from pipeline.report.views.worst_samples import privacy_notice, worst_samples, write_pictures

_FORMULA_STARTS = ("=", "+", "-", "@")
_COMMENT_CHARS = 65_000  # GitHub allows 65,536 characters in a comment
_MARKDOWN_CUTS = ((100, 2000), (20, 500), (5, 200))  # most rows, and most characters in a text


def write_tables(folder: Path, result: Result) -> None:
    write_pictures(folder, result)
    for name, rows in result.tables.items():
        text = io.StringIO()
        columns = result.columns_of(name)
        writer = csv.writer(text)
        writer.writerow(map(_csv_cell, columns))
        writer.writerows([_csv_cell(row.get(column)) for column in columns] for row in rows)
        atomic.write_text(folder / f"{name}.csv", text.getvalue())


def write_pages(report: store.Report) -> None:
    if report.is_sweep:
        table = sweep_table(report)
        store.write_json(report.folder / f"{SWEEP}.json", table)
        write_tables(report.folder, table)
    page, comment = _texts(report)
    atomic.write_text(report.folder / "index.html", page)
    atomic.write_text(report.folder / "report.md", comment)


def can_show(result: Result) -> bool:
    """Whether a result has the tables and columns that the views expect of its kind."""
    manifest = Manifest(name="", stages={"own": StageRecord(kind=result.kind, status="ok")})
    try:
        _texts(store.Report(Path(), manifest, {"own": migrate_result("own", result, manifest)}))
    except Exception:
        return False
    return True


def _texts(report: store.Report) -> tuple[str, str]:
    verdict, found = digest.verdict(report), topics(report)
    fields: dict[str, Any] = {
        "report": report,
        "verdict": verdict,
        "cards": digest.cards(report),
        "next_step": next_step(report, found),
        "tasks": digest.task_notes(report),
        "stayed_float": digest.float_notes(report),
        "choices": list(runtime_grids(report)),
        "figures": None if report.manifest.choices else figure_grid(report),
        "breakdowns": breakdowns(report),
        "worst": worst_samples(report),
        "continuations": continuations(report),
        "privacy": privacy_notice(report),
        "topics": found,
        "problems": report.problems(),
        "notes": digest.input_notes(report),
    }
    return page_text(report, fields), _comment(fields)


def _comment(fields: dict[str, Any]) -> str:
    """Render report.md, shortening its lists and texts until it fits a pull request comment."""
    for most, longest in _MARKDOWN_CUTS:
        text = render("report.md", fields | {"most": most, "longest": longest})
        if len(text) <= _COMMENT_CHARS:
            break
    return text


def _csv_cell(value: Any) -> Any:
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False)
    if not isinstance(value, str):
        return value
    is_formula = value.lstrip().startswith(_FORMULA_STARTS) or value.startswith(("\t", "\r"))
    return f"'{value}" if is_formula else value
