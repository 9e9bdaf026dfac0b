"""A broken model is a warning, a healthy one is not, and the advice does not promise too much."""

import math

import pytest
import torch
from torch import nn

import pipeline
from tests import faults, networks
from tests.helpers import alarms, all_inputs, outputs, sqnr_db


@torch.no_grad()
def with_outlier_before(*layers):
    torch.manual_seed(0)
    first = networks.conv(4, 16)
    first.weight[1] *= 100
    reader = layers[-1].weight
    reader.view(len(reader), 16, -1)[:, 1] /= 100
    return nn.Sequential(first, nn.ReLU(), *layers).eval()


@pytest.mark.parametrize(
    "layers",
    [
        lambda: [nn.Upsample(scale_factor=2), networks.conv(16, 8)],
        lambda: [nn.Conv2d(16, 8, 3, padding=1, padding_mode="reflect")],
        lambda: [nn.Flatten(), nn.Linear(16 * 64, 8)],
    ],
)
@torch.no_grad()
def test_an_outlier_that_spoils_two_quantizers_is_named_and_its_gains_hold(layers):
    module, data = with_outlier_before(*layers()), pipeline.load_data(networks.images(64))

    result = pipeline.sensitivity([module, faults.quantized(module, data)], data, calibration=data)

    assert "outlier_channel" in {item["cause"] for item in result.tables["advice"]}
    assert "sensitive_layer" in {finding.code for finding in alarms(result)}
    for item in (item for item in result.tables["advice"] if item["override"]):
        pasted = faults.quantized(module, data, overrides=[item["override"]])
        real = sqnr_db(module(all_inputs(data)), outputs(pasted, data))
        assert item["sqnr_after_db"] == pytest.approx(real, abs=0.5)


def test_faults_that_hide_each_others_gain_are_still_warnings():
    module, x = faults.chain(3), networks.images(64)

    result = pipeline.sensitivity([module, faults.quantized(module, x / 5)], x)

    assert "clipping" in {finding.cause for finding in alarms(result)}


def test_a_gain_from_other_samples_ranges_says_so():
    module, spiky = faults.mlp(16, 3), faults.features(seed=1)
    spiky[0, 0] = 300

    result = pipeline.sensitivity([module, faults.quantized(module, spiky)], faults.features())

    (alarm,) = alarms(result)
    assert (alarm.cause, alarm.covers, alarm.call) == ("wasted_range", ["0"], 0)
    assert alarm.override == {"match": "*", "activations": {"calibration": "minmax"}}
    assert "ranges from these samples" in alarm.advice


@torch.no_grad()
def test_a_remedy_is_not_scored_on_the_samples_that_it_was_fitted_to():
    """A range from the other sample clips the loud one at half its peak."""
    module = nn.Sequential(nn.Linear(8, 8, bias=False))
    module[0].weight.copy_(torch.eye(8))
    x = torch.tensor([[1.0] * 8, [2.0] * 8])
    model = faults.quantized(module, x / 100)

    advice = pipeline.sensitivity([module, model], x).tables["advice"][0]

    assert advice["sqnr_after_db"] == pytest.approx(10 * math.log10((1 + 4) / 1), abs=0.05)
    alone = pipeline.sensitivity([module, model], x[:1]).tables["advice"][0]
    assert (alone["cause"], alone["override"]) == ("clipping", None)


@pytest.mark.parametrize("scale", [1, 0.05])
@torch.no_grad()
def test_integer_outputs_alarm_by_the_share_that_changes(scale):
    torch.manual_seed(0)
    module = networks.Forward(lambda m, x: m.fc(x).argmax(1), fc=nn.Linear(16, 10)).eval()
    data = pipeline.load_data(faults.features(400))
    calib = faults.quantized(module, scale * faults.features(32, seed=1))

    result = pipeline.sensitivity([module, calib], data)

    changed = float((module(all_inputs(data)) != outputs(calib, data)).float().mean())
    assert result.tables["advice"][0]["changed"] == pytest.approx(changed)
    assert changed > 0 and bool(alarms(result)) == (scale < 1)
    assert f"{changed:.1%}" in result.findings[0].message
    assert "dB" not in result.findings[0].advice


@torch.no_grad()
def test_a_lone_sample_gets_no_remedy_that_corrects_a_bias_on_it():
    """That would take all of the weights' error out of this sample, and of no other."""
    torch.manual_seed(0)
    module, x = faults.mlp(16, 8), faults.features()
    model = faults.quantized(module, x, activations={"bits": 16})

    advice = pipeline.sensitivity([module, model], x[:1]).tables["advice"][0]

    assert (advice["cause"], advice["gain_db"]) == ("weight_rounding", None)


@pytest.mark.parametrize(("upset", "severity"), [(1, "info"), (40, "warning")])
@torch.no_grad()
def test_the_odd_sample_that_plain_rounding_ruins_is_no_warning(upset, severity):
    """Behind the layer, the model magnifies whatever the marked samples' outputs leave of 0."""
    torch.manual_seed(0)

    def forward(m, x):
        y = m.fc(x)
        return y + (x[:, :1] > 0.99) * (600 * (y - x)).tanh()

    module, x = networks.Forward(forward, fc=nn.Linear(16, 16, bias=False)), torch.rand(512, 16)
    module.fc.weight.copy_(torch.eye(16))
    x[:, 0] *= 0.9
    x[:upset, 0] = 1

    result = pipeline.sensitivity([module, faults.quantized(module, x)], x)

    advice = result.tables["advice"][0]
    assert advice["cause"] == "activation_rounding" and advice["sqnr_db"] > 10
    assert 0 < advice["ruined_samples"] <= upset and result.findings[0].severity == severity
