"""The next step's command goes through a real shell and Hydra, and gives the intended config."""

import shutil
import subprocess

import pytest
import yaml

from pipeline.cli.main import main
from pipeline.core.results import MORE_SAMPLES, Finding, Objection, Result
from pipeline.report.decisions import commands
from pipeline.report.decisions.next_step import next_step
from pipeline.report.decisions.topics import topics
from pipeline.report.store.files import read_report
from pipeline.report.views.digest import verdict
from pipeline.report.views.render import write_pages
from pipeline.report.views.summary_table import figure_grid
from tests.report.made_up import in_memory, made, scores, timings, write, write_sweep

pytestmark = pytest.mark.skipif(not shutil.which("sh"), reason="needs a shell")

AWKWARD = 'it\'s $HOME, "é" (1) *.npz'
NEEDS = {"onnx": ["float"], "scores": ["float", "onnx", "samples"]}


def report_of(folder, overrides, config=None, objection=None, findings=(), **manifest):
    scored = scores().model_copy(update={"findings": list(findings)})
    results = {"float": made("load_model", "float", size=4000), "scores": scored}
    results["onnx"] = made("quantize", file="model.onnx", recipe={"overrides": []})
    manifest |= {"overrides": overrides, "needs": NEEDS}
    report = read_report(write(folder, config, manifest=manifest, **results))
    report.results["scores"].objections = {"onnx": [objection] if objection else []}
    return report


@pytest.fixture
def composed(capsys):
    def composed(command):
        script = f"quantscope() {{ printf '%s\\0' \"$@\"; }}; {command}"
        words = subprocess.run(["sh", "-c", script], capture_output=True, check=True).stdout
        assert main([*words.decode().split("\0")[:-1], "--cfg", "job"]) == 0
        return yaml.safe_load(capsys.readouterr().out)

    return composed


def test_a_model_and_data_of_the_users_own_experiment_are_carried_to_tune(tmp_path, composed):
    factory = {"_target_": "my.net", "name": "null", "sizes": [1, 2.5], "bias": False}
    stages = {
        "float": {"kind": "load_model", "factory": factory, "path": AWKWARD},
        "samples": {"kind": "load_data", "path": AWKWARD, "label": "0", "split": "eval"},
        "scores": {"kind": "evaluate", "data": "samples"},
    }
    overrides = ["+experiment=mine", "~stages.split", "limits.model=onnx", "seed=7"]
    overrides += ["profiler.stages=[split]"]
    loss = Objection(decision="check", reason="it lost some")
    report = report_of(tmp_path, overrides, {"stages": stages, "task": "binary"}, loss)

    config = composed(next_step(report, []).command)

    assert (config["name"], config["seed"], config["task"]) == ("tune", 7, "binary")
    assert (config["model"]["factory"], config["model"]["path"]) == (factory, AWKWARD)
    assert (config["data"]["path"], config["data"]["label"]) == (AWKWARD, "0")
    assert config["limits"]["model"] is None and "split" not in config["data"]
    assert config["profiler"]["stages"] is None


def test_a_findings_override_is_added_to_those_of_the_user(tmp_path, composed):
    old = {"match": "stem", "weights": {"bits": 8}}
    new = {"match": ["a[[]0]", ":add"], "activations": {"equalize": 0.5}}
    found = Finding(
        code="sensitive_layer",
        severity="warning",
        model="onnx",
        message="",
        advice="A.",
        override=new,
    )
    overrides = ["+experiment=quantize", "recipe.overrides=[{match:stem,weights:{bits:8}}]"]
    loss = Objection(decision="reject", reason="it lost much")
    report = report_of(tmp_path, overrides, {"recipe": {"overrides": [old]}}, loss, [found])

    assert composed(next_step(report, topics(report)).command)["recipe"]["overrides"] == [old, new]


@pytest.mark.parametrize(("limit", "raised"), [(300, 1200), (5000, None)])
def test_a_limit_on_the_samples_is_raised_only_if_it_was_reached(limit, raised, tmp_path):
    doubt = Objection(decision="check", reason="too few", advice=MORE_SAMPLES)
    report = report_of(tmp_path, [f"data.limit={limit}"], {"data": {"limit": limit}}, doubt)

    added = next_step(report, []).command.split()[2:]

    assert added == [f"++stages.samples.limit={raised}"] * bool(raised)


def test_only_the_example_ends_with_a_real_model(tmp_path):
    overrides = ["+experiment=qat_vs_float", "++stages.qat.steps=20", "threads=1"]
    example = {"float": {"factory": {"_target_": "pipeline.examples.digits.DigitsNet"}}}

    own = next_step(report_of(tmp_path / "a", overrides), [])
    first = next_step(report_of(tmp_path / "b", overrides, inputs=example), [])

    assert first.command == "quantscope +experiment=quantize model=resnet18 data=photos threads=1"
    assert own.command.split()[1:4] == overrides and "limits." in own.command


def test_a_report_without_scores_is_headed_by_what_it_measured():
    report = in_memory({"onnx": made("quantize"), "timing": timings()})

    assert verdict(report).title == "Measured speed, but not quality"


def test_every_view_has_the_file_and_the_command(tmp_path):
    report = report_of(tmp_path, ["+experiment=quantize"])
    write_pages(report)

    page, comment = ((tmp_path / it).read_text() for it in ("index.html", "report.md"))
    command = next_step(report, []).command
    assert '<a href="stages/onnx/model.onnx"' in page and f'"pasted">{command}<' in page
    assert "File: stages/onnx/model.onnx" in comment and f"```sh\n{command}\n```" in comment


def test_a_job_on_an_absent_device_is_skipped_and_has_its_sweeps_flags(tmp_path):
    absent = Finding(code="device_absent", severity="warning", message="no GPU")
    skipped = {"kind": "latency", "status": "skipped", "reason": "cuda is not available"}
    gpu = {"timing": Result(kind="latency", findings=[absent])}
    gpu["manifest"] = {"stages": {"timing": skipped}}
    start = ["quantscope", "--config-dir=my configs"]
    sweep = read_report(
        write_sweep(tmp_path, {"device=cpu": {}, "device=cuda": gpu}, command=start)
    )

    grid = figure_grid(sweep)

    rows = [dict(zip(grid.header, it, strict=True)) for it in grid.rows]
    assert {it["job"]: it["status"] for it in rows} == {"0": "ok", "1": "skipped"}
    assert rows[-1]["reason"] == "cuda is not available"
    assert commands.rerun(sweep.jobs[1]) == "quantscope '--config-dir=my configs' device=cuda"
