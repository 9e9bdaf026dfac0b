"""The charts of whole models: the spread of their timings, and the tuning frontier."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from pipeline.core.limits import Limit
from pipeline.core.results import Measurement, Row
from pipeline.report.decisions.figures import in_leading_order
from pipeline.report.formats import cell, counted, figure_text, label
from pipeline.report.store.report import Report
from pipeline.report.views.page.charts import (
    COLOURS,
    GREY,
    Chart,
    Spec,
    as_text,
    height_for,
    line_style,
    rows_axis,
    titled,
)

_CONDITIONS = ("runtime", "batch_size", "threads")
_MOST_POINTS = 200
_LOG_AXIS_RATIO = 30


def latency_charts(report: Report) -> Iterator[Chart]:
    for stage_id, result in report.of_kind("latency").items():
        yield from _by_context(stage_id, result.tables.get("contexts", []))
        samples: dict[tuple[Any, ...], list[float]] = defaultdict(list)
        for row in result.tables.get("samples", []):
            samples[_case(row)].append(row["ms"])
        # A model that is listed twice has one set of samples under its name.
        timings = {_case(row): row for row in result.tables["timings"]} if samples else {}
        timings = {case: row for case, row in timings.items() if case in samples}
        if not timings:
            continue
        data = [_box(at, row, samples[case]) for at, (case, row) in enumerate(timings.items())]
        everything = [ms for own in samples.values() for ms in own]
        is_log = max(everything) > _LOG_AXIS_RATIO * min(everything) > 0
        scale = {"type": "log"} if is_log else {"rangemode": "tozero"}
        unit = "decode step" if "contexts" in result.tables else "batch"
        layout = {
            "xaxis": titled(f"ms for one {unit}" + ", log scale" * is_log, **scale),
            "yaxis": rows_axis([_label(row, list(timings.values())) for row in timings.values()]),
            "showlegend": False,
        }
        caption = "Each dot is a call. A box holds the middle half, with a line at the median."
        if max(map(len, samples.values())) > _MOST_POINTS:
            caption += f" Longer series are thinned evenly to {_MOST_POINTS} calls."
        height = height_for(len(data), 46)
        yield Chart("latency", stage_id, "Latency", caption, height, data, layout)


def _by_context(stage_id: str, rows: list[Row]) -> Iterator[Chart]:
    cases: dict[tuple[Any, ...], list[Row]] = defaultdict(list)
    for row in rows:
        cases[_case(row)].append(row)
    for phase in ("decode", "prefill") if len(rows) > len(cases) else ():
        data = [
            {"name": as_text(_label(own[0], rows)), "x": [it["context_length"] for it in own]}
            | {"y": [it[f"{phase}_tokens_per_s"] for it in own], **line_style(at)}
            for at, own in enumerate(cases.values())
        ]
        layout = {
            "xaxis": titled("context length", type="log", tickvals=data[0]["x"]),
            "yaxis": titled("tokens a second", rangemode="tozero"),
            "showlegend": True,
        }
        caption = "Writing one token." if phase == "decode" else "Reading a whole prompt."
        yield Chart(phase, stage_id, f"{phase.capitalize()} speed", caption, 280, data, layout)


def _case(row: Row) -> tuple[Any, ...]:
    return tuple(row.get(name) for name in ("model", *_CONDITIONS))


def _label(row: Row, rows: list[Row]) -> str:
    words = {
        "runtime": row.get("runtime"),
        "batch_size": f"batch {row.get('batch_size')}",
        "threads": counted(row.get("threads") or 0, "thread"),
    }
    own = [other for other in rows if other["model"] == row["model"]]
    notes = [str(words[name]) for name in words if any(o.get(name) != row.get(name) for o in own)]
    notes += ["simulated"] * bool(row.get("simulated")) + ["noisy"] * bool(row.get("noise"))
    return row["model"] + (f" ({', '.join(notes)})" if notes else "")


def _box(position: int, row: Row, samples: list[float]) -> Spec:
    ordered, count = sorted(samples), min(len(samples), _MOST_POINTS)
    steps = (round(at * (len(ordered) - 1) / max(count - 1, 1)) for at in range(count))
    return {
        "type": "box",
        "orientation": "h",
        "name": as_text(row["model"]),
        "y0": position,
        "x": [float(f"{ordered[step]:.4g}") for step in steps],
        "boxpoints": "all",
        "pointpos": 0,
        "jitter": 0.7,
        "width": 0.6,
        "marker": {"color": GREY if row.get("simulated") else COLOURS[0], "size": 3},
        "line": {"width": 1.4},
        "fillcolor": "rgba(128,128,128,0.12)",
        "hoverinfo": "x",
    }


def frontier_charts(report: Report) -> Iterator[Chart]:
    for stage_id, result in report.of_kind("tune").items():
        rows = result.tables.get("frontier", [])
        timed = [row for row in rows if row["speedup"] is not None]
        goals = [
            Limit.of(it["goal"], it["wanted"])
            for it in result.tables.get("goals", [])
            if isinstance(it["wanted"], int | float)
        ]
        known = in_leading_order(it for it in result.measurements if it.about == "quality")
        # The figure that a goal names, or else the task's score.
        names = (it for it in (*(goal.name for goal in goals), *known) if it in known)
        name = next((it for it in names if any(row.get(it) is not None for row in timed)), None)
        if name is None:
            continue
        figure = known[name]
        points = sorted((r for r in timed if r[name] is not None), key=lambda r: r["speedup"])
        series = (
            ("on the frontier", [p for p in points if p["on_frontier"]], "circle", COLOURS[0], 9),
            ("beaten on both", [p for p in points if not p["on_frontier"]], "x", GREY, 9),
            ("chosen", [p for p in points if p["chosen"]], "star-open", COLOURS[3], 22),
        )
        data = [_trials(figure, *each) for each in series if each[1]]
        ticks = {"tickformat": ".1%"} if figure.unit == "fraction" else {}
        layout = {
            "xaxis": titled("speed against float ONNX", ticksuffix="×"),
            "yaxis": titled(as_text(label(name)) + ", dB" * (figure.unit == "dB"), **ticks),
            "shapes": list(_goal_lines(goals, figure)),
            "showlegend": True,
        }
        caption = "Each recipe that was built, on samples that the search never saw. "
        caption += f"{'Up' if figure.higher_is_better else 'Down'} and to the right is better."
        caption += " The frontier goes by the outputs' error." * (name != "sqnr_db")
        yield Chart("frontier", stage_id, "Tuning frontier", caption, 330, data, layout)


def _trials(
    figure: Measurement, name: str, rows: list[Row], symbol: str, colour: str, size: int
) -> Spec:
    return {
        "name": name,
        "mode": "lines+" * (name == "on the frontier") + "markers+text",
        "x": [row["speedup"] for row in rows],
        "y": [row[figure.name] for row in rows],
        # The chosen one's name goes with its star, which is wider.
        "text": [as_text(row["trial"]) * (row["chosen"] == (name == "chosen")) for row in rows],
        "textposition": "bottom center",
        "cliponaxis": False,
        "marker": {"symbol": symbol, "color": colour, "size": size},
        "line": {"color": colour, "width": 1.4},
        "hovertext": [
            as_text(
                f"{figure_text(r[figure.name], figure.unit)} at "
                f"{cell('speedup', r['speedup'])}: {r['changes']}"
            )
            for r in rows
        ],
        "hoverinfo": "text",
    }


def _goal_lines(goals: list[Limit], figure: Measurement) -> Iterator[Spec]:
    before = None if figure.relative else figure.reference_value
    lines = [("x", 1.0, "float"), ("y", before, "float")]
    for it in (it for it in goals if it.name in ("speedup", figure.name)):
        if it.side != "max_drop":
            lines.append(("x" if it.name == "speedup" else "y", it.bound, "goal"))
        elif before is not None:
            lines.append(("y", before + it.bound * (-1 if figure.higher_is_better else 1), "goal"))
    for axis, value, text in lines:
        if value is not None:
            other = "y" if axis == "x" else "x"
            anchors = {"xanchor": "left", "yanchor": "top"} if axis == "x" else {"xanchor": "right"}
            yield {
                "type": "line",
                **{f"{axis}0": value, f"{axis}1": value, f"{other}0": 0, f"{other}1": 1},
                f"{other}ref": "paper",
                "line": {"color": GREY, "width": 1, "dash": "dash"},
                "label": {"text": f" {text} ", "textposition": "end", "textangle": 0, **anchors},
            }
