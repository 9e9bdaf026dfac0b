"""The charts of layers: error along the model, sensitivity, time and partitions."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import groupby

from pipeline.core.results import Row
from pipeline.report.formats import cell, counted, model_label
from pipeline.report.store.report import Report
from pipeline.report.views.page import layers as join
from pipeline.report.views.page.charts import Axis, Chart, Mark, Panel, Rows, Style, series_style
from pipeline.report.views.page.layer_table import DEVICES
from pipeline.report.views.page.layers import ByLayer, Item, Layer, Source, gathered

_CEILING_DB = 80.0  # a higher SQNR is float rounding, and would flatten the rest of the line
_NAMED_TICKS, _NAME_CHARS, _LARGE_POINTS, _MARKED_POINTS, _BARS = 36, 16, 60, 250, 12


def error_charts(report: Report, layers: list[Layer]) -> Iterator[Chart]:
    totals, owns = (
        gathered(report, layers, Source(None, it)) for it in ("sqnr_db", "local_sqnr_db")
    )
    for stage_id, models in totals.items():
        so_far: list[Mark] = []
        alone: list[Mark] = []
        broken = ""
        for position, (model, own) in enumerate(models.items()):
            reference = next(iter(own.values()))[0].reference
            style = series_style(position, f"{model} against {reference}")
            values = _lowest(own, Layer.ends_with)
            so_far += [*_lines(values, style), *_points(values, style)]
            each = _lowest(owns[stage_id].get(model, {}), Layer.is_all_of)
            alone += _points({it: db for it, db in each.items() if db < _CEILING_DB}, style)
            if lost := [it.label for it, db in values.items() if db == -math.inf]:
                broken += f"{model} gives NaN or infinity in {counted(len(lost), 'layer')}, "
                broken += f"first in {lost[0]}. Such layers have no point. "
        if not (numbers := sorted({int(x) for mark in so_far + alone for x in mark.x})):
            continue
        title = "layer, by its number in the table"
        depth = Axis(title, numbers[0] - 0.5, numbers[-1] + 0.5, is_whole=True)
        sets = ("accumulated SQNR, dB", so_far), ("SQNR of the layer alone, dB", alone)
        panels = [
            Panel(depth, Axis.spanning(name, (y for it in marks for y in it.y)), marks, 150)
            for name, marks in sets
            if marks
        ]
        if numbers[-1] - numbers[0] < _NAMED_TICKS:
            names = [(number, _short(layers[number - 1].label)) for number in numbers]
            panels = [replace(it, x=replace(depth, title="")) for it in panels[:-1]] + [
                replace(panels[-1], names=names)
            ]
        caption = f"{broken}The SQNR of each layer's output: higher is better. Values over 80 dB "
        caption += "are drawn at 80, and a layer with no error has no point."
        if alone:
            caption += " The lower panel shows each layer by itself, if it is under 80 dB."
        if len(numbers) > _MARKED_POINTS:
            caption += f" Only each model's lowest {_MARKED_POINTS} layers have points."
        is_stepwise = report.results[stage_id].summary.get("against") == "previous"
        title = "Error added by each step" if is_stepwise else "Error along the model"
        yield Chart("error", stage_id, title, caption, panels, is_wide=True)


def _short(label: str) -> str:
    """Keeps the end of a path, which is what tells layers apart."""
    return label if len(label) <= _NAME_CHARS else f"…{label[1 - _NAME_CHARS :]}"


def _lowest(own: ByLayer, fits: Callable[[Layer, Item], bool]) -> dict[Layer, float]:
    """The SQNR of each layer's worst output. It is inf with no error, and -inf with a NaN."""
    known = {
        layer: [it.ranked for it in items if fits(layer, it) and it.ranked is not None]
        for layer, items in own.items()
    }
    return {layer: min(values) for layer, values in known.items() if values}


def _lines(values: dict[Layer, float], style: Style) -> Iterator[Mark]:
    """The line stops at a layer whose SQNR is infinite, so that it suggests no value there."""
    for is_finite, run in groupby(values.items(), lambda item: math.isfinite(item[1])):
        heights = {layer.number: min(db, _CEILING_DB) for layer, db in run}
        if is_finite:
            yield Mark("line", list(heights), list(heights.values()), style)


def _points(values: dict[Layer, float], style: Style) -> Iterator[Mark]:
    finite = sorted((it for it in values if math.isfinite(values[it])), key=values.__getitem__)
    if len(finite) > _LARGE_POINTS:
        style = replace(style, symbol="dot")
    for layer in finite[:_MARKED_POINTS][::-1]:  # the lowest come last, and are drawn on top
        height = min(values[layer], _CEILING_DB)
        tip = f"{layer.label}: {values[layer]:.1f} dB, {style.name}"
        yield Mark("point", [layer.number], [height], style, tip, layer.number)


