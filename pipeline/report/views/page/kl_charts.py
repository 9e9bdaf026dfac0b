"""A language model's charts: KL against size, and a map of its blocks by projection."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

from pipeline.core.results import Row
from pipeline.report.formats import cell
from pipeline.report.store.report import Report
from pipeline.report.views.page.charts import (
    Chart,
    Spec,
    as_text,
    height_for,
    line_style,
    rows_axis,
    titled,
)

_IN_A_BLOCK = re.compile(r"(.*?)\.(\d+)\.(.+)")
_SHADES = [[0, "#fff7d6"], [0.35, "#fdc56b"], [0.7, "#e2502b"], [1, "#67001f"]]
_DECADES = 3.5  # below the worst layer, all have the palest shade


def size_charts(report: Report) -> Iterator[Chart]:
    curves = {
        stage: rows
        for stage, result in report.results.items()
        if (rows := [it for it in result.tables.get("sizes", []) if it.get("predicted_kl")])
    }
    points = {it["model"]: it for it in _measured(report) if it["kl"] and it["bytes"]}
    if not curves and len(points) < 2:
        return
    data: list[Spec] = [
        {
            **line_style(position + 1),
            "name": "estimate" + f" ({as_text(stage)})" * (len(curves) > 1),
            "x": [it["file_bytes"] / 1e6 for it in rows],
            "y": [it["predicted_kl"] for it in rows],
            "hovertext": [f"{it['layers_at_8_bits']} layers at 8 bits" for it in rows],
        }
        for position, (stage, rows) in enumerate(curves.items())
    ]
    data += [_points(list(points.values()))] if points else []
    layout = {
        "xaxis": titled("size, MB", hoverformat=".4g"),
        "yaxis": titled("KL, log scale", type="log", dtick="D2", tickformat=".2~g"),
        "margin": {"t": 8, "r": 16, "b": 36, "l": 72},
        "showlegend": True,
    }
    caption = "Down and to the left is better. Bars are 95% intervals."
    if curves:
        caption += " The line is an estimate for the best mix of 4 and 8 bits at each size. It is"
        caption += " made on the calibration text, and usually lies under the measured KL."
    yield Chart("sizes", ", ".join(curves), "KL against size", caption, 330, data, layout)


def _measured(report: Report) -> Iterator[Row]:
    for result in report.results.values():
        for row in (it for it in result.tables.get("frontier", []) if not it["chosen"]):
            yield {"kl": None, **row, "model": row["trial"], "bytes": row.get("file_bytes")}
        values = {(it.model, it.name): it.value for it in result.measurements}
        for it in (it for it in result.measurements if it.name == "kl" and not it.layer):
            size = values.get((it.model, "file_bytes")) or values.get((it.model, "size_bytes"))
            ends = {"kl_low": it.low, "kl_high": it.high}
            yield {"model": it.model, "kl": it.value, **ends, "bytes": size}


def _points(rows: list[Row]) -> Spec:
    below, above = (
        [abs((it.get(end) or it["kl"]) - it["kl"]) for it in rows] for end in ("kl_low", "kl_high")
    )
    return {
        "name": "measured",
        "mode": "markers+text",
        "x": [it["bytes"] / 1e6 for it in rows],
        "y": [it["kl"] for it in rows],
        "error_y": {"array": above, "arrayminus": below, "symmetric": False, "thickness": 1.4},
        "text": [f" {as_text(it['model'])}" for it in rows],
        "textposition": "top right",
        "cliponaxis": False,
        "marker": {"color": line_style(0)["line"]["color"], "size": 9},
    }


def map_charts(report: Report) -> Iterator[Chart]:
    """From `sensitivity`, or else from what the stage that made the model predicted."""
    found = {
        stage: (stage, rows)
        for stage, result in report.results.items()
        if (rows := result.tables.get("precisions"))
    }
    for stage, result in report.of_kind("sensitivity").items():
        for model in result.summary["models"]:
            own = (it for it in result.tables["layers"] if it["model"] == model)
            if rows := [it for it in own if it.get("predicted_kl")]:
                found[model] = stage, sorted(rows, key=lambda it: it["position"])
    for model, (stage, rows) in found.items():
        rows = [it for it in rows if it.get("predicted_kl")]
        if any(_IN_A_BLOCK.fullmatch(it["layer"]) for it in rows):
            yield _map(model, stage, rows)


def _map(model: str, stage: str, rows: list[Row]) -> Chart:
    inside = [(found, it) for it in rows if (found := _IN_A_BLOCK.fullmatch(it["layer"]))]
    is_one_stack = len({found[1] for found, _ in inside}) == 1
    cells = [(int(at[2]), at[3] if is_one_stack else f"{at[1]}.{at[3]}", it) for at, it in inside]
    rest = [it for it in rows if not _IN_A_BLOCK.fullmatch(it["layer"])]
    beside = [(0, it["layer"].rpartition(".")[2], it) for it in rest]
    (data, names), (more, others) = _cells(cells, ""), _cells(beside, "2")
    height, top = max(len(names), len(others)), math.log10(max(it["predicted_kl"] for it in rows))
    least = max(math.log10(min(it["predicted_kl"] for it in rows)), top - _DECADES)
    ticks = [n * 10.0**power for power in range(-12, 3) for n in (1, 3)]
    bar = {"tickvals": list(map(math.log10, ticks)), "ticktext": [f"{it:.1g}" for it in ticks]}
    bar |= {"thickness": 12, "x": 1.0}
    plain = {"showgrid": False, "zeroline": False, "fixedrange": True}
    lanes = {"range": [height - 0.5, -0.5]}
    last = max(block for block, _, _ in cells)
    layout = {
        "xaxis": titled(
            "block", domain=[0, 0.82], range=[-0.5, last + 0.5], dtick=last // 16 + 1, **plain
        ),
        "yaxis": rows_axis(names) | lanes,
        "xaxis2": {"domain": [0.95, 0.99], "range": [-0.5, 0.5], "visible": False, **plain},
        "yaxis2": rows_axis(others) | lanes | {"anchor": "x2"},
        "coloraxis": {"colorscale": _SHADES, "cmin": least, "cmax": top, "colorbar": bar},
        "showlegend": False,
    }
    caption = "The estimated KL with only that layer rounded: darker is worse. A dot marks 8 bits."
    title = f"Blocks of {model}"
    return Chart("blocks", stage, title, caption, height_for(height, 28), data + more, layout, True)


def _cells(cells: list[tuple[int, str, Row]], axes: str) -> tuple[list[Spec], list[str]]:
    """The heat map with its dots, and the names of its rows. The parts of one layer add up."""
    names = list(dict.fromkeys(name for _, name, _ in cells))
    blocks = range(max((block for block, _, _ in cells), default=0) + 1)
    sums = [[0.0 for _ in blocks] for _ in names]
    texts = [["" for _ in blocks] for _ in names]
    for block, name, row in cells:
        sums[at := names.index(name)][block] += row["predicted_kl"]
        bits = f", {row['bits']} bits" if row["bits"] else ""
        texts[at][block] = f"{as_text(row['layer'])}{bits}: ≈{cell('kl', sums[at][block])}"
    wide = [(block, names.index(name)) for block, name, row in cells if row["bits"] == 8]
    on = {"xaxis": f"x{axes}", "yaxis": f"y{axes}"}
    logs = [[math.log10(it) if it else None for it in own] for own in sums]
    heat = {"type": "heatmap", "z": logs, "coloraxis": "coloraxis", "xgap": 2, "ygap": 2}
    dots = {"x": [x for x, _ in wide], "y": [y for _, y in wide], "hoverinfo": "skip"}
    marker = {"color": "#fff", "size": 7, "line": {"color": "#000", "width": 1}}
    return [
        on | heat | {"hovertext": texts, "hoverinfo": "text", "hoverongaps": False},
        on | dots | {"mode": "markers", "marker": marker},
    ], names
