"""Renders index.html from the fields shared with report.md, plus its layers and charts."""

from __future__ import annotations

from typing import Any

from pipeline.core.results import LAYER_GRAPH, Result, Row
from pipeline.report.decisions.candidates import featured
from pipeline.report.decisions.commands import with_layer_errors
from pipeline.report.decisions.figures import first
from pipeline.report.formats import group_name
from pipeline.report.store.report import COMPARISONS_FOLDER, JOBS_FOLDER, Report
from pipeline.report.store.versions import has_index, versions
from pipeline.report.views.page import kl_charts, layer_charts, model_charts, stage_graph
from pipeline.report.views.page.layer_details import packed_details
from pipeline.report.views.page.layer_table import column_groups, row_flags
from pipeline.report.views.page.layers import Layer, joined_layers
from pipeline.report.views.page.layout import can_lay_out
from pipeline.report.views.page.model_graph import model_graph
from pipeline.report.views.page.runtime_charts import job_charts, runtime_charts
from pipeline.report.views.page.tiles import tiles
from pipeline.report.views.templating import render

_PAGE_BYTES = 14_000_000
_DETAILS_START = '<script type="text/plain" id="layer-details">'
_STAGE_CELLS = 40_000  # in all the stages' raw tables together. More would slow the page down
_ROWS_AT_ONCE = 300  # how many layers the table shows before the reader asks for all
_MOST_EVIDENCE = 100  # how many findings are listed under one cause


def page_text(report: Report, shared: dict[str, Any]) -> str:
    layers = joined_layers(report)
    fields = shared | _fields(report, layers)
    text = render("report.html", fields)
    if not layers:
        return text
    # The layers' details get whatever is left of the page's size budget.
    details = packed_details(layers, _PAGE_BYTES - len(text.encode(errors="replace")))
    return text.replace(_DETAILS_START, _DETAILS_START + details, 1)


def _fields(report: Report, layers: list[Layer]) -> dict[str, Any]:
    model = featured(report)
    charts = [
        *(runtime_charts if report.manifest.choices else job_charts)(report),
        *kl_charts.map_charts(report),
        *kl_charts.size_charts(report),
        *layer_charts.error_charts(report, layers),
        *layer_charts.sensitivity_charts(report, layers),
        *layer_charts.time_charts(report, layers),
        *model_charts.latency_charts(report),
        *model_charts.frontier_charts(report),
        *layer_charts.partition_charts(report, layers),
    ]
    groups = column_groups(report, layers)
    flags = row_flags(layers, groups)
    return {
        "links": _links(report),
        "model": model,
        "tiles": tiles(report, model) if model else [],
        "layers": layers,
        "groups": groups,
        "errors_command": _errors_command(report, model) if model else None,
        "layer_flags": flags,
        "all_flags": {flag for own in flags for flag in own},
        "finding_rows": {f: layer.number for layer in reversed(layers) for f in layer.findings},
        "layer_numbers": {group_name(it.covers, it.call): it.number for it in layers},
        "rows_at_once": _ROWS_AT_ONCE,
        "most_evidence": _MOST_EVIDENCE,
        "charts": charts,
        "model_graph": model_graph(report, layers, model),
        "lacks_layout": not can_lay_out()
        and any(LAYER_GRAPH in it.tables for it in report.results.values()),
        "graph": stage_graph.stage_graph(report.manifest),
        "box": {"width": stage_graph.WIDTH, "height": stage_graph.HEIGHT},
        "shown_columns": _shown_columns,
        "shown_summary": _shown_summary,
        "max_cells": _cells_for_each(report),
    }


def _errors_command(report: Report, model: str) -> str | None:
    """The command that adds each layer's error, for a run that scored only the outputs."""
    scored = first(report, "quality", model)
    if {"featuremap_similarity", "sensitivity"} & {*report.manifest.kinds.values()} or not scored:
        return None
    if scored.reference == model or scored.reference not in report.manifest.stages:
        return None
    return with_layer_errors(report, scored.stage, scored.reference or "", model)


def _links(report: Report) -> list[tuple[str, str]]:
    """The text and address of links to the index, to a job's sweep and to the version before."""
    folder = report.folder.absolute()
    is_in_sweep = folder.parent.name in (JOBS_FOLDER, COMPARISONS_FOLDER) and folder.name.isdigit()
    version, up = (folder.parents[1], "../../") if is_in_sweep else (folder, "")
    links = []
    if has_index(version.parent.parent):
        links.append(("All reports", f"{up}../../index.html"))
    if is_in_sweep:
        links.append((f"Sweep {version.name}", "../../index.html"))
    elif version in (known := versions(version.parent)):
        earlier = [it for it in known[: known.index(version)] if (it / "index.html").is_file()]
        links += ((f"Previous: {it.name}", f"../{it.name}/index.html") for it in earlier[-1:])
    return links


def _shown_columns(result: Result, table: str) -> list[str]:
    """Hide empty columns of score tables, which have classification's columns for every task."""
    names, rows = result.columns_of(table), result.tables[table]
    if "task" not in result.summary:
        return names
    return [name for name in names if any(row.get(name) is not None for row in rows)]


def _shown_summary(result: Result) -> Row:
    own = result.summary
    return {key: it for key, it in own.items() if it is not None or "task" not in own}


def _cells_for_each(report: Report) -> int:
    """The most cells that one table may show. Small tables are whole; large ones share the rest."""
    sizes = sorted(
        len(rows) * len(result.columns_of(name))
        for result in report.results.values()
        for name, rows in result.tables.items()
    )
    left = _STAGE_CELLS
    for position, size in enumerate(sizes):
        if size > (share := left // (len(sizes) - position)):
            return share
        left -= size
    return _STAGE_CELLS