def sensitivity_charts(report: Report, layers: list[Layer]) -> Iterator[Chart]:
    measured, estimated, rows = series_style(0, "measured"), series_style(1, "estimated"), Rows()
    for stage_id, models in gathered(report, layers, join.SENSITIVITY).items():
        for model, own in models.items():
            worst = {
                layer: max(_ranked_rows(items), key=lambda row: row.get("error_share") or 0)
                for layer, items in own.items()
            }
            known = [(layer, row) for layer, row in worst.items() if row.get("error_share")]
            top = sorted(known, key=lambda item: -item[1]["error_share"])[:_BARS]
            if not top:
                continue
            bars = []
            for at, (layer, row) in enumerate(top):
                share, style = row["error_share"], measured if row["exact"] else estimated
                tip = f"{layer.label}: {share:.1%}, {style.name}"
                bars.append(Mark("bar", (0, share), rows.band(at), style, tip, layer.number))
            axis = Axis.spanning("share of the output's error", bars[0].x, unit="%")
            samples = report.results[stage_id].summary.get("samples") or 0
            labels = [(it.label, _alone(row, samples)) for it, row in top]
            caption = f"{_some(len(top), len(own))} that add most error to the output. "
            caption += "On the right is the output's " + ("KL" if "kl" in top[0][1] else "SQNR")
            caption += " with only that layer quantized"
            used = top[0][1].get("samples")
            caption += f", on {counted(used, 'sample')}." if used else "."
            panel = rows.panel(axis, labels, bars, [layer.number for layer, _ in top])
            yield Chart("sensitivity", stage_id, f"Sensitivity of {model}", caption, [panel])


def _ranked_rows(rows: list[Row]) -> list[Row]:
    """The rows for the whole layer, if there are any, with the figures that rank the layers."""
    whole = [row for row in rows if row.get("part") in ("both", "kernel")] or rows
    ranked = {"sqnr_db": "balanced_sqnr_db", "error_share": "balanced_share"}
    return [row | {key: row[own] for key, own in ranked.items() if own in row} for row in whole]


def _alone(row: Row, samples: int) -> str:
    """As in the table of layers, an SQNR from only some of the samples counts as an estimate."""
    if kl := row.get("kl") or row.get("predicted_kl"):
        return "≈" * (not row["exact"]) + cell("kl", kl)
    is_estimate = not row["exact"] or row.get("samples", samples) < samples
    return f"{'≈' * is_estimate}{cell('sqnr_db', row['sqnr_db'])} dB"


def _some(shown: int, count: int) -> str:
    return f"The {counted(shown, 'layer')}" + (f" of {count:,}" if shown < count else "")


def time_charts(report: Report, layers: list[Layer]) -> Iterator[Chart]:
    for stage_id, models in gathered(report, layers, join.TIMES).items():
        times = {
            model_label(next(iter(own.values()))[0]): {
                layer: sum(row["self_ms"] for row in rows) for layer, rows in own.items()
            }
            for own in models.values()
        }
        *_, (last_name, last) = times.items()
        timed = {layer for own in times.values() for layer in own}
        top = sorted(timed, key=lambda layer: (-last.get(layer, 0), layer.number))[:_BARS]
        rows, bars = Rows(max(10, 7 * len(times))), []
        for position, (name, own) in enumerate(times.items()):
            style = replace(series_style(position, name), dash="")
            for at, layer in ((at, it) for at, it in enumerate(top) if it in own):
                band = rows.band(at, position, len(times))
                tip = f"{layer.label}: {cell('self_ms', own[layer])} ms, {name}"
                bars.append(Mark("bar", (0, own[layer]), band, style, tip, layer.number))
        axis = Axis.spanning("ms for one batch", (x for bar in bars for x in bar.x))
        labels = [(it.label, f"{cell('self_ms', last[it])} ms" if it in last else "") for it in top]
        caption = f"{_some(len(top), len(timed))} that take longest in {last_name}, whose times "
        caption += "are on the right. A kernel that runs several layers is counted under the first "
        caption += "of them. The profiler makes every time a little longer."
        panel = rows.panel(axis, labels, bars, [layer.number for layer in top])
        yield Chart("time", stage_id, "Time by layer", caption, [panel])


def partition_charts(report: Report, layers: list[Layer]) -> Iterator[Chart]:
    colours = {device: series_style(at, "").colour for at, device in enumerate(DEVICES)}
    for stage_id, models in gathered(report, layers, join.PLACEMENT).items():
        result, lanes = report.results[stage_id], Rows(18)
        numbers = {id(r): x for own in models.values() for x, rows in own.items() for r in rows}
        lane_of: dict[tuple[str, str], int] = {}
        for model, own in models.items():
            used = {"accelerator", "cpu", *(row["device"] for rows in own.values() for row in rows)}
            for device in (device for device in DEVICES if device in used):
                lane_of[model, device] = len(lane_of)
        bars: list[Mark] = []
        done: Counter[str] = Counter()
        runs = groupby(
            result.tables["placement"], lambda row: (row["model"], row["device"], row["partition"])
        )
        for (model, device, partition), run in runs:
            rows = list(run)
            first, last = numbers[id(rows[0])], numbers[id(rows[-1])]
            tip = first.label if first is last else f"{first.label} to {last.label}"
            tip += f": {rows[0].get('reason') if partition is None else f'partition {partition}'}"
            span, band = (done[model], done[model] + len(rows)), lanes.band(lane_of[model, device])
            text, style = "" if partition is None else str(partition), Style("", colours[device])
            bars.append(Mark("bar", span, band, style, tip, first.number, text))
            done[model] += len(rows)
        labels = [(f"{m}: " * (len(models) > 1) + DEVICES[device], "") for m, device in lane_of]
        axis = Axis("layers, in running order", 0, max(done.values()), is_whole=True)
        counts = result.summary.get("partitions", {})
        caption = ", ".join(f"{m} has {counted(n, 'partition')}" for m, n in counts.items())
        caption += ", by an estimate" * result.summary.get("estimate", True)
        caption += ". The number on a bar is that of its partition."
        title = f"Partitions on {result.summary.get('target')}"
        title += ", an example chip" * any(it.example for it in result.measurements)
        yield Chart("partitions", stage_id, title, caption, [lanes.panel(axis, labels, bars)], True)
