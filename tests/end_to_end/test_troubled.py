"""The report of a model with planted faults."""

import numpy as np
import onnx
import pytest
import yaml

from pipeline.examples import troubled
from tests.helpers import run_onnx

REPORT = "troubled/v0001"


def test_the_report_finds_each_planted_fault_and_tuning_repairs_the_outlier(workplace):
    done = workplace.run("+experiment=troubled")

    found = {(alarm["code"], alarm["layer"]) for alarm in workplace.alarms(REPORT)}
    planted = {
        ("shared_op", "block2.relu1"),
        ("sensitive_layer", "block1.relu1"),
        ("outlier_channel", "block1.relu1"),
        ("cpu_fallback", ":erf"),
    }
    assert planted <= found
    assert {code for code, _ in found - planted} <= {
        "divergence",
        "accuracy_drop",
        "slower",
        "noisy_timing",
    }
    assert "planted on purpose" in done.stdout and "equalize: 0.5" in done.stdout
    scores = workplace.table(REPORT, "scores", "scores")
    assert scores["onnx"]["sqnr_db"] < 20 and scores["tuned"]["sqnr_db"] > 35
    summary = workplace.read(f"{REPORT}/stages/tuned/result.json")["summary"]
    assert summary["goals_met"] and summary["speedup"] > 0
    assert (summary["partitions"], summary["mac_share"]) == (2, 1)  # the erf has no MACs
    assert summary["sqnr_db"] == pytest.approx(scores["tuned"]["sqnr_db"], abs=0.01)

    folder, real = (
        workplace.folder / "outputs" / REPORT / "stages/tuned",
        workplace.folder / "real.onnx",
    )
    unseen = troubled.samples("eval")
    logits = run_onnx(folder / "model.onnx", unseen["image"], real)
    assert np.mean(logits.argmax(1) == unseen["digit"].numpy()) >= 0.95
    assert [node.op_type for node in onnx.load(real).graph.node].count("QLinearConv") == 6

    shown = workplace.run(
        "+experiment=ptq_vs_float", f"recipe={folder / 'recipe.yaml'}", "--cfg", "job"
    )
    saved = yaml.safe_load((folder / "recipe.yaml").read_text())
    assert any(it["activations"].get("equalize") for it in (saved, *saved["overrides"]))
    assert yaml.safe_load(shown.stdout)["recipe"] == saved
