"""The command, on a user's own model, data and experiment."""

import shlex

import pytest
import torch

MINE = ["model=custom", "model.factory=my_net.build", "model.path=best.pt"]
MINE += ["data=custom", "data.path=x.npz", "data.label=y"]

EXPERIMENT = """\
# @package _global_
name: mine
stages:
  float:  {kind: load_model, factory: {_target_: my_net.build, width: 8}, path: best.pt}
  photos: {kind: load_data, path: x.npz, label: y, batch_size: 8}
  calib:  {kind: calibrate, model: float, data: photos}
  int8:   {kind: convert, model: calib}
  onnx:   {kind: export_onnx, model: int8, data: photos}
  drift:  {kind: featuremap_similarity, models: [float, calib, int8, onnx], data: photos}
  split:  {kind: deploy_device, models: [onnx], data: photos, target: bpu_bayes}
"""


def test_the_users_own_model_and_arrays_and_a_rerun_of_the_saved_config(workplace):
    done = workplace.run("+experiment=ptq_vs_float", *MINE, "~stages.timing")
    workplace.run(
        "--config-dir", "outputs/ptq_vs_float/v0001", "--config-name", "config", "cache=false"
    )

    first, again = (
        workplace.table(f"ptq_vs_float/{v}", "scores", "scores") for v in ("v0001", "v0002")
    )
    assert (first["float"]["accuracy"], first["float"]["samples"]) == (1, 30)
    assert first["onnx"]["sqnr_db"] > 25
    assert first == again
    assert workplace.alarms("ptq_vs_float/v0001") == []
    assert (
        "a library grumbles"
        in (workplace.folder / "outputs/ptq_vs_float/v0001/run.log").read_text()
    )
    assert "grumbles" not in done.stdout + done.stderr
    assert not {"multirun", ".hydra"} & {path.name for path in workplace.folder.rglob("*")}


def test_the_users_own_experiment_and_a_gate_on_its_warnings(workplace):
    (workplace.folder / "configs/experiment").mkdir(parents=True)
    (workplace.folder / "configs/experiment/mine.yaml").write_text(EXPERIMENT)

    done = workplace.run("--config-dir", "configs", "+experiment=mine", "fail_on=warning", expect=3)

    manifest = workplace.read("mine/v0001/manifest.json")
    assert list(manifest["stages"]) == [
        "float",
        "photos",
        "calib",
        "int8",
        "onnx",
        "drift",
        "split",
    ]
    assert manifest["status"] == "ok"
    assert {finding["code"] for finding in workplace.alarms("mine/v0001")} == {"data_overlap"}
    assert "Gate failed" in done.stdout


def test_the_next_step_runs_as_it_is_printed_and_holds_no_secret(workplace, monkeypatch):
    (workplace.folder / "x.npz").rename(workplace.folder / "my data.npz")
    (workplace.folder / "locked.py").write_text(
        "import my_net\ndef build(token):\n    assert token == 'hunter2-hunter2'\n"
        "    return my_net.build()"
    )
    mine = [it for it in MINE if not it.startswith(("model.factory", "data.path"))]
    mine += ["model.factory={_target_:locked.build,token:hunter2-hunter2}", "data.path=my data.npz"]

    done = workplace.run("+experiment=check", *mine, "~stages.fusion", "recipe=minmax")
    monkeypatch.setenv("QUANTSCOPE_SECRET_1", "hunter2-hunter2")
    _, *words = shlex.split(done.stdout.splitlines()[-2])
    workplace.run(*words[2:], "~stages.timing")

    assert words[:2] == ["-m", "pipeline"] and "hunter2" not in done.stdout
    assert workplace.table("quantize/v0001", "scores", "scores")["float_onnx"]["accuracy"] == 1


def test_a_sweep_over_devices_skips_the_absent_ones(workplace):
    dropped = [f"~stages.{name}" for name in ("fused", "calib", "int8", "float_onnx", "onnx")]
    timing = "stages.timing.models=[float]", "++stages.timing.runs=10"

    workplace.run("-m", "+experiment=latency", *MINE, *dropped, *timing, "device=cpu,cuda,mps")

    present = [True, torch.cuda.is_available(), torch.backends.mps.is_available()]
    assert workplace.read("latency/v0001/manifest.json")["status"] == "ok"
    for number, device in enumerate(("cpu", "cuda", "mps")):
        job = f"latency/v0001/jobs/{number}"
        record = workplace.read(f"{job}/manifest.json")["stages"]["timing"]
        timed_on = {row["device"] for row in workplace.table(job, "timing", "timings").values()}
        if present[number]:
            assert (record["status"], timed_on) == ("ok", {device})
        else:
            assert (record["status"], timed_on) == ("skipped", set())
            assert f"{device} is not available" in record["reason"]
    rows = workplace.read("latency/v0001/sweep.json")["tables"]["sweep"]
    timed = {row["sweep.device"]: row["median_ms"] is not None for row in rows}
    assert timed == dict(zip(("cpu", "cuda", "mps"), present, strict=True))
    assert ">mps</td>" in (workplace.folder / "outputs/latency/v0001/index.html").read_text()


@pytest.mark.parametrize(
    ("module", "arguments", "expect", "words"),
    [
        (
            "pipeline",
            ["+experiment=qat_vs_float", *MINE, "++stages.qat.step=1"],
            1,
            "Did you mean 'steps'",
        ),
        ("pipeline", ["+experiment=compare", "models=[best.pt,b.onnx]"], 1, "no such file: b.onnx"),
        ("pipeline", ["--help"], 0, "qat_vs_float"),
        ("pipeline.report", ["list"], 0, "No reports"),
    ],
)
def test_refusals_help_and_listings_import_no_torch(module, arguments, expect, words, workplace):
    done = workplace.run(*arguments, expect=expect, python=["-X", "importtime", "-m", module])

    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert words in done.stdout + done.stderr
    assert "pydantic" in imported
    assert not imported & {"torch", "onnx", "onnxruntime", "my_net"}
    assert not (workplace.folder / "outputs").exists()
