"""Findings are few, and as grave as what they cost."""

import torch
from torch import nn
from torch.nn import functional as F

import pipeline
from pipeline.analysis.placement.target import load_target
from tests import onnx_tools
from tests.analysis.placement.graphs import deploy, graph
from tests.helpers import alarms, findings, row, rows
from tests.networks import Forward


def chain(*kinds):
    """Each kind between two operators that the accelerator takes."""
    lines = (f"cut{n} = {kind}(t{n}) t{n + 1} = Tanh(cut{n})" for n, kind in enumerate(kinds))
    return graph(f"t0 = Tanh(x) {' '.join(lines)}", outputs=f"t{len(kinds)}")


def test_many_layers_with_one_cause_are_one_alarm():
    only, *notes = deploy(chain(*["Erf"] * 20)).findings

    assert [(f.severity, f.layer) for f in notes] == [("info", f"cut{n}") for n in range(1, 20)]
    assert (only.code, only.severity, only.layer) == ("cpu_fallback", "warning", "cut0")
    assert {f.cause for f in notes} == {only.cause} and (only.covers, only.call) == (["cut0"], 0)


def test_the_costliest_causes_come_first_and_the_rest_share_a_finding():
    result = deploy(chain("Neg", "Sign", "Erf", "Erf", "Erf", "Round", "Round", "Tan"))
    found = alarms(result)

    assert [finding.layer for finding in found] == ["cut2", "cut5", "cut0"]
    shared = [f.layer for f in result.findings if f.cause == found[-1].cause]
    assert shared == ["cut0", "cut1", "cut7"]


def test_the_split_is_measured_as_an_estimate_on_its_target():
    found = deploy(chain("Erf")).measurements

    assert [(m.name, m.layer, m.text or m.value) for m in found] == [
        ("partitions", None, 2),
        ("mac_share", None, None),
        ("device", "t0", "accelerator"),
        ("device", "cut0", "cpu"),
        ("device", "t1", "accelerator"),
    ]
    assert all(m.estimated and m.conditions == {"target": "bpu_bayes"} for m in found)


def test_light_work_at_an_end_is_no_alarm():
    (only,) = deploy(graph("a = Conv(x, w) y = LogSoftmax(a)")).findings

    assert (only.code, only.severity) == ("cpu_fallback", "info")


def test_a_list_cannot_rule_out_an_operator_that_is_newer_than_it():
    newer = deploy(graph("y = Trilu(x)")).findings
    missing = deploy(graph("y = NonZero(x)")).findings

    assert [(f.code, f.severity) for f in (*newer, *missing)] == [
        ("unsupported_op", "warning"),
        ("unsupported_op", "error"),
    ]


def test_only_an_operator_that_the_cpu_runs_can_be_moved_to_an_end():
    on_cpu, nowhere = (deploy(chain(kind)).findings[0].advice for kind in ("Erf", "Trilu"))
    (lacking,) = deploy(graph("y = NonZero(x)")).findings

    assert "move it" in on_cpu and "move it" not in nowhere
    assert lacking.advice and "move it" not in lacking.advice


def test_the_isnan_that_the_exporter_adds_to_attention_is_no_error():
    def attend(m, x):
        mask = torch.ones(8, 8, dtype=torch.bool).tril()
        for _ in range(2):
            x = F.scaled_dot_product_attention(x, x, x, attn_mask=mask)
        return x

    result = pipeline.deploy_device(Forward(attend), torch.randn(2, 2, 8, 4), target="bpu_bayes")

    assert ["IsNaN" in item["ops"] for item in rows(result, "placement", device="cpu")] == [
        True
    ] * 2
    only, note = result.findings
    assert (only.code, only.severity, note.severity) == ("cpu_fallback", "warning", "info")
    assert rows(result, "placement", layer=only.layer, device="accelerator")  # the products stay
    assert (
        only.message.startswith("part of ")
        and load_target("bpu_bayes").notes["IsNaN"] in only.cause
    )


def test_dynamic_quantization_is_one_warning(tmp_path):
    module = nn.Sequential(nn.Linear(8, 6), nn.Tanh(), nn.Linear(6, 4), nn.Tanh())
    inputs = {"x": torch.randn(2, 8)}
    file = onnx_tools.export(module, inputs, tmp_path / "net.onnx")

    dynamic = onnx_tools.quantize(file, inputs, "dynamic")
    result = pipeline.deploy_device([dynamic], inputs, target="bpu_bayes")

    assert len(rows(result, "placement", op="MatMulInteger", device="cpu")) == 2
    assert alarms(result) == findings(result, "cpu_fallback")[:1] == result.findings[:1]
    assert len(rows(result, "placement", cause="quantization_form")) == 2
    assert (row(result, "coverage")["macs"], row(result, "coverage")["mac_share"]) == (72, 0)
    assert row(result, "partitions", partition=0)["bytes_out"] == 6


def test_an_operation_without_a_module_is_located_by_the_layer_before_it():
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = torch.nn.Conv2d(4, 4, 1)

        def forward(self, x):
            return self.stem(x).erf()

    (only,) = pipeline.deploy_device([Net()], torch.ones(2, 4, 8, 8), target="bpu_bayes").findings

    assert only.layer == ":erf" and ":erf after stem" in only.message
