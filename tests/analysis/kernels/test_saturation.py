"""uint8 × int8 kernels overflow on x86 without VNNI.

Each test asks a plain session what this processor does, and so holds on any.
"""

import re

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn

import pipeline
from pipeline.quantize.calibration import calibrate, convert
from pipeline.quantize.onnx_export import to_onnx
from tests import onnx_tools
from tests.helpers import alarms, findings, row, run_onnx, sqnr_db
from tests.qdq_graphs import layer
from tests.recipes import minmax

EXACT = 64 * 255 * 127
ALL_255 = torch.full((3, 64), 255.0)


def product(weight=127, op="MatMul", **options):
    return layer(op, weights=np.full((64, 8), weight), **{"y": None, **options})


@pytest.fixture(scope="module")
def saturates():
    real = run_onnx(product(), ALL_255)[0, 0]
    assert real in (EXACT, 32 * 32767)  # each of the 32 pairs sticks at the limit
    return bool(real != EXACT)


def test_a_lone_file_gets_the_exact_sum_and_the_remedy(saturates):
    result = pipeline.kernels({"file": product()}, ALL_255)

    own = row(result, "saturation")
    assert (own["layer"], own["peak_weight"], own["overflows"]) == ("layer", 127, saturates)
    (risk,) = findings(result, "saturation_risk")
    assert (risk.severity, risk.layer, "VNNI" in risk.message) == ("info", "layer", True)
    assert [(f.code, f.layer) for f in alarms(result)] == [
        ("runtime_mismatch", "layer")
    ] * saturates
    if saturates:
        assert (own["worst_exact"], own["worst_real"], own["wrong_share"]) == (2072640, 1048544, 1)
        assert own["sqnr_db"] == pytest.approx(20 * np.log10(2072640 / (2072640 - 1048544)))
        assert re.search("1,048,544 .* 2,072,640", alarms(result)[0].message)
        assert "reduce_range=True" in alarms(result)[0].advice


@pytest.mark.parametrize(
    ("model", "inputs"),
    [
        (product(op="Gemm", axis="output"), ALL_255),
        (product(-128, folded=False), ALL_255),
        (product(y="uint8", scales=(1, 1, EXACT / 200)), ALL_255),
        (
            layer(weights=np.full((8, 64, 1, 1), 127), scales=(1, 1, EXACT / 200)),
            torch.full((2, 64, 4, 4), 255.0),
        ),
    ],
    ids=["QGemm", "weights stored as floats", "QLinearMatMul", "QLinearConv"],
)
def test_each_static_kernel(model, inputs, saturates):
    own = row(pipeline.kernels([model], inputs), "saturation")

    assert own["overflows"] == saturates
    if saturates:
        assert abs(own["worst_exact"]) == pytest.approx(EXACT, rel=0.01)
        assert own["worst_real"] == pytest.approx(run_onnx(model, inputs).flat[0])


@pytest.mark.filterwarnings("ignore")  # of the exporter, about LSTMs
@pytest.mark.parametrize(
    ("module", "shape"),
    [(nn.Linear(64, 8), (2, 64)), (nn.LSTM(64, 8, batch_first=True), (2, 3, 64))],
    ids=["linear", "lstm"],
)
def test_dynamic_kernels(module, shape, saturates, tmp_path):
    for parameter in module.parameters():
        nn.init.constant_(parameter, 0.01)
    inputs = {"x": torch.ones(shape)}
    source = onnx_tools.export(module, inputs, tmp_path / "a.onnx", fixed=True)
    onnx_tools.ort.quantize_dynamic(source, tmp_path / "b.onnx")  # int8 weights, by default

    result = pipeline.kernels([tmp_path / "b.onnx"], inputs)

    assert row(result, "saturation")["overflows"] == saturates


@pytest.mark.parametrize(
    ("model", "inputs"),
    [
        (product(64), ALL_255),
        (product(255, w="uint8", zero_point=128), ALL_255),
        (layer(weights=np.full((8, 1, 3, 3), 127), group=8), torch.full((2, 8, 4, 4), 255.0)),
    ],
    ids=["seven bits", "uint8 weights", "depthwise"],
)
def test_what_cannot_overflow_is_no_risk(model, inputs):
    result = pipeline.kernels([model], inputs)

    assert (result.findings, result.tables["saturation"]) == ([], [])


def test_a_dynamic_conv_is_exact_and_so_no_risk(tmp_path):
    module, inputs = nn.Conv2d(64, 8, 1, bias=False), {"x": torch.ones(2, 64, 4, 4)}
    nn.init.constant_(module.weight, 1)
    source = onnx_tools.export(module, inputs, tmp_path / "a.onnx")
    onnx_tools.ort.quantize_dynamic(source, tmp_path / "b.onnx")

    assert run_onnx(tmp_path / "b.onnx", inputs["x"]) == pytest.approx(64, rel=1e-5)
    assert pipeline.kernels([tmp_path / "b.onnx"], inputs).findings == []


