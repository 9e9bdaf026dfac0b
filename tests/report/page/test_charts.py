"""What the charts hold, against stored figures and values that are worked by hand."""

import json

import pytest

from pipeline.core.results import Measurement, Result
from pipeline.report.store.files import read_report
from pipeline.report.views.page.charts import Axis, Mark, Panel
from pipeline.report.views.page.layer_charts import error_charts, sensitivity_charts
from pipeline.report.views.page.layers import joined_layers
from pipeline.report.views.page.model_charts import frontier_charts, latency_charts
from pipeline.report.views.page.runtime_charts import job_charts
from tests.report.made_up import FORMAT_1, drift, in_memory, latency, timing, timings, write_sweep


def labels(axis):
    return [text for _, text in axis.ticks()]


@pytest.mark.parametrize(
    ("axis", "expected"),
    [
        (Axis("", 1.5, 60, is_log=True), ["2", "5", "10", "20", "50"]),
        (Axis("", 0.005, 2000, is_log=True), ["0.01", "1", "100"]),
        (Axis("", 21, 29, is_log=True), ["22", "24", "26", "28"]),
        (Axis("", 0.9705, 0.979, unit="%"), ["97.2%", "97.4%", "97.6%", "97.8%"]),
        (Axis.spanning("", [0.99], unit="%"), ["94%", "96%", "98%", "100%"]),
        (Axis("", -0.25, 0.15), ["-0.2", "-0.1", "0", "0.1"]),
        (Axis("", 0.5, 2.5, is_whole=True), ["1", "2"]),
    ],
)
def test_a_tick_is_labelled_with_its_whole_value(axis, expected):
    assert labels(axis) == expected


def test_a_log_axis_gives_each_decade_the_same_room_and_needs_positive_values():
    assert [Axis("", 1, 100, is_log=True).percent(it) for it in (1, 10, 100)] == [0, 50, 100]
    assert not Axis.spanning("KL", [0, 0.1], is_log=True).is_log
    assert [Axis.spanning("", [it], is_log=True).percent(it) for it in (0, 3)] == [50, 50]


def test_points_in_one_place_get_labels_that_do_not_overprint():
    marks = [Mark("point", [1], [1], text=str(number)) for number in range(6)]

    placed = list(Panel(Axis("", 0, 2), Axis("", 0, 2), marks).point_labels())

    assert len(placed) == len({(right, below) for _, right, below in placed}) >= 2


def test_the_error_chart_has_the_stored_figures_and_leads_to_each_layer():
    report = read_report(FORMAT_1)
    rows = json.loads((FORMAT_1 / "stages/drift/result.json").read_text())["tables"]["layers"]
    expected = [row["sqnr_db"] for row in rows if row["model"] == "calib"]

    (chart,) = error_charts(report, joined_layers(report))

    line, *points = (it for it in chart.panels[0].marks if it.style.name.startswith("calib"))
    assert line.y == expected
    assert sorted((it.layer, it.y[0]) for it in points) == list(zip(line.x, expected, strict=True))


def test_the_error_chart_names_a_layer_with_nan_and_draws_nothing_there():
    result = drift({"a": (40, 40), "b": (30, 30), "c": (20, 20), "d": (10, 10)})
    rows = result.tables["layers"]
    rows.insert(2, rows[1] | {"state": "nonfinite", "sqnr_db": None})  # a second output of b
    report = in_memory({"drift": result})

    (chart,) = error_charts(report, joined_layers(report))

    marks = chart.panels[0].marks
    assert [(it.x, it.y) for it in marks if it.shape == "line"] == [([1], [40]), ([3, 4], [20, 10])]
    assert {it.layer for it in marks if it.shape == "point"} == {1, 3, 4}
    assert "NaN or infinity in 1 layer, first in b." in chart.caption


def test_a_sensitivity_from_some_of_the_samples_is_marked_as_an_estimate():
    row = {"model": "onnx", "layer": "fc", "part": "both", "exact": True, "samples": 16}
    tables = {"layers": [row | {"sqnr_db": 30.0, "error_share": 1.0}]}
    for samples, text in ((16, "30.0 dB"), (48, "≈30.0 dB")):
        blame = Result(kind="sensitivity", summary={"samples": samples}, tables=tables)
        report = in_memory({"blame": blame})

        (chart,) = sensitivity_charts(report, joined_layers(report))

        assert chart.panels[0].rows == [("fc", text)]


def test_a_sweeps_jobs_are_compared_by_the_time_of_one_sample(tmp_path):
    jobs = {f"batch={n}": {"timing": timings(2.0, 4.0, batch_size=n)} for n in (1, 8)}

    (chart,) = job_charts(read_report(write_sweep(tmp_path, jobs)))

    assert sorted(it.x[1] for it in chart.marks) == [0.25, 0.5, 2, 4]


def test_a_box_holds_the_middle_half_of_the_calls():
    row = timing("onnx", 20.0)
    samples = [row | {"ms": ms} for ms in (1.0, 10.0, 20.0, 30.0, 50.0)]

    (chart,) = latency_charts(in_memory({"timing": latency(row, samples=samples)}))

    box, dots, median = chart.marks
    assert (box.x, median.x, dots.x) == ((10, 30), (20, 20), [1, 10, 20, 30, 50])
    assert chart.panels[0].x.is_log and "10" in labels(chart.panels[0].x)


def test_the_frontier_has_intervals_and_no_line_between_trials():
    shared = {"changes": "", "on_frontier": True, "chosen": False}
    rows = [
        shared | {"trial": "a", "accuracy": 0.9, "accuracy_low": 0.85, "accuracy_high": 0.93},
        shared | {"trial": "b", "accuracy": 0.8},
    ]
    rows[0] |= {"speedup": 1.5, "speedup_low": 1.4, "speedup_high": 1.7}
    rows[1] |= {"speedup": 2.0, "speedup_low": None, "speedup_high": None}
    score = Measurement(name="accuracy", model="t", value=0.9, unit="fraction", about="quality")
    tuned = Result(kind="tune", tables={"frontier": rows}, measurements=[score])

    (chart,) = frontier_charts(in_memory({"t": tuned}))

    lines = [(it.x, it.y) for it in chart.marks if it.shape == "line" and not it.style.name]
    assert lines == [([1.4, 1.7], [0.9, 0.9]), ([1.5, 1.5], [0.85, 0.93])]
