"""The built-in example, and a real pretrained network."""

import os

import numpy as np
import onnx
import pytest
import torch
from sklearn.datasets import load_digits

from pipeline.examples import photos
from tests.helpers import run_onnx

MODELS = ["float", "fused", "float_onnx", "calib", "qat", "int8", "onnx"]
REPORT = "qat_vs_float/v0001"


def test_the_built_in_example(workplace):
    done = workplace.run(
        "+experiment=qat_vs_float", "++stages.timing.runs=10", python=["-m", "pipeline"]
    )

    folder = workplace.folder / "outputs" / REPORT
    stages = workplace.read(f"{REPORT}/manifest.json")["stages"]
    scores = workplace.table(REPORT, "scores", "scores")
    assert {record["status"] for record in stages.values()} == {"ok"}
    assert list(scores) == MODELS
    assert scores["float"]["accuracy"] >= 0.95
    assert abs(scores["onnx"]["accuracy"] - scores["float"]["accuracy"]) <= 0.015
    assert abs(scores["onnx"]["sqnr_db"] - scores["qat"]["sqnr_db"]) <= 1
    assert scores["onnx"]["size_bytes"] < scores["float"]["size_bytes"] / 3
    assert workplace.alarms(REPORT) == []
    timings = workplace.table(REPORT, "timing", "timings")
    assert (timings["onnx"]["reference"], timings["int8"]["simulated"]) == ("float_onnx", True)

    digits = load_digits()
    logits = run_onnx(
        folder / "stages/onnx/model.onnx", (digits.images[:, None] / 16).astype(np.float32)
    )
    assert (logits.argmax(1) == digits.target).mean() >= 0.95

    assert len(done.stdout.splitlines()) <= 30
    assert done.stdout.splitlines()[-1] == f"Report: {folder / 'index.html'}"
    assert done.stdout.splitlines()[-2].endswith("+experiment=quantize model=resnet18 data=photos")
    assert "\x1b" not in done.stdout + done.stderr
    assert all(line.startswith("[") for line in done.stderr.splitlines())
    assert all(
        (folder / name).is_file()
        for name in ("report.md", "config.yaml", "stages/drift/layers.csv", "../../index.html")
    )


@pytest.mark.pretrained
def test_resnet18_runs_all_its_convs_on_integer_kernels(workplace):
    timm = pytest.importorskip("timm")
    try:
        timm.create_model("resnet18.a1_in1k", pretrained=True)
    except OSError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no pretrained weights: {error}")
    shortened = ["data.limit=16", "~stages.steps", "~stages.timing"]
    shortened += ["++stages.qat.steps=4", "++stages.qat.keep=last"]

    workplace.run("+experiment=qat_vs_float", "model=resnet18", "data=photos", *shortened)

    scores = workplace.table(REPORT, "scores", "scores")
    assert scores["onnx"]["accuracy"] is None
    assert scores["fused"]["sqnr_db"] > 80
    assert scores["onnx"]["sqnr_db"] > 24
    assert abs(scores["onnx"]["sqnr_db"] - scores["int8"]["sqnr_db"]) <= 1
    assert workplace.read(f"{REPORT}/stages/qat/result.json")["summary"]["loss"] == "distill"
    assert workplace.read(f"{REPORT}/stages/drift/result.json")["tables"]["unmatched"] == []
    assert workplace.alarms(REPORT) == []

    optimized = workplace.folder / "real.onnx"
    crop = torch.cat(list(photos.crops(1)))
    run_onnx(workplace.folder / "outputs" / REPORT / "stages/onnx/model.onnx", crop, optimized)
    kernels = [node.op_type for node in onnx.load(optimized).graph.node]
    assert (kernels.count("QLinearConv"), kernels.count("Conv")) == (20, 0)
