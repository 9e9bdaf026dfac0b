"""A profiler's result as plain text."""

from __future__ import annotations

from typing import Any

from pipeline.core.results import Result, Row
from pipeline.report.formats import size

_ROWS_SHOWN = 40
_SHAPES_WIDTH = 60  # a batch given as a list of samples would push every row off the screen
_SENTENCES = ("reason", "note")


def as_text(result: Result, worker: str | None) -> str:
    facts = (
        f"{_heading(key)} {_cell(key, value)}"
        for key, value in result.summary.items()
        if value is not None and not isinstance(value, list | dict) and key not in _SENTENCES
    )
    title = result.kind.replace("_", " ") + (f" ({worker})" if worker else "")
    blocks = [": ".join(filter(None, [title, ", ".join(facts)]))]
    blocks += [result.summary[key] for key in _SENTENCES if result.summary.get(key)]
    blocks += [
        _table(rows, result.columns_of(name)) for name, rows in result.tables.items() if rows
    ]
    blocks += [f"{found.message} {found.advice}".strip() for found in result.findings]
    return "\n\n".join(blocks) + "\n"


def _table(rows: list[Row], columns: list[str]) -> str:
    shown = rows[:_ROWS_SHOWN]
    laid_out = []
    for column in columns:
        values = [row.get(column) for row in shown]
        if all(value is None for value in values):
            continue
        cells = [_heading(column), *(_cell(column, value) for value in values)]
        pad = str.ljust if any(isinstance(value, str) for value in values) else str.rjust
        laid_out.append([pad(cell, max(map(len, cells))) for cell in cells])
    lines = ["  ".join(line).rstrip() for line in zip(*laid_out, strict=True)]
    if len(rows) > len(shown):
        lines.append(f"... and {len(rows) - len(shown)} more in result()")
    return "\n".join(lines)


def _heading(key: str) -> str:
    return key.removesuffix("_bytes").removesuffix("_seconds").replace("_", " ")


def _cell(key: str, value: Any) -> str:
    if value is None:
        return "-"
    if key == "shapes" and len(str(value)) > _SHAPES_WIDTH:
        return f"{str(value)[: _SHAPES_WIDTH - 3]}..."
    if key.endswith("bytes"):
        return size(value)
    if key.endswith("seconds"):
        return f"{value:.3f} s" if value >= 1 else f"{value * 1000:.3f} ms"
    if key.endswith("share"):
        return f"{value:.1%}"
    return f"{value:.4g}" if isinstance(value, float) else str(value)
