"""A language model's charts: KL against size, and a map of its blocks by projection."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator

from pipeline.core.results import Row
from pipeline.report.formats import cell
from pipeline.report.store.report import Report
from pipeline.report.views.page.charts import Axis, Chart, Mark, Panel, Rows, Style, series_style

_IN_A_BLOCK = re.compile(r"(.*?)\.(\d+)\.(.+)")
# From the worst layer down, each shade covers half a decade of KL.
_SHADES = ("#8c0d25", "#c92a25", "#ec6534", "#fb9f4f", "#fdc972", "#fde6a5", "#f6f1d5")
_EIGHT_BITS = Style("8 bits", "#0a84d0", "dot")


def size_charts(report: Report) -> Iterator[Chart]:
    curves = {
        stage: rows
        for stage, result in report.results.items()
        if (rows := [it for it in result.tables.get("sizes", []) if it.get("predicted_kl")])
    }
    points = {it["model"]: it for it in _measured(report) if it["kl"] and it["bytes"]}
    if not curves and len(points) < 2:
        return
    marks, key = [], []
    for position, (stage, rows) in enumerate(curves.items()):
        style = series_style(position + 1, "estimate" + f" ({stage})" * (len(curves) > 1))
        sizes, kls = [it["file_bytes"] / 1e6 for it in rows], [it["predicted_kl"] for it in rows]
        marks.append(Mark("line", sizes, kls, style))
        for x, y, row in zip(sizes, kls, rows, strict=True):
            tip = f"≈{cell('kl', y)} at {x:.4g} MB, with {row['layers_at_8_bits']} layers at 8 bits"
            marks.append(Mark("point", [x], [y], style, tip))
    for number, row in enumerate(points.values(), 1):
        x, ends = row["bytes"] / 1e6, [row.get(end) or 0 for end in ("kl_low", "kl_high")]
        key.append(f"{row['model']}: {cell('kl', row['kl'])} at {x:.4g} MB")
        if ends[1]:
            marks.append(Mark("line", (x, x), ends, tip="{:.3g} to {:.3g}".format(*ends)))
        marks.append(Mark("point", [x], [row["kl"]], Style("measured"), key[-1], text=str(number)))
    across = Axis.spanning("size, MB", (x for it in marks for x in it.x))
    up = Axis.spanning("KL", (y for it in marks for y in it.y), is_log=True)
    caption = "Down and to the left is better. The thin bars are 95% intervals."
    if curves:
        caption += " The line is an estimate for the best mix of 4 and 8 bits at each size. It is"
        caption += " made on the calibration text, and usually lies under the measured KL."
    panels = [Panel(across, up, marks)]
    yield Chart("sizes", ", ".join(curves), "KL against size", caption, panels, key=key)


def _measured(report: Report) -> Iterator[Row]:
    for result in report.results.values():
        for row in (it for it in result.tables.get("frontier", []) if not it["chosen"]):
            yield {"kl": None, **row, "model": row["trial"], "bytes": row.get("file_bytes")}
        values = {(it.model, it.name): it.value for it in result.measurements}
        for it in (it for it in result.measurements if it.name == "kl" and not it.layer):
            size = values.get((it.model, "file_bytes")) or values.get((it.model, "size_bytes"))
            ends = {"kl_low": it.low, "kl_high": it.high}
            yield {"model": it.model, "kl": it.value, **ends, "bytes": size}


def map_charts(report: Report) -> Iterator[Chart]:
    """Uses the estimates of `sensitivity`, or else those of the stage that made the model."""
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
    """A row for each projection and a column for each block. Other layers get rows at the end."""
    matches = [(_IN_A_BLOCK.fullmatch(it["layer"]), it) for it in rows]
    is_one_stack = len({at[1] for at, _ in matches if at}) == 1
    cells: dict[tuple[str, int | None], list[Row]] = defaultdict(list)
    for at, row in sorted(matches, key=lambda item: not item[0]):
        name = row["layer"] if not at else at[3] if is_one_stack else f"{at[1]}.{at[3]}"
        cells[name, int(at[2]) if at else None].append(row)
    # The parts of one layer add up.
    sums = {place: sum(it["predicted_kl"] for it in own) for place, own in cells.items()}
    top = math.floor(2 * math.log10(max(sums.values())))
    floors = [10 ** ((top - step) / 2) for step in range(len(_SHADES) - 1)]
    words = [*(f"≥ {it:.2g}" for it in floors), "less"]
    styles = [Style(*each) for each in zip(words, _SHADES, strict=True)]
    names, lanes, marks = list(dict.fromkeys(name for name, _ in cells)), Rows(16), []
    axis = Axis("block", -0.5, max(block or 0 for _, block in cells) + 0.5, is_whole=True)
    for (name, block), own in cells.items():
        lane, kl, bits = names.index(name), sums[name, block], own[-1]["bits"]
        span = (axis.low, axis.high) if block is None else (block - 0.5, block + 0.5)
        tip = own[-1]["layer"] + f", {bits} bits" * bool(bits) + f": ≈{cell('kl', kl)}"
        style = styles[sum(kl < floor for floor in floors)]
        marks.append(Mark("bar", span, lanes.band(lane), style, tip))
        if bits == 8:
            marks.append(Mark("point", [sum(span) / 2], [lanes.middle(lane)], _EIGHT_BITS, tip))
    caption = "The estimated KL with only that layer quantized: red is worst. A layer that is in "
    caption += "no block takes a whole row."
    panel = lanes.panel(axis, [(name, "") for name in names], marks)
    return Chart("blocks", stage, f"Blocks of {model}", caption, [panel], True, styles=styles)