def test_the_session_option_is_a_remedy():
    options = {"session.x64quantprecision": 1}

    assert alarms(pipeline.kernels([product()], ALL_255, session_options=options)) == []


def test_rounding_and_small_inputs_raise_no_alarm():
    weights = np.random.default_rng(0).integers(-127, 128, (16, 16, 3, 3))
    model = layer(weights=weights, scales=(1, 0.013, 7.1))
    inputs = torch.randint(0, 128, (4, 16, 4, 4)).float()  # 2 × 127 × 127 fits

    result = pipeline.kernels([model], inputs)

    assert [finding.code for finding in result.findings] == ["saturation_risk"]
    assert row(result, "saturation")["wrong_share"] == 0


def test_every_batch_counts_and_the_filling_of_a_short_one_does_not(saturates):
    model = product()
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 3
    inputs = torch.cat([torch.ones(4, 64), ALL_255[:1]])

    result = pipeline.kernels([model], pipeline.load_data(inputs, batch_size=3))

    assert row(result, "saturation")["wrong_share"] == (1 / 5 if saturates else 0)


def test_featuremap_similarity_says_the_same(saturates):
    module = nn.Sequential(nn.Linear(64, 8, bias=False), nn.Linear(8, 2, bias=False))
    nn.init.constant_(module[0].weight, 127)
    module[1].weight.data = torch.eye(2, 8)  # no two large weights side by side
    data = pipeline.load_data(ALL_255)
    recipe = minmax(weights={"range": "full"})
    simulated = convert(calibrate(pipeline.load_model(module), data, recipe))
    models = {"int8": simulated, "onnx": to_onnx(simulated, data)}

    steps = pipeline.featuremap_similarity(models, data)

    own = [item for item in steps.findings if item.code not in ("divergence", "data_overlap")]
    assert own == pipeline.kernels(models, data).findings
    assert [f.layer for f in findings(steps, "runtime_mismatch")] == ["0"] * saturates
    assert len(findings(steps, "saturation_risk")) == 1
    advised = [(f.layer, "recipe=default" in f.advice) for f in findings(steps, "divergence")]
    assert advised == [("0", True)] * saturates


@pytest.mark.parametrize("outlier", [1.0, 300.0])
def test_a_weight_only_kernel_that_rounds_its_input_is_named_where_that_costs(outlier):
    weights = np.random.default_rng(0).integers(-7, 8, (64, 8))
    weights[0] = 0  # so the outlier adds nothing to the signal
    model = layer("MatMul", x=None, y=None, w=ml_dtypes.int4, weights=weights, axis=0, block=32)
    inputs = torch.randn(16, 64)
    inputs[:, 0] *= outlier
    exact = inputs @ torch.tensor(weights).float()

    result = pipeline.kernels([model], inputs)
    mended = pipeline.kernels(
        [model], inputs, session_options={"session.qdq_matmulnbits_accuracy_level": 1}
    )

    expected = sqnr_db(exact, torch.as_tensor(run_onnx(model, inputs)))
    assert row(result, "input_rounding")["sqnr_db"] == pytest.approx(expected, abs=0.01)
    named = [("input_rounding", "layer")] if outlier > 1 else []
    assert [(f.code, f.layer) for f in alarms(result)] == named
    assert (result.tables["saturation"], mended.tables["input_rounding"]) == ([], [])
    assert alarms(mended) == []


@pytest.mark.parametrize(
    ("op", "shape", "options"),
    [
        ("Conv", (8, 16, 3, 3), {}),
        ("Conv", (8, 6, 3, 3), {}),
        ("Conv", (8, 2, 3, 3), {"group": 4}),
        ("Conv", (8, 1, 3, 3), {"group": 8}),
        ("Gemm", (386, 8), {}),
        ("MatMul", (386, 8), {}),
    ],
)
@pytest.mark.parametrize("pair", [(127, 1), (-1, -127), (127, -127), (127, 2), (127, 127)])
def test_weights_whose_pairs_fit_are_exact_and_not_listed(op, shape, options, pair, saturates):
    """Neighbouring input channels get these two weights, and every input is 255."""
    axis, groups = int(op == "Conv"), options.get("group", 1)
    along = np.resize(pair, shape[axis]).reshape(-1, *[1] * (len(shape) - 1 - axis))
    weights = np.broadcast_to(along, shape)
    exact = 255 * int(weights.sum()) // 8
    inputs = torch.full((2, shape[1] * groups, 4, 4) if axis else (2, shape[0]), 255.0)
    step = abs(exact) / 100 or 1
    model = layer(op, weights=weights, scales=(1, 1, np.copysign(step, exact)), **options)
    is_safe = abs(sum(pair)) <= 128 or shape[1] == 1

    result = pipeline.kernels([model], inputs)

    assert row(result, "kernels")["integer"]
    assert len(result.tables["saturation"]) == (not is_safe)
    if is_safe or pair == (127, 127):
        is_right = np.allclose(run_onnx(model, inputs), exact, atol=step / 2)
        assert is_right == (is_safe or not saturates)
