"""The series behind the chart of error by layer."""

from __future__ import annotations

import html
from typing import Any

from pipeline.report.store import Report
from pipeline.results import Row


def error_charts(report: Report) -> list[dict[str, Any]]:
    """One chart for each featuremap_similarity stage that has a figure to draw."""
    charts = []
    for stage_id, result in report.results.items():
        rows = result.tables.get("layers", []) if result.kind == "featuremap_similarity" else []
        if not any(row["sqnr_db"] is not None for row in rows):
            continue
        series: dict[str, list[Row]] = {}
        for row in rows:
            series.setdefault(f"{row['model']} vs {row['reference']}", []).append(row)
        by_length = sorted(series.values(), key=len, reverse=True)
        charts.append(
            {
                "stage": stage_id,
                "against": result.summary["against"],
                "layers": list(dict.fromkeys(_label(row) for own in by_length for row in own)),
                "series": [_series(name, own) for name, own in series.items()],
            }
        )
    return charts


def _series(name: str, rows: list[Row]) -> dict[str, Any]:
    return {
        "name": _as_text(name),
        "layers": [_label(row) for row in rows],
        "total": [row["sqnr_db"] for row in rows],
        "local": [row["local_sqnr_db"] for row in rows],
    }


def _label(row: Row) -> str:
    call = f" (call {row['call']})" if row["call"] else ""
    output = f" [{row['output']}]" if row["output"] else ""
    return _as_text(f"{row['layer']}{call}{output}")


def _as_text(label: str) -> str:
    """plotly reads some HTML tags in labels."""
    return html.escape(label, quote=False)
