"""What the source of onnxruntime's NNAPI and CoreML providers refuses, and what it takes."""

import numpy as np
import pytest
import torch

import pipeline
from pipeline.models.onnx.model import OnnxModel
from tests.analysis.placement.graphs import MAP, deploy, graph, off_accelerator, partitions
from tests.helpers import row, rows
from tests.qdq_graphs import layer

CORE_ML = ("coreml", "coreml_neuralnetwork")


@pytest.mark.parametrize(
    ("op", "options", "share"),
    [
        ("Conv", {}, 1),
        ("Conv", {"bias": "int32", "after": "Relu"}, 1),
        ("Conv", {"x": "int8", "y": "int8"}, 0),
        ("Conv", {"x": "uint16", "y": "uint16"}, 0),
        ("Conv", {"x_axis": 1}, 0),
        ("Conv", {"axis": "output"}, 1),
        ("Conv", {"axis": "output", "w": "uint8"}, 0),
        ("Conv", {"zero_point": 3}, 0),
        ("Conv", {"zero_point": 3, "w": "uint8"}, 1),
        ("Conv", {"w": "int16"}, 0),
        ("Conv", {"x": None, "y": None}, 0),
        ("Conv", {"y": None}, 0),
        ("MatMul", {}, 1),
        ("MatMul", {"axis": "output"}, 0),
        ("Gemm", {"bias": "int32"}, 1),
        ("Gemm", {"axis": "output"}, 0),
        ("Gemm", {"y": None}, 0),
    ],
    ids=str,
)
def test_the_quantized_products_that_nnapi_takes(op, options, share):
    assert deploy(layer(op, **options), target="nnapi").summary["mac_share"]["net"] == share


STEP = 1 / 256


@pytest.mark.parametrize(
    ("op", "options", "count"),
    [
        ("Add", {"w": "uint8"}, 1),
        ("Sub", {"w": "uint8"}, 2),
        ("Tanh", {}, 2),
        ("Softmax", {"scales": (1, 1, STEP)}, 1),
        ("Softmax", {}, 2),
    ],
    ids=str,
)
def test_a_refused_operator_takes_its_own_quantizers_with_it(op, options, count):
    result = deploy(layer(op, **options), target="nnapi")

    assert (
        partitions(result) == count
    )  # the first QuantizeLinear and the last DequantizeLinear stay
    left = {name for item in rows(result, "placement", device="cpu") for name in item["ops"]}
    assert left == ({"DequantizeLinear", op, "QuantizeLinear"} if count == 2 else set())


STORED = {"matrix": (8, 8), "pairs": (4, 2, 1, 1), "single": (4, 1, 1, 1), "all": np.array([-1])}
POOL = "AveragePool<kernel_shape=[2, 2], {}>(x)"
DILATED = "Conv<group={}, dilations=[2, 2]>(x, {})"


@pytest.mark.parametrize(
    ("taken", "not_taken"),
    [
        (("MatMul(x, matrix)", (8, 8)), ("MatMul(x, matrix)", (1, 8, 8))),
        (("MatMul(x, x)", (1, 8, 8)), ("MatMul(x, x)", (8, 8))),
        (("Gemm(x, matrix)", (8, 8)), ("Gemm<transA=1>(x, matrix)", (8, 8))),
        ((POOL.format("ceil_mode=0"), MAP), (POOL.format("ceil_mode=1"), MAP)),
        ((POOL.format("count_include_pad=0"), MAP), (POOL.format("count_include_pad=1"), MAP)),
        ((DILATED.format(4, "single"), MAP), (DILATED.format(2, "pairs"), MAP)),
        (("Add(x, x)", MAP), ("Add(x, x)", (1, *MAP))),
    ],
)
def test_the_float_operators_that_nnapi_takes(taken, not_taken):
    kept, broken = (
        row(deploy(graph(f"y = {call}", shape, **STORED), target="nnapi"), "placement")
        for call, shape in (taken, not_taken)
    )

    assert (kept["device"], broken["device"], broken["cause"]) == ("accelerator", "cpu", "limit")


@pytest.mark.parametrize(
    ("target", "share"), [("nnapi", 0), ("coreml", 1), ("coreml_neuralnetwork", 0)]
)
def test_only_mlprogram_takes_float16(target, share):
    model = graph("h = Cast<to=10>(x) y = Conv(h, half)", half=np.ones((4, 4, 1, 1), np.float16))

    assert deploy(model, target=target).summary["mac_share"]["net"] == share


def test_nnapi_is_said_to_be_deprecated():
    assert "Android 15" in deploy(graph("y = Tanh(x)"), target="nnapi").summary["note"]


@pytest.mark.parametrize("target", CORE_ML)
@pytest.mark.parametrize(("outputs", "left"), [(16384, []), (16385, ["m", "y"])])
def test_core_ml_takes_no_input_with_an_axis_over_16384(target, outputs, left):
    model = graph("a = Tanh(x) m = MatMul(a, wide) y = Tanh(m)", (1, 8), wide=(8, outputs))

    assert off_accelerator(deploy(model, target=target)) == left


@pytest.mark.parametrize("target", CORE_ML)
def test_core_ml_takes_an_open_length_however_long_the_data_is(target):
    model = graph("a = Conv(x, line) y = Tanh(a)", (1, 1, "length"), line=(2, 1, 3))

    result = pipeline.deploy_device(OnnxModel(model), torch.zeros(1, 1, 20000), target=target)

    assert (row(result, "coverage")["mac_share"], off_accelerator(result)) == (1, [])


@pytest.mark.parametrize("target", CORE_ML)
@pytest.mark.parametrize(
    "middle", ["m = Slice(a, first, second, second)", "n = Shape(x) k = Abs(n) m = Reshape(a, k)"]
)
def test_but_not_in_a_slice_or_as_a_computed_shape(target, middle):
    bounds = {"first": np.array([0]), "second": np.array([1])}
    body = f"a = Tanh(x) {middle} y = Tanh(m)"

    fixed, opened = (deploy(graph(body, (1, 4, n), **bounds), target=target) for n in (8, "length"))

    assert (partitions(fixed), partitions(opened)) == (1, 2)
    assert row(opened, "placement", device="cpu")["cause"] == "dynamic_shape"
