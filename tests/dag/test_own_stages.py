"""What a user's own stage returns never costs the report its page."""

import pytest
import torch

import pipeline
from pipeline.dag.check import check
from pipeline.dag.runner import run_experiment
from pipeline.report.store import files as store


def own_columns(models, data):
    return pipeline.Result(kind="evaluate", tables={"scores": [{"model": "net", "mAP": 0.5}]})


def passed_on(models, data):
    return pipeline.evaluate(models, data)


def samples():
    return [torch.randn(4, 3)]


@pytest.mark.parametrize(("function", "is_built_in"), [("own_columns", False), ("passed_on", True)])
def test_a_built_in_kinds_name_is_kept_only_with_its_columns(function, is_built_in, tmp_path):
    path = f"tests.dag.test_own_stages.{function}"
    stages = {
        "net": {"kind": "load_model", "factory": "torch.nn.ReLU"},
        "x": {"kind": "load_data", "factory": "tests.dag.test_own_stages.samples"},
        "mine": {"kind": path, "models": ["net"], "data": "x"},
    }

    manifest = run_experiment(check({"name": "mine", "stages": stages}), tmp_path, [])

    assert manifest.status == "ok"
    assert store.read_report(tmp_path).results["mine"].kind == ("evaluate" if is_built_in else path)
    assert ("mAP" in (tmp_path / "index.html").read_text()) != is_built_in
