import re

import pytest
import torch
from torch import nn

import pipeline
from pipeline import deploy_device
from pipeline.quantize.calibration import calibrate
from tests import networks
from tests.helpers import findings, row
from tests.networks import Apply, Forward, conv
from tests.recipes import minmax


def placement(result):
    return [
        (item["layer"], item["device"], item["partition"]) for item in result.tables["placement"]
    ]


@pytest.mark.parametrize("quantized", [False, True])
def test_erf_cuts_the_graph_in_two(quantized, calibration):
    model = pipeline.load_model(nn.Sequential(conv(), Apply(torch.erf), conv()))
    model = calibrate(model, calibration, minmax()) if quantized else model

    result = deploy_device({"net": model}, calibration, target="bpu_bayes")

    assert placement(result) == [
        ("0", "accelerator", 0),
        ("1", "cpu", None),
        ("2", "accelerator", 1),
    ]
    assert row(result, "placement", layer="1")["op"] == "Erf"
    assert [finding.layer for finding in findings(result, "cpu_fallback")] == ["1"]
    assert (result.summary["partitions"], result.summary["estimate"]) == ({"net": 2}, True)


def test_a_9x9_conv_fits_bayes_and_not_bernoulli2(calibration):
    module = nn.Sequential(conv(kernel=9), nn.ReLU())

    bayes, bernoulli = (
        row(deploy_device(module, calibration, target=name), "placement")
        for name in ("bpu_bayes", "bpu_bernoulli2")
    )

    assert (bayes["device"], bayes["reason"]) == ("accelerator", None)
    assert (bernoulli["device"], bernoulli["covers"]) == ("cpu", ["0", "1"])
    assert (bernoulli["cause"], re.findall(r"\d+", bernoulli["reason"])) == ("limit", ["9", "7"])


@pytest.mark.parametrize("form", ["float", "calib", "onnx"])
def test_a_plain_residual_network_is_one_partition_in_every_form(form, forms, held_out):
    result = deploy_device(getattr(forms, form), held_out)

    assert {item[1:] for item in placement(result)} == {("accelerator", 0)}
    assert [item["op"] for item in result.tables["placement"]] == [
        "Conv", "Conv", "Conv", "Add", "MaxPool", "Reshape", "Gemm",
    ]  # fmt: skip


def test_a_hybrid_models_float_layers_go_to_the_cpu(forms, calibration):
    recipe = minmax(**{"overrides": [{"match": "3.conv1", "activations": {"bits": "float"}}]})

    result = deploy_device(calibrate(forms.fused, calibration, recipe), calibration)

    off = row(result, "placement", device="cpu")
    assert (off["covers"][0], off["op"]) == ("3.conv1", "Conv")
    assert off["cause"] == "float_layer"
    assert result.summary["partitions"] == {"model0": 2}


def test_a_cpu_op_before_the_first_conv_costs_no_partition(calibration):
    module = Forward(lambda m, x: m.a(x) + m.b(x.erf()), a=conv(), b=conv())

    assert deploy_device(module, calibration).summary["partitions"] == {"model0": 1}


def test_the_users_own_rules_and_an_operator_that_they_lack(calibration):
    target = {"name": "tiny", "accelerator": {"Conv": [{"fact": "stride", "max": 1}]}}
    module = nn.Sequential(conv(), conv(stride=2), nn.Tanh())

    result = deploy_device(module, calibration, target=target)

    assert [item[1] for item in placement(result)] == ["accelerator", "cpu", "unsupported"]
    assert findings(result, "unsupported_op")[0].severity == "error"


@pytest.mark.slow
def test_a_bare_squeeze_keeps_the_batch_axis_at_batch_size_1(calibration):
    result = deploy_device(networks.build(networks.squeezed), calibration)

    assert row(result, "placement", layer="fc")["device"] == "accelerator"
