"""Stages make their passes together, and each gives what it would give alone."""

import pytest
import torch
from torch import nn

from pipeline.dag.check import check
from pipeline.dag.runner import run_experiment
from pipeline.report.store import files as store

HERE = "tests.dag.test_shared_passes"
SEEN = []  # the first value of each batch that a network has run
BOTH = {"models": ["net", "other"], "data": "x"}
ANALYSES = {
    "scores": {"kind": "evaluate", "task": "classification", **BOTH},
    "drift": {"kind": "featuremap_similarity", "local": False, **BOTH},
    "stats": {"kind": "featuremap_stats", "bins": 0, **BOTH},
}


class Net(nn.Module):
    def __init__(self, noise=0.0):
        super().__init__()
        self.fc, self.noise = nn.Linear(3, 4), noise

    def forward(self, x):
        SEEN.append(x.data.flatten()[:1].clone())
        y = self.fc(x)
        return y + self.noise * torch.rand_like(y) if self.noise else y


def samples():
    return [torch.arange(36.0).reshape(12, 3)]


def failing(reference, candidate):
    raise ValueError("no figure")


def run(folder, analyses, noise=0.0):
    net = {"kind": "load_model", "factory": {"_target_": f"{HERE}.Net", "noise": noise}}
    data = {"kind": "load_data", "factory": f"{HERE}.samples", "batch_size": 4}
    stages = {"net": net, "other": net, "x": data, **analyses}
    SEEN.clear()
    manifest = run_experiment(check({"name": "shared", "stages": stages}), folder, [])
    return manifest, store.read_report(folder).results


def test_three_stages_run_each_model_once_on_a_batch(tmp_path):
    manifest, _ = run(tmp_path, ANALYSES)

    assert manifest.status == "ok"
    assert [float(value) for value in SEEN if value] == [12, 12, 24, 24]
    assert all(manifest.stages[name].seconds >= 0 for name in ANALYSES)


@pytest.mark.slow
@pytest.mark.parametrize("noise", [0.0, 1.0])
def test_a_result_does_not_depend_on_what_else_ran(noise, tmp_path):
    _, together = run(tmp_path / "all", ANALYSES, noise)

    for name, stage in ANALYSES.items():
        _, alone = run(tmp_path / name, {name: stage}, noise)
        assert alone[name] == together[name]


@pytest.mark.parametrize("is_first", [True, False])
def test_a_stage_that_fails_in_a_shared_pass_fails_alone(is_first, tmp_path):
    bad = {"bad": ANALYSES["drift"] | {"metrics": [f"{HERE}.failing"]}}

    manifest, results = run(tmp_path, bad | ANALYSES if is_first else ANALYSES | bad)

    assert [name for name, it in manifest.stages.items() if it.status != "ok"] == ["bad"]
    assert "no figure" in manifest.stages["bad"].reason
    assert [results[name].summary["samples"] for name in ANALYSES] == [12] * 3
