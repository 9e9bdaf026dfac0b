"""Rules that depend on an operator's neighbours, and the vendor's public compiler logs."""

import numpy as np
import pytest
import torch
from torch import nn

import pipeline
from tests import onnx_tools
from tests.analysis.placement.graphs import (
    deploy,
    devices,
    graph,
    off_accelerator,
    partitions,
    rounded,
)
from tests.helpers import alarms, findings, row, rows
from tests.networks import Forward, conv

NORM = dict.fromkeys(("gain", "shift", "mean", "var"), (4,))


def yolo_attention(m, x):
    """Two heads over the 16 places of a map, with 2 key and 4 value channels each."""
    q, k, v = m.qkv(x).view(-1, 2, 8, 16).split([2, 2, 4], dim=2)
    weights = ((q.transpose(-2, -1) @ k) * 0.5).softmax(dim=-1)
    mixed = (v @ weights.transpose(-2, -1)).view(-1, 8, 4, 4)
    return x + m.proj(mixed + m.pe(v.reshape(-1, 8, 4, 4)))


def test_the_log_of_yolo11_on_bayes(tmp_path):
    """github.com/D-Robotics/rdk_model_zoo, demos/detect/YOLO11."""
    module = Forward(yolo_attention, qkv=conv(8, 16, 1), pe=conv(8, 8, groups=8), proj=conv(8, 8))
    data = {"x": torch.randn(1, 8, 4, 4)}
    model = onnx_tools.export(module, data, tmp_path / "yolo.onnx", fixed=True, opset=11)

    result = pipeline.deploy_device({"net": model}, data)
    moved = pipeline.deploy_device({"net": model}, data, opt_in=["Softmax"])

    found = [(item["op"], item["partition"]) for item in result.tables["placement"]]
    start = found.index(("MatMul", 0))
    assert found[start : start + 5] == [
        ("MatMul", 0), ("Mul", 0), ("Softmax", None), ("Transpose", 1), ("MatMul", 1),
    ]  # fmt: skip
    assert partitions(result) == 2
    assert row(result, "placement", device="cpu")["cause"] == "not_requested"
    assert (partitions(moved), moved.findings) == (1, [])


@pytest.mark.slow
def test_the_log_of_lenet_on_bernoulli2():
    module = nn.Sequential(
        *(nn.Conv2d(1, 6, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(256, 120), nn.ReLU(), nn.Linear(120, 10), nn.Unflatten(1, (10, 1, 1))),
    )

    result = pipeline.deploy_device(
        {"net": module}, torch.randn(2, 1, 28, 28), target="bpu_bernoulli2"
    )

    assert row(result, "placement", device="cpu")["op"] == "Reshape"
    assert (off_accelerator(result), partitions(result)) == (["10"], 1)
    # 6·24·24·25 + 16·8·8·150 + 256·120 + 120·10
    assert row(result, "coverage")["accelerated_macs"] == 86_400 + 153_600 + 30_720 + 1_200
    assert not alarms(result)


@pytest.mark.parametrize(("reader", "device"), [("Erf", "accelerator"), ("Tanh", "cpu")])
def test_a_wide_conv_fits_only_as_the_last_of_its_subgraph(reader, device):
    model = graph(f"a = Conv(x, wide) y = {reader}(a)", (1, 4, 1, 1), wide=(8193, 4, 1, 1))

    assert devices(deploy(model))["a"] == device


@pytest.mark.parametrize("target", ["bpu_bayes", "bpu_bernoulli2"])
@pytest.mark.parametrize(
    ("other", "device"), [("b = MaxPool<kernel_shape=[3,3], strides=[3,3]>(x)", "cpu"),
                          ("b = GlobalAveragePool(x)", "accelerator")],
)  # fmt: skip
def test_a_stride_of_3_fails_only_before_a_shortcut(target, other, device):
    body = f"""
        a = Conv<strides=[3,3]>(x, w)
        n = BatchNormalization(a, gain, shift, mean, var)
        {other}
        y = Add(n, b)
    """
    result = deploy(graph(body, (1, 4, 9, 9), **NORM), target=target)

    assert row(result, "placement", op="Conv")["device"] == device


def test_what_is_folded_into_a_conv_leaves_with_it():
    body = "a = Conv(x, big) n = BatchNormalization(a, gain, shift, mean, var) y = Relu(n)"

    result = deploy(graph(body, (1, 4, 9, 9), big=(4, 4, 9, 9), **NORM), target="bpu_bernoulli2")

    assert (set(devices(result).values()), partitions(result)) == ({"cpu"}, 0)
    assert [finding.severity for finding in result.findings] == ["warning", "info", "info"]


def test_a_dropout_is_folded_away():
    result = deploy(graph("a = Conv(x, w) d = Dropout(a) y = Conv(d, w)"))

    assert (devices(result), partitions(result)) == ({"a": "accelerator", "y": "accelerator"}, 1)


@pytest.mark.parametrize(("zero_point", "device"), [("z", "accelerator"), ("z16", "cpu")])
def test_a_dilated_conv_must_give_8_bits(zero_point, device):
    body = f"""
        kernel = DequantizeLinear(stored, s)
        a = Conv<dilations=[2,2]>(x, kernel)
        b = Relu(a)
        {rounded("b", "y", zero_point)}
    """
    result = deploy(graph(body, opset=21, stored=np.ones((4, 4, 3, 3), np.int8)))

    assert row(result, "placement", op="Conv")["device"] == device


TWO_SOFTMAXES = "a = Conv(x, w) p = Softmax<axis=1>(a) b = Conv(p, w) y = Softmax<axis=1>(b)"


@pytest.mark.parametrize(
    ("target", "opset", "opt_in", "left"),
    [
        ("bpu_bayes", 18, [], ["p", "y"]),
        ("bpu_bayes", 18, ["Softmax"], []),
        ("bpu_bayes", 18, ["p*"], ["y"]),
        ("bpu_bayes", 11, ["Softmax"], ["p", "y"]),  # there it spans C, H and W
        ("bpu_bernoulli2", 18, ["Softmax"], ["p"]),
    ],
)
def test_softmax_moves_on_request_where_it_fits(target, opset, opt_in, left):
    result = deploy(graph(TWO_SOFTMAXES, opset=opset), target=target, opt_in=opt_in)

    assert off_accelerator(result) == left


def test_a_request_for_nothing_is_refused():
    with pytest.raises(pipeline.InputError, match=r"opt_in.*'softmax'.*'Softmax'"):
        deploy(graph(TWO_SOFTMAXES), opt_in=["softmax"])


def test_onnxs_integer_conv_is_not_one_for_the_accelerator():
    body = """
        q = QuantizeLinear(x, s, z)
        a = QLinearConv(q, s, z, stored, s, z, s, z)
        b = QLinearConv(a, s, z, stored, s, z, s, z)
        y = DequantizeLinear(b, s, z)
    """
    result = deploy(graph(body, stored=np.ones((4, 4, 1, 1), np.uint8)))

    assert len(rows(result, "placement", op="Conv", device="cpu", cause="quantization_form")) == 2
    assert "QLinearConv" in findings(result, "cpu_fallback")[0].cause
