"""The table that compares a sweep's jobs, on results written by hand."""

import csv
import io
import json

import pytest
from rich.console import Console

from pipeline import Finding, Result
from pipeline.report.__main__ import main
from pipeline.report.store import files as store
from pipeline.report.store.manifest import StageRecord
from pipeline.report.views import terminal
from pipeline.report.views.summary_table import figure_grid
from pipeline.report.writing.recovery import end_job
from pipeline.report.writing.sweep_writer import SweepWriter
from pipeline.report.writing.writer import RunWriter


def timing(model, batch_size, median_ms, speedup=None, device="cpu"):
    row = {"model": model, "runtime": "onnxruntime", "device": device, "batch_size": batch_size}
    row |= {"threads": 2, "simulated": False, "median_ms": median_ms, "speedup": speedup}
    low, high = (speedup - 0.1, speedup + 0.2) if speedup else (None, None)
    return row | {"reference": speedup and "float", "speedup_low": low, "speedup_high": high}


def latency(*rows, findings=()):
    return Result(kind="latency", tables={"timings": list(rows)}, findings=list(findings))


def everything():
    score = {"reference": "float", "device": "cpu", "samples": 200, "agreement": 1.0}
    peak = {"model": "int8", "runtime": "onnxruntime", "device": "cpu", "threads": 2}
    scores = [
        {"model": "float", "accuracy": 0.98, "sqnr_db": None, "size_bytes": 4000, "state": "ok"},
        {"model": "int8", "accuracy": 0.97, "sqnr_db": 27.0, "size_bytes": 1000, "state": "ok"},
    ]
    peaks = [{"batch_size": 8, "peak_bytes": 8000}, {"batch_size": 64, "peak_bytes": 64000}]
    census = {"float": {"device": "cpu"}, "int8": {"integer_kernels": 2, "quantized_layers": 3}}
    return {
        "scores": Result(kind="evaluate", tables={"scores": [score | row for row in scores]}),
        "timing": latency(
            timing("float", 1, 4.0),
            timing("float", 8, 12.0),
            timing("int8", 1, 8.0, 0.5),
            timing("int8", 8, 6.0, 2.0),
            findings=[Finding(code="slower", severity="warning", model="int8", message="slower")],
        ),
        "memory": Result(kind="memory", tables={"memory": [peak | row for row in peaks]}),
        "kernels": Result(kind="kernels", summary={"models": census}, tables={"kernels": [{}]}),
        "split": Result(
            kind="deploy_device",
            summary={"target": "npu", "partitions": {"int8": 2}, "mac_share": {"int8": 0.75}},
            tables={"placement": [{"model": "int8"}]},
        ),
    }


def start(folder, overrides, results, to_come=()):
    writer = RunWriter(folder, "mine", {}, overrides)
    writer.expect(dict.fromkeys([*results, *to_come], "any"))
    for stage_id, result in results.items():
        writer.add_result(stage_id, result, {})
        writer.add_stage(stage_id, StageRecord(kind=result.kind, status="ok"))
    return writer


class Sweep:
    def __init__(self, folder, key, values):
        self.folder, self.jobs = folder, [["+experiment=x", f"{key}={v}"] for v in values]
        self.writer = SweepWriter(folder, "mine", {}, ["+experiment=x"], self.jobs)

    def start(self, number, results, to_come=()):
        return start(self.folder / f"jobs/{number}", self.jobs[number], results, to_come)

    def columns(self, *names):
        rows = json.loads((self.folder / "sweep.json").read_text())["tables"]["sweep"]
        return [tuple(row[name] for name in names) for row in rows]


def test_figures_join_by_model_and_conditions(tmp_path):
    sweep = Sweep(tmp_path, "recipe", ["a", "'b c'"])
    sweep.start(0, everything()).finish("never")
    sweep.start(1, {"timing": latency(timing("int8", 1, 1.0, device="cuda"))}).finish("never")

    assert sweep.writer.finish().status == "ok"

    names = "sweep.recipe", "model", "batch_size", "accuracy", "median_ms", "speedup", "peak_bytes"
    assert sweep.columns(*names, "findings") == [
        ("a", "float", 1, 0.98, 4.0, None, None, []),
        ("a", "float", 8, 0.98, 12.0, None, None, []),
        ("a", "int8", 1, 0.97, 8.0, 0.5, None, ["slower"]),
        ("a", "int8", 8, 0.97, 6.0, 2.0, 8000, ["slower"]),
        ("a", "int8", 64, 0.97, None, None, 64000, ["slower"]),
        ("b c", "int8", 1, None, 1.0, None, None, []),  # no speed-up over another job's model
    ]
    assert (
        "| 0 | a | ok | int8 | cpu | 8 | 97.0% | -1.0 pt | 100.0% | 27.0 | 1 kB | 6 | 2.00× float "
        "| 1.90 to 2.20 | 8 kB | 2 of 3 | 2 | 75% | slower |"
    ) in (tmp_path / "report.md").read_text()
    with (tmp_path / "sweep.csv").open(newline="") as file:
        assert [row["median_ms"] for row in csv.DictReader(file)][-2:] == ["", "1.0"]


