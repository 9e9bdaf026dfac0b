"""Reports from before measurements. Expected values are read from their own JSON.

`decided/digits/v0001` is a real report with decisions, less its largest tables of layers.
"""

import json
import shutil
from pathlib import Path

import pytest

from pipeline import Measurement, Result
from pipeline.core.results import MORE_SAMPLES, REAL_SAMPLES, WITH_LABELS
from pipeline.report.__main__ import main
from pipeline.report.decisions.candidates import candidates_of
from pipeline.report.decisions.figures import first
from pipeline.report.decisions.next_step import next_step
from pipeline.report.decisions.topics import topics
from pipeline.report.diff.compare import compare
from pipeline.report.index.page import write_index
from pipeline.report.store.files import read_report
from tests.report.made_up import FORMAT_1, dump, edit, write

DECIDED = Path(__file__).parent / "decided" / "digits" / "v0001"


def stored(folder, stage, table):
    rows = json.loads((folder / "stages" / stage / "result.json").read_text())["tables"][table]
    return next(row for row in rows if row["model"] == "onnx")


@pytest.mark.parametrize("folder", [FORMAT_1, DECIDED])
@pytest.mark.parametrize(
    ("about", "stage", "table", "names"),
    [
        ("quality", "scores", "scores", ("accuracy", "agreement", "sqnr_db")),
        ("size", "scores", "scores", ("size_bytes",)),
        ("speed", "timing", "timings", ("median_ms", "speedup")),
        ("placement", "placement", "coverage", ("partitions", "mac_share")),
    ],
)
def test_its_tables_become_measurements(folder, about, stage, table, names):
    figures, row = first(read_report(folder), about, "onnx"), stored(folder, stage, table)

    assert [figures.value(name) for name in names] == [row[name] for name in names]


def test_intervals_and_decisions_are_kept():
    report, row = read_report(DECIDED), stored(DECIDED, "scores", "scores")

    accuracy = first(report, "quality", "onnx").get("accuracy")

    assert (accuracy.drop_low, accuracy.drop_high) == (
        row["accuracy_drop_low"],
        row["accuracy_drop_high"],
    )
    assert [(it.model, it.decision) for it in candidates_of(report)] == [("onnx", "ship")]


@pytest.mark.parametrize(
    ("reason", "step"),
    [
        ("16 samples cannot settle it: why. Quality on 16 samples: 99.8% accuracy", MORE_SAMPLES),
        ("The output is at 9.0 dB, under 30, and no accuracy vouches for it", WITH_LABELS),
        ("It was scored on random input", REAL_SAMPLES),
        ("Its accuracy falls by over 1 point. 16 samples cannot settle it", "stages.qat.steps=0"),
        ("It was not shown to be smaller or faster", "float model"),
    ],
)
def test_a_stored_check_keeps_its_next_step(reason, step, tmp_path):
    folder = shutil.copytree(DECIDED, tmp_path / "v0001")
    decided = {"decision": "check", "reason": reason}
    edit(folder / "manifest.json", lambda it: it["candidates"][0].update(decided))

    report = read_report(folder)

    assert step in str(next_step(report, topics(report)))
    assert [it.decision for it in candidates_of(report)] == ["check"]


def test_a_report_without_decisions_or_edges_gets_them_and_never_ships():
    report = read_report(FORMAT_1)

    assert report.path_to("onnx") == ["source", "float", "fused", "calib", "qat", "int8", "onnx"]
    assert [(it.model, it.decision) for it in candidates_of(report)] == [
        ("onnx", "check"),
        ("tuned", "check"),
    ]


def test_findings_get_their_group_call_and_cause(tmp_path):
    def off(layer, said, reason):
        message = f"{said} would leave (an estimate): {reason}"
        return {"code": "cpu_fallback", "severity": "warning", "layer": layer, "message": message}

    findings = [off("act", "fc + act (call 1)", "Erf"), off("b", "b", "wide"), off("c", "c", "Erf")]
    folder = write(tmp_path, own=Result(kind="own"))
    edit(folder / "stages/own/result.json", lambda it: it.update(findings=findings))

    report = read_report(folder)

    assert [(it.covers, it.call) for it in report.findings] == [
        (["fc", "act"], 1),
        (["b"], None),
        (["c"], None),
    ]
    assert [[it.finding.layer for it in topic.items] for topic in topics(report)] == [
        ["act", "c"],
        ["b"],
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("folder", "interval"), [(FORMAT_1, ""), (DECIDED, " (98.7% to 100.0%)")])
def test_it_is_compared_with_a_new_report_and_starts_its_trend(folder, interval, tmp_path):
    """The interval is Wilson's for 448 of 449. The older report stores none."""
    old, new = (shutil.copytree(folder, tmp_path / "mine" / it) for it in ("v0001", "v0002"))
    row = stored(folder, "scores", "scores")
    shared = {"model": "onnx", "reference": "float", "about": "quality", "unit": "fraction"}
    accuracy = Measurement(name="accuracy", value=row["accuracy"] - 0.1, **shared)
    dump(new / "stages/scores/result.json", Result(kind="evaluate", measurements=[accuracy]))

    moves = compare(read_report(old), read_report(new), model="onnx").regressions
    write_index(tmp_path)

    assert (moves[0].figure, moves[0].new - moves[0].old) == ("accuracy", pytest.approx(-0.1))
    trend = f'aria-label="accuracy: {row["accuracy"]:.1%}{interval}, {accuracy.value:.1%}"'
    assert trend in (tmp_path / "index.html").read_text(encoding="utf-8")
    assert main(["render", str(old)]) == 0


def test_a_stored_metric_with_no_direction_is_never_a_regression(tmp_path):
    def with_loss(name, value):
        def change(result):
            result["summary"]["task_metrics"] = ["loss"]
            for row in result["tables"]["scores"]:
                row["loss"] = value

        folder = shutil.copytree(DECIDED, tmp_path / name)
        edit(folder / "stages/scores/result.json", change)
        return read_report(folder)

    assert compare(with_loss("v0001", 0.9), with_loss("v0002", 0.1)).regressions == []
