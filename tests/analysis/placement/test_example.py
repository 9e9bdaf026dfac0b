"""A chip that the user did not choose is shown, and raises no alarm."""

import pytest
import torch

import pipeline
from pipeline.cli.compose import Sources, compose_experiments
from pipeline.dag.check import check
from pipeline.models.onnx.model import OnnxModel
from tests.analysis.placement.graphs import MAP, deploy, devices, graph

NET = graph("a = Tanh(x) b = Erf(a) c = Tanh(b) y = NonZero(c)")


def composed(*overrides):
    return compose_experiments(Sources(), overrides, sweep=False)[0]


def test_without_a_target_the_same_split_gives_only_notes():
    example = pipeline.deploy_device({"net": OnnxModel(NET)}, torch.randn(MAP))
    chosen = deploy(NET, target="bpu_bayes")

    assert (example.summary["example"], chosen.summary["example"]) == (True, False)
    assert example.summary["target"] == "bpu_bayes" and devices(example) == devices(chosen)
    assert {finding.severity for finding in chosen.findings} == {"warning", "error"}
    assert [(f.code, f.layer, "info") for f in chosen.findings] == [
        (f.code, f.layer, f.severity) for f in example.findings
    ]


@pytest.mark.parametrize(
    ("overrides", "is_example"),
    [
        (["+experiment=ptq_vs_float"], True),
        (["+experiment=ptq_vs_float", "target=bpu_bayes"], False),
        (["+experiment=ptq_vs_float", "++stages.placement.target=bpu_bayes"], False),
        (["+experiment=ptq_vs_float", "++stages.placement.target.opset=11"], False),
        (["+experiment=troubled"], False),
        (["+experiment=troubled", "target=example"], True),
    ],
)
def test_a_run_and_its_rerun_know_whether_the_target_was_chosen(overrides, is_example):
    experiment = composed(*overrides)

    for run in (experiment, check(experiment.config)):
        target = run.stages["placement"].target
        assert (target.name, target.example) == ("bpu_bayes", is_example)
