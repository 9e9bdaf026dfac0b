"""Makes the report of a deep model out of a shallow one's, by repeating its layers."""

from __future__ import annotations

import random
from pathlib import Path
from typing import Any

from pipeline.core.results import LAYER_GRAPH, NO_LAYER, Result, Row
from pipeline.report.store.files import Report
from pipeline.report.views.page.layers import joined_layers

_PREFIX = "backbone.encoder.stages.{}."


def deepened(report: Report, layers: int, folder: Path) -> Report:
    """With at least so many layers. Their figures differ, so that compression has no easy time."""
    own = sum(layer.name != NO_LAYER for layer in joined_layers(report))
    prefixes = [_PREFIX.format(copy) for copy in range(-(-layers // own))]
    chance = random.Random(0)
    results = {key: _repeated(result, prefixes, chance) for key, result in report.results.items()}
    return Report(folder, report.manifest, results)


def _repeated(result: Result, prefixes: list[str], chance: random.Random) -> Result:
    tables = {
        name: [_copy(row, prefix, chance) for prefix in prefixes for row in rows]
        if rows and "layer" in rows[0]
        else rows
        for name, rows in result.tables.items()
    }
    if edges := tables.get(LAYER_GRAPH):  # each copy reads the last row of the copy before it
        count = len(result.tables[LAYER_GRAPH])
        for number, row in enumerate(edges[count:], count):
            start = number - number % count
            row["inputs"] = [start + it for it in row["inputs"]] or [start - 1]
            row["type"] = row["type"].replace("input", "add").replace("output", "add")
    findings = [finding for finding in result.findings if not finding.layer]
    findings += [
        f.model_copy(update={"layer": p + f.layer, "message": f"{p}: {f.message}"})
        for p in prefixes
        for f in result.findings
        if f.layer
    ]
    measurements = [it for it in result.measurements if it.layer is None]
    measurements += [
        it.model_copy(update=_copy(vars(it), prefix, chance))
        for prefix in prefixes
        for it in result.measurements
        if it.layer is not None
    ]
    update = {"tables": tables, "findings": findings, "measurements": measurements}
    return result.model_copy(update=update)


def _copy(row: Row, prefix: str, chance: random.Random) -> Row:
    made = {name: _varied(value, chance) for name, value in row.items()}
    if row["layer"] not in (None, NO_LAYER):
        made["layer"] = prefix + row["layer"]
        if row.get("covers"):
            made["covers"] = [prefix + name for name in row["covers"]]
    if row.get("histogram"):
        made["histogram"] = [round(count * chance.uniform(0.5, 2)) for count in row["histogram"]]
    return made


def _varied(value: Any, chance: random.Random) -> Any:
    if isinstance(value, list):
        return [_varied(item, chance) for item in value]
    return value * chance.uniform(0.8, 1.2) if isinstance(value, float) else value
