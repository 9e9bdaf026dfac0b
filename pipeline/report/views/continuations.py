"""What language models wrote after the same prompts, side by side."""

from __future__ import annotations

from pipeline.core.results import Span
from pipeline.report.store.report import Report

Cell = list[list[Span]]  # its lines


def continuations(report: Report) -> dict[str, list[Cell]]:
    """The columns of the first stage that has any: the prompts, the reference and each model."""
    tables = (it.tables.get("continuations") for it in report.results.values())
    rows = next(filter(None, tables), [])
    columns: dict[str, dict[str, Cell]] = {}
    for row in rows:
        prompt, common = row["prompt"], row["common_text"] or ""
        columns.setdefault("prompt", {})[prompt] = _lines(prompt)
        if row["text"] is not None or prompt not in columns.get(row["reference"], {}):
            columns.setdefault(row["reference"], {})[prompt] = _lines(row["reference_text"] or "")
        own = _lines(f"Not generated: {row['reason']}" if row["text"] is None else row["text"])
        if (place := row["first_difference"]) is not None:
            own = _lines(common, row["text"].removeprefix(common))
            own += _lines(f"(differs from token {place + 1} on)")
        columns.setdefault(row["model"], {})[prompt] = own
    return {name: list(it.values()) for name, it in columns.items()}


def _lines(text: str, marked: str = "") -> Cell:
    lines = [[Span(text=it)] for it in text.split("\n")]
    first, *rest = (Span(text=it, marked=True) for it in marked.split("\n"))
    lines[-1] += [first] * bool(first.text)
    return lines + [[it] * bool(it.text) for it in rest]