def test_every_job_has_a_row_and_a_reason_however_it_ended(tmp_path):
    sweep = Sweep(tmp_path, "++seed", range(6))
    done = {"timing": latency(timing("int8", 1, 3.0))}
    failed = sweep.start(0, done)
    failed.add_stage("late", StageRecord(kind="any", status="failed", reason="<b>no</b>"))
    failed.finish("never")
    sweep.start(1, done, to_come=["next", "last"])
    end_job(tmp_path / "jobs/1", "mine", sweep.jobs[1], "failed", "killed")
    sweep.start(2, {}, to_come=["first"])
    sweep.writer.job_lost(2, "node down")
    sweep.writer.job_lost(3, "cancelled")
    sweep.start(5, done).finish("never")
    (tmp_path / "jobs/5/manifest.json").write_text("")

    manifest = sweep.writer.finish()

    assert (manifest.status, {job.status for job in manifest.jobs}) == ("failed", {"failed"})
    *rows, damaged = sweep.columns("sweep.seed", "median_ms", "reason")
    assert rows == [
        ("0", 3.0, "late failed: <b>no</b>"),
        ("1", 3.0, "next failed: killed"),
        ("2", None, "first failed: node down"),
        ("3", None, "it never started: cancelled"),
        ("4", None, "it never started"),
    ]
    assert damaged[0] == "5" and "cannot read" in damaged[2]
    page = (tmp_path / "index.html").read_text()
    assert "<b>no" not in page
    linked = [n for n in range(6) if f'href="jobs/{n}/index.html"' in page]
    assert linked == [n for n in range(6) if (tmp_path / f"jobs/{n}/index.html").is_file()]
    assert linked == [0, 1, 2, 5]


def test_a_job_that_never_started_gets_the_values_that_no_other_took(tmp_path):
    sweep = Sweep(tmp_path, "seed", "12")
    start(tmp_path / "jobs/0", sweep.jobs[1], {}).finish("never")

    sweep.writer.finish(interrupted=True)

    assert sweep.columns("sweep.seed", "status") == [("2", "ok"), ("1", "interrupted")]


def test_render_takes_in_the_jobs_that_outlived_their_sweep(tmp_path):
    sweep = Sweep(tmp_path, "seed", "12")
    sweep.writer.manifest.process.started -= 1000  # so the process counts as gone
    store.write_json(tmp_path / "manifest.json", sweep.writer.manifest)
    for number in (0, 1):
        sweep.start(number, {"timing": latency(timing("int8", 1, number + 1.0))}).finish("never")

    assert main(["render", str(tmp_path)]) == 0

    assert sweep.columns("status", "median_ms") == [("ok", 1.0), ("ok", 2.0)]


def test_a_sweep_that_was_stored_without_reasons_or_a_plan_opens(tmp_path, capsys):
    start(tmp_path / "jobs/0", ["seed=1"], {"t": latency(timing("int8", 1, 3.0))}).finish("never")
    jobs = [
        {"number": 0, "overrides": ["seed=1"], "status": "ok"},
        {"number": 1, "overrides": [], "status": "failed"},
    ]
    stored = {"schema": 1, "name": "mine", "status": "failed", "jobs": jobs}
    (tmp_path / "manifest.json").write_text(json.dumps(stored))

    assert main(["show", str(tmp_path)]) == 0
    assert "job 1, reason: it never started" in capsys.readouterr().out


def test_a_single_run_shows_each_timing_and_says_which_one_it_quotes(tmp_path):
    manifest = start(tmp_path, [], everything()).finish("never")

    grid = figure_grid(store.read_report(tmp_path))
    assert grid.header[: grid.labels] == ["model", "batch"]
    assert [row[grid.header.index("median ms")] for row in grid.rows[:4]] == ["4", "12", "8", "6"]
    assert "cpu, 2 threads" in grid.note
    assert "0.50×" in manifest.verdict and "batch size 1." in manifest.verdict


@pytest.mark.parametrize("width", [60, 80, 120])
def test_a_narrow_terminal_breaks_the_table_and_not_its_figures(width, tmp_path):
    sweep = Sweep(tmp_path, "recipe", "ab")
    sweep.start(0, everything()).finish("never")
    sweep.writer.finish()
    screen = io.StringIO()

    terminal.print_grid(Console(file=screen, width=width), figure_grid(store.read_report(tmp_path)))

    for figure in ("2.00× float", "1.90 to 2.20", "reference", "2 of 3", "75%"):
        assert figure in screen.getvalue()
