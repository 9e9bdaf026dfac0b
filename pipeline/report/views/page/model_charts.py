"""The charts of whole models: the spread of their timings, and the tuning frontier."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from statistics import quantiles
from typing import Any

from pipeline.core.limits import Limit
from pipeline.core.results import Measurement, Row
from pipeline.report.decisions.figures import in_leading_order
from pipeline.report.formats import cell, counted, figure_text, label
from pipeline.report.store.report import Report
from pipeline.report.views.page.charts import (
    COLOURS,
    GREY,
    Axis,
    Chart,
    Mark,
    Panel,
    Rows,
    Style,
    series_style,
)

_CONDITIONS = ("runtime", "batch_size", "threads")
_MOST_POINTS = 200
_LOG_AXIS_RATIO = 30
_FLOAT, _GOAL = Style("float model", GREY, dash="6 3"), Style("goal", COLOURS[2], dash="2 3")
_ON_FRONTIER, _BEATEN = Style("on the frontier"), Style("beaten on both counts", GREY, "cross")
_CHOSEN = Style("chosen", COLOURS[3], "ring")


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
        rows, marks, labels = Rows(20), [], []
        for at, (case, row) in enumerate(timings.items()):
            marks += _box(rows.band(at), row, samples[case])
            median = figure_text(row["median_ms"], "ms")
            labels.append((_label(row, list(timings.values())), median))
        times = [ms for own in samples.values() for ms in own]
        is_log = max(times) > _LOG_AXIS_RATIO * min(times) > 0
        unit = "decode step" if "contexts" in result.tables else "batch"
        axis = Axis.spanning(f"ms for one {unit}", times if is_log else [0, *times], is_log)
        caption = "Each dot is one timed call. A box holds the middle half of the calls, and has "
        caption += "a line at the median, which is also written on the right."
        if max(map(len, samples.values())) > _MOST_POINTS:
            caption += f" Longer series are thinned evenly to {_MOST_POINTS} dots."
        yield Chart("latency", stage_id, "Latency", caption, [rows.panel(axis, labels, marks)])


def _by_context(stage_id: str, rows: list[Row]) -> Iterator[Chart]:
    cases: dict[tuple[Any, ...], list[Row]] = defaultdict(list)
    for row in rows:
        cases[_case(row)].append(row)
    for phase in ("decode", "prefill") if len(rows) > len(cases) else ():
        marks, column = [], f"{phase}_tokens_per_s"
        for at, own in enumerate(cases.values()):
            style = series_style(at, _label(own[0], rows))
            points = [(it["context_length"], it[column]) for it in own if it[column] is not None]
            if points:
                marks.append(Mark("line", [x for x, _ in points], [y for _, y in points], style))
            for x, y in points:
                tip = f"{style.name}: {cell(column, y)} tokens a second at a context of {x:,}"
                marks.append(Mark("point", [x], [y], style, tip))
        if not marks:
            continue
        across = Axis.spanning("context length", (x for it in marks for x in it.x), is_log=True)
        up = Axis.spanning("tokens a second", [0, *(y for it in marks for y in it.y)])
        caption = "How fast the model "
        caption += "generates one token after another." if phase == "decode" else "reads a prompt."
        title = f"{phase.capitalize()} speed"
        yield Chart(phase, stage_id, title, caption, [Panel(across, up, marks, 200)])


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


def _box(band: tuple[float, float], row: Row, samples: list[float]) -> list[Mark]:
    ordered, count = sorted(samples), min(len(samples), _MOST_POINTS)
    shown = [ordered[round(at * (len(ordered) - 1) / max(count - 1, 1))] for at in range(count)]
    low, median, high = quantiles(ordered, method="inclusive") if count > 1 else ordered * 3
    colour, (top, bottom) = GREY if row.get("simulated") else COLOURS[0], band
    # Steps of the golden ratio spread the dots evenly over the row's height.
    heights = [top + (bottom - top) * (0.1 + 0.8 * (at * 0.618 % 1)) for at in range(count)]
    tip = f"{row['model']}: {counted(len(ordered), 'call')} from {ordered[0]:.3g} to "
    tip += f"{ordered[-1]:.3g} ms. The middle half took {low:.3g} to {high:.3g} ms."
    return [
        Mark("bar", (low, high), band, Style("", colour, dash="none"), tip),
        Mark("dots", shown, heights, Style("", colour)),
        Mark("line", (median, median), (top - 2, bottom + 2), Style("", COLOURS[3]), tip),
    ]


def frontier_charts(report: Report) -> Iterator[Chart]:
    """No line joins the points: trials may be timed in separate processes, or with noise."""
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
        key = [_trial_text(figure, row) for row in points]
        marks = [it for at, row in enumerate(points) for it in _trial(name, row, at + 1, key[at])]
        speeds, scores = _goal_levels(goals, figure)
        xs = [*(x for it in marks for x in it.x), *(x for x, _ in speeds)]
        ys = [*(y for it in marks for y in it.y), *(y for y, _ in scores)]
        across = Axis.spanning("speed against the float model", xs, unit="×")
        title = label(name) + ", dB" * (figure.unit == "dB")
        up = Axis.spanning(title, ys, unit="%" * (figure.unit == "fraction"))
        rules = [Mark("line", (x, x), (up.low, up.high), style) for x, style in speeds]
        rules += [Mark("line", (across.low, across.high), (y, y), style) for y, style in scores]
        caption = "Each recipe that was built, scored on samples that the search never saw. "
        caption += f"{'Up' if figure.higher_is_better else 'Down'} and to the right is better. "
        caption += "The thin bars are 95% intervals: speeds whose bars overlap may not differ."
        caption += " The frontier is decided by the outputs' error." * (name != "sqnr_db")
        panel = Panel(across, up, rules + marks)
        yield Chart("frontier", stage_id, "Tuning frontier", caption, [panel], key=key)


def _trial_text(figure: Measurement, row: Row) -> str:
    speed = cell("speedup", row["speedup"])
    if row.get("speedup_low") and row.get("speedup_high"):
        speed += " ({speedup_low:.2f} to {speedup_high:.2f})".format(**row)
    speed += ", a noisy timing" * bool(row.get("noise"))
    score = figure_text(row[figure.name], figure.unit)
    return f"{row['trial']}{' (chosen)' * row['chosen']}: {score} at {speed}; {row['changes']}"


def _trial(name: str, row: Row, number: int, tip: str) -> Iterator[Mark]:
    x, y, style = row["speedup"], row[name], _ON_FRONTIER if row["on_frontier"] else _BEATEN
    speeds, scores = (
        [row.get(f"{it}_{end}") for end in ("low", "high")] for it in ("speedup", name)
    )
    for xs, ys in ((speeds, [y, y]), ([x, x], scores)):
        if len(ends := [float(it) for it in (*xs, *ys) if it is not None]) == 4:
            yield Mark("line", ends[:2], ends[2:], Style("", style.colour), tip)
    yield Mark("point", [x], [y], style, tip, text=str(number))
    if row["chosen"]:
        yield Mark("point", [x], [y], _CHOSEN, tip)


def _goal_levels(goals: list[Limit], figure: Measurement) -> tuple[list[tuple[float, Style]], ...]:
    """The speeds and the scores at which a line marks the float model or a goal."""
    before = None if figure.relative else figure.reference_value
    speeds, scores = [(1.0, _FLOAT)], [] if before is None else [(before, _FLOAT)]
    for it in (it for it in goals if it.name in ("speedup", figure.name)):
        if it.side != "max_drop":
            (speeds if it.name == "speedup" else scores).append((it.bound, _GOAL))
        elif before is not None:
            scores.append((before + it.bound * (-1 if figure.higher_is_better else 1), _GOAL))
    return speeds, scores
