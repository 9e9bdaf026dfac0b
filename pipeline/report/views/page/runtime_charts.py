"""The charts of a sweep: of its runtimes if it compares any, and otherwise of its jobs."""

from __future__ import annotations

from collections.abc import Iterator

from pipeline.report.decisions.choice import contenders, leading_scores
from pipeline.report.formats import cell, counted, figure_text, label, model_label
from pipeline.report.store.report import Report
from pipeline.report.views.page.charts import COLOURS, GREY, Axis, Chart, Mark, Rows, Style
from pipeline.report.views.summary_table import SWEEP, sweep_table

_SHIP, _OTHER = Style("to ship", COLOURS[2]), Style("others", GREY)
_INTERVAL = Style("95% interval of the speed-up", COLOURS[3])


def runtime_charts(sweep: Report) -> Iterator[Chart]:
    """Quality, size and speed, in three panels with the same rows."""
    for number, choice in enumerate(sweep.manifest.choices):
        if not (rows := [it for it in contenders(sweep, number) if it["median_ms"]]):
            continue
        rows = [it | {"common_speedup": 1.0} if it["is_baseline"] else it for it in rows]
        quality = leading_scores(sweep.comparisons[number])[:1]
        figures = [(it.name, label(it.name), it.unit) for it in quality]
        figures += [("file_bytes", "size on disk, MB", "bytes")]
        figures += [("common_speedup", "speed against the baseline", "×")]
        picked, lanes, panels = {(it.job, it.model) for it in choice.ship[:1]}, Rows(12), []
        for name, title, unit in figures:
            marks, labels = [], []
            for at, row in enumerate(rows):
                own, text = f"{row['model']} on {row['runtime']}", figure_text(row.get(name), unit)
                labels.append((own, text + " noisy" * bool(unit == "×" and row["noise"])))
                if row.get(name) is not None:
                    style = _SHIP if (row["job"], row["model"]) in picked else _OTHER
                    span = 0, row[name] / (1e6 if unit == "bytes" else 1)
                    marks.append(Mark("bar", span, lanes.band(at), style, f"{own}: {text}"))
                if unit == "×" and row["common_speedup_low"]:
                    ends = row["common_speedup_low"], row["common_speedup_high"]
                    tip = "{:.2f} to {:.2f}×".format(*ends)
                    marks.append(Mark("line", ends, [lanes.middle(at)] * 2, _INTERVAL, tip))
            suffix = {"fraction": "%", "×": "×"}.get(unit, "")
            axis = Axis.spanning(title, [0, *(x for it in marks for x in it.x)], unit=suffix)
            panels.append(lanes.panel(axis, labels, marks))
        caption = "Each model's quality, size and speed on each runtime."
        yield Chart("runtimes", choice.where, "Runtimes", caption, panels, is_wide=True)


def job_charts(sweep: Report) -> Iterator[Chart]:
    rows = sweep_table(sweep).tables[SWEEP] if sweep.is_sweep else []
    lanes, marks, labels = Rows(), [], []
    for at, row in enumerate(it for it in rows if it["median_ms"] and it["batch_size"]):
        ms, threads = row["median_ms"] / row["batch_size"], counted(row["threads"], "thread")
        name = f"{row['device']}, batch {row['batch_size']}, {threads}: {model_label(row)}"
        text = f"{cell('sample_ms', ms)} ms" + ", noisy" * bool(row["noise"])
        labels.append((f"{name} in job {row['job']}", text))
        marks.append(Mark("bar", (0, ms), lanes.band(at)))
    if marks:
        panel = lanes.panel(Axis.spanning("ms", (x for it in marks for x in it.x)), labels, marks)
        caption = "The median time of a batch, divided by the batch size."
        yield Chart("jobs", "", "Time for one sample", caption, [panel], is_wide=True)
