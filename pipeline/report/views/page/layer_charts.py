"""The charts that go by layer: error along the depth, sensitivity, time and partitions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby

from pipeline.core.results import Row
from pipeline.report.formats import cell, counted, model_label
from pipeline.report.store.report import Report
from pipeline.report.views.page import layers as join
from pipeline.report.views.page.charts import (
    Chart,
    Spec,
    as_text,
    bar_style,
    height_for,
    line_style,
    rows_axis,
    short,
    titled,
)
from pipeline.report.views.page.layer_table import DEVICES
from pipeline.report.views.page.layers import ByLayer, Layer, Source, gathered

_CEILING_DB = 80.0  # above this is float rounding, which would flatten the rest
_NAMED_TICKS, _MARKED_POINTS, _BARS = 36, 250, 12


def error_charts(report: Report, layers: list[Layer]) -> Iterator[Chart]:
    totals, owns = (
        gathered(report, layers, Source(None, it)) for it in ("sqnr_db", "local_sqnr_db")
    )
    for stage_id, models in totals.items():
        is_stepwise = report.results[stage_id].summary.get("against") == "previous"
        data = []
        for position, (model, own) in enumerate(models.items()):
            name = as_text(f"{model} against {next(iter(own.values()))[0].reference}")
            common = {"name": name, "legendgroup": name, **line_style(position)}
            data.append(common | _depth_series(own, is_own=False))
            data.append(
                common | _depth_series(owns[stage_id].get(model, {}), is_own=True) | {"yaxis": "y2"}
            )
        data = [series for series in data if series["x"]]
        if not data:
            continue
        legends = set()
        for series in data:
            series["showlegend"] = series["name"] not in legends
            legends.add(series["name"])
        drawn = [layers[number - 1] for number in sorted({x for s in data for x in s["x"]})]
        is_named = len(drawn) <= _NAMED_TICKS
        depth = titled("layer, by its number in the table")
        if is_named:
            ticks = [short(layer.label) for layer in drawn]
            depth = {"tickvals": [x.number for x in drawn], "ticktext": ticks, "tickangle": -30}
        layout = {"xaxis": depth, "yaxis": titled("SQNR so far, dB"), "hovermode": "closest"}
        if has_own := any("yaxis" in series for series in data):
            layout["xaxis"] = depth | {"anchor": "y2"}
            layout["yaxis"] = titled("so far, dB", domain=[0.54, 1])
            layout["yaxis2"] = titled("own, dB", domain=[0, 0.46])
        caption = "SQNR of each layer's output: higher is better."
        caption += " The line stops at 80 dB, and a layer with no error has no point."
        if has_own:
            caption += " Below, each layer's own error: the lowest points are where it arises."
            is_thinned = len(drawn) > _MARKED_POINTS
            caption += f" Only each model's lowest {_MARKED_POINTS} are drawn." * is_thinned
        title = "Error added by each step" if is_stepwise else "Error along the depth"
        yield Chart("error", stage_id, title, caption, 260 + 150 * has_own, data, layout, True)


def _depth_series(own: ByLayer, is_own: bool) -> Spec:
    points = {}
    for layer, items in own.items():
        fitting = filter(layer.is_all_of if is_own else layer.ends_with, items)
        if values := [it.value for it in fitting if it.value is not None]:
            points[layer] = min(values)
    mode = "lines+markers" if len(points) <= _MARKED_POINTS else "lines"
    if is_own:  # a layer's own error does not lead on to the next one's
        lowest = set(sorted(points, key=points.__getitem__)[:_MARKED_POINTS])
        points = {x: value for x, value in points.items() if x in lowest and value < _CEILING_DB}
        mode = "markers"
    return {
        "x": [layer.number for layer in points],
        "y": [round(min(value, _CEILING_DB), 2) for value in points.values()],
        "ids": [str(layer.number) for layer in points],
        "hovertext": [f"{as_text(x.label)}: {value:.1f} dB" for x, value in points.items()],
        "hoverinfo": "text+name",
        "mode": mode,
    }


def sensitivity_charts(report: Report, layers: list[Layer]) -> Iterator[Chart]:
    for stage_id, models in gathered(report, layers, join.SENSITIVITY).items():
        for model, own in models.items():
            worst = {
                layer: max(_blamed(rows), key=lambda row: row.get("error_share") or 0)
                for layer, rows in own.items()
            }
            known = [(layer, row) for layer, row in worst.items() if row.get("error_share")]
            top = sorted(known, key=lambda item: -item[1]["error_share"])[:_BARS]
            if not top:
                continue
            data = [
                _share_bars(top, exact, name, position)
                for position, (exact, name) in enumerate(((True, "measured"), (False, "estimated")))
                if any(bool(row["exact"]) == exact for _, row in top)
            ]
            most = top[0][1]["error_share"]
            layout = {
                "xaxis": titled(
                    "share of the output's error", tickformat=".0%", range=[0, 1.25 * most]
                ),
                "yaxis": rows_axis([layer.label for layer, _ in top]),
                "barmode": "overlay",
                "showlegend": True,
            }
            caption = f"{_some(len(top), len(own))} that cost the output most. Beside each bar, "
            caption += "the KL" if "kl" in top[0][1] else "the output's SQNR"
            caption += " with only that layer quantized."
            title = f"Sensitivity of {model}"
            yield Chart("sensitivity", stage_id, title, caption, height_for(len(top)), data, layout)


def _blamed(rows: list[Row]) -> list[Row]:
    """Those for the whole layer where there are any, with the figures that they are ranked by."""
    whole = [row for row in rows if row.get("part") in ("both", "kernel")] or rows
    ranked = {"sqnr_db": "balanced_sqnr_db", "error_share": "balanced_share"}
    return [row | {key: row[own] for key, own in ranked.items() if own in row} for row in whole]


def _share_bars(top: list[tuple[Layer, Row]], exact: bool, name: str, position: int) -> Spec:
    own = [(at, *item) for at, item in enumerate(top) if bool(item[1]["exact"]) == exact]
    return {
        **_bars(name, position),
        "y": [at for at, _, _ in own],
        "x": [row["error_share"] for _, _, row in own],
        "ids": [str(layer.number) for _, layer, _ in own],
        "text": ["≈" * (not exact) + _alone(row) for _, _, row in own],
        "textposition": "outside",
        "hovertext": [f"{as_text(x.label)}: {row['error_share']:.1%}" for _, x, row in own],
    }


def _alone(row: Row) -> str:
    kl = row.get("kl") or row.get("predicted_kl")
    return cell("kl", kl) if kl else f"{cell('sqnr_db', row['sqnr_db'])} dB"


def _bars(name: str, position: int) -> Spec:
    style = {"type": "bar", "orientation": "h", "hoverinfo": "text+name"}
    return {**style, "name": as_text(name), "marker": bar_style(position)}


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
        *_, last = times.values()
        timed = {layer for own in times.values() for layer in own}
        top = sorted(timed, key=lambda layer: (-last.get(layer, 0), layer.number))[:_BARS]
        data = [
            {
                **_bars(name, position),
                "y": list(range(len(top))),
                "x": [own.get(layer) for layer in top],
                "ids": [str(layer.number) for layer in top],
                "hovertext": [f"{as_text(x.label)}: {cell('self_ms', own.get(x))} ms" for x in top],
            }
            for position, (name, own) in enumerate(times.items())
        ]
        layout = {
            "xaxis": titled("ms for one batch"),
            "yaxis": rows_axis([layer.label for layer in top]),
            "showlegend": True,
        }
        caption = f"{_some(len(top), len(timed))} that take longest in {list(times)[-1]}. "
        caption += "A kernel that spans several layers counts for the first. A profiler adds to "
        caption += "every time."
        height = height_for(len(top), max(22, 11 * len(times)))
        yield Chart("time", stage_id, "Time by layer", caption, height, data, layout)


def partition_charts(report: Report, layers: list[Layer]) -> Iterator[Chart]:
    for stage_id, models in gathered(report, layers, join.PLACEMENT).items():
        result = report.results[stage_id]
        numbers = {id(r): x for own in models.values() for x, rows in own.items() for r in rows}
        lanes: dict[tuple[str, str], int] = {}
        for model, own in models.items():
            used = {"accelerator", "cpu", *(row["device"] for rows in own.values() for row in rows)}
            for device in (device for device in DEVICES if device in used):
                lanes[model, device] = len(lanes)
        data: dict[str, Spec] = {
            device: _bars(name, position) | {"x": [], "y": [], "base": [], "ids": []}
            for position, (device, name) in enumerate(DEVICES.items())
        }
        starts: dict[str, int] = defaultdict(int)
        runs = groupby(
            result.tables["placement"], lambda row: (row["model"], row["device"], row["partition"])
        )
        for (model, device, partition), run in runs:
            rows = list(run)
            first, last = numbers[id(rows[0])], numbers[id(rows[-1])]
            span = first.label if first is last else f"{first.label} to {last.label}"
            why = rows[0].get("reason") if partition is None else f"partition {partition}"
            point: Spec = {"x": len(rows), "y": lanes[model, device], "base": starts[model]}
            point |= {"ids": str(first.number), "text": "" if partition is None else str(partition)}
            point["hovertext"] = f"{as_text(span)}<br>{as_text(str(why))}"
            for key, value in point.items():
                data[device].setdefault(key, []).append(value)
            starts[model] += len(rows)
        labels = [f"{model}: " * (len(models) > 1) + DEVICES[device] for model, device in lanes]
        layout = {
            "xaxis": titled("layers, in running order"),
            "yaxis": rows_axis(labels),
            "barmode": "overlay",
            "showlegend": False,
            "uniformtext": {"mode": "hide", "minsize": 10},
        }
        inside = {"textposition": "inside", "insidetextanchor": "middle", "textangle": 0}
        bars = [series | inside for series in data.values() if series["x"]]
        counts = result.summary.get("partitions", {})
        caption = ", ".join(f"{m} has {counted(n, 'partition')}" for m, n in counts.items())
        caption += ", by an estimate" * result.summary.get("estimate", True)
        caption += ". A bar bears the number of its partition."
        title = f"Partitions on {result.summary.get('target')}"
        height = height_for(len(lanes), 30) - 20
        yield Chart("partitions", stage_id, title, caption, height, bars, layout, True)
