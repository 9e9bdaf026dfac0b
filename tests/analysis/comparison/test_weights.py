import copy
import math

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import pipeline
from pipeline import compare_weights
from pipeline.quantize.calibration import calibrate, convert
from pipeline.quantize.onnx_export import to_onnx
from tests.helpers import row, rows, sqnr_db
from tests.recipes import minmax


def scaled_by(weight, bias=None):
    layer = nn.Conv2d(1, 1, 1, bias=bias is not None)
    nn.init.constant_(layer.weight, weight)
    if bias is not None:
        nn.init.constant_(layer.bias, bias)
    return layer


def test_batch_norm_is_folded_before_weights_are_compared():
    norm = nn.BatchNorm2d(1, eps=1.0)
    norm.running_mean.fill_(1), norm.running_var.fill_(3)
    nn.init.constant_(norm.weight, 6), nn.init.constant_(norm.bias, 5)
    # The gain is 6 / sqrt(3 + 1) = 3, so the weight is 2 × 3 and the bias is 5 − 1 × 3.
    reference = nn.Sequential(scaled_by(2), norm)
    candidate = nn.Sequential(scaled_by(6, 2.2), nn.Identity())

    result = compare_weights([reference, candidate], torch.ones(2, 1, 2, 2))

    assert row(result, "weights", name="0.weight")["state"] == "identical"
    assert row(result, "weights", name="0.bias")["sqnr_db"] == pytest.approx(20, abs=1e-3)
    assert row(result, "weights", name="0.bias")["covers"] == ["0", "1"]
    assert result.tables["unmatched"] == []


def test_rounding_is_measured_in_each_channels_own_steps():
    weight = torch.tensor([[63.0, 10.4], [-6.3, 0.12]])
    rounded = torch.tensor([[63.0, 10.0], [-6.3, 0.1]])  # steps of 1 and of 0.1
    module = nn.Sequential(nn.Linear(2, 2, bias=False))
    module[0].weight.data = weight
    data = pipeline.load_data(torch.randn(8, 3, 2))  # three axes make it a MatMul in ONNX
    calib = calibrate(pipeline.load_model(module), data, minmax())

    result = compare_weights([module, calib, convert(calib), to_onnx(calib, data)], data)

    assert len(result.tables["weights"]) == 3
    for item in result.tables["weights"]:
        assert item["max_abs_error"] == pytest.approx(0.4, rel=1e-4)
        assert item["max_steps"] == pytest.approx(0.4, rel=1e-4)
        assert item["l1"] == pytest.approx(0.42 / 4, rel=1e-4)
        assert item["sqnr_db"] == pytest.approx(sqnr_db(weight, rounded), abs=1e-3)


def test_calibration_moves_no_weight_by_more_than_half_a_step(forms, held_out):
    result = compare_weights(
        {"float": forms.float, "int8": forms.int8, "onnx": forms.onnx}, held_out
    )

    names = {
        f"{layer}.{part}"
        for layer in ("0", "3.conv1", "3.conv2", "7")
        for part in ("weight", "bias")
    }
    for model in ("int8", "onnx"):
        assert {item["name"] for item in rows(result, "weights", model=model)} == names
    # The shipped recipe corrects the biases, which moves them further on purpose.
    weights = [item for item in result.tables["weights"] if item["name"].endswith("weight")]
    assert all(0 < item["max_steps"] < 0.501 for item in weights)


def test_a_batch_norm_that_only_one_side_could_fold_is_not_compared_raw():
    reference = nn.Sequential(scaled_by(2), nn.BatchNorm2d(1, track_running_stats=False))
    candidate = nn.Sequential(scaled_by(6), nn.Identity())

    result = compare_weights([reference, candidate], torch.randn(2, 1, 2, 2))

    assert result.tables["weights"] == []
    assert "folded in one model" in row(result, "unmatched", name="0.weight")["reason"]


def test_a_nan_weight_is_an_error():
    reference = nn.Linear(2, 2)
    candidate = copy.deepcopy(reference)
    candidate.weight.data[0, 0] = math.nan

    result = compare_weights([reference, candidate], torch.ones(1, 2))

    assert [(finding.code, finding.severity) for finding in result.findings] == [
        ("nonfinite", "error")
    ]


def test_a_pruned_layer_is_compared_as_it_computes():
    reference = nn.Sequential(nn.Linear(2, 1, bias=False))
    reference[0].weight.data = torch.tensor([[3.0, 4.0]])
    pruned = copy.deepcopy(reference)
    prune.l1_unstructured(pruned[0], "weight", amount=1)

    result = compare_weights([reference, pruned], torch.ones(1, 2))

    assert row(result, "weights", name="0.weight")["max_abs_error"] == 3
