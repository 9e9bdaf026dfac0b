"""What each option of a recipe does, read back from the exported ONNX file."""

import math

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from torch import nn

import pipeline
from pipeline.analysis.kernels.fallback import kernel_summary
from pipeline.core import configs
from pipeline.quantize.calibration import calibrate, convert
from pipeline.quantize.onnx_export import to_onnx
from pipeline.quantize.recipe import Recipe
from tests import networks
from tests.helpers import alarms, all_inputs, findings, outputs, run_onnx, sqnr_db
from tests.networks import Forward, conv
from tests.recipes import minmax


def exported(module, samples, **recipe):
    data = pipeline.load_data(samples, batch_size=64)
    simulated = calibrate(pipeline.load_model(module), data, minmax(**recipe))
    return simulated, to_onnx(simulated, data)


def operands(model, node_name, position):
    """The integers (if stored), scale and zero point behind one input of a node."""
    graph = model.proto.graph
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    node = next(node for node in graph.node if node.name == node_name)
    writer = next(other for other in graph.node if node.input[position] in other.output)
    assert writer.op_type == "DequantizeLinear"
    return [stored.get(name) for name in writer.input]


def linear(weight):
    module = nn.Sequential(nn.Linear(weight.shape[1], weight.shape[0], bias=False))
    module[0].weight.data = weight
    return module


RAMP = torch.linspace(-1, 3, 2001).reshape(-1, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "dtype", "scale", "zero_point"),
    [
        ({}, np.uint8, 4 / 255, 64),
        ({"symmetric": True}, np.int8, 3 / 127.5, 0),
        ({"bits": 16}, np.uint16, 4 / 65535, 16384),
        ({"bits": 16, "symmetric": True}, np.int16, 3 / 32767.5, 0),
        # 200 of the 2,001 values go at each end, which leaves −0.6 to 2.6.
        ({"calibration": "percentile", "percentile": 90}, np.uint8, 3.2 / 255, 48),
    ],
)
def test_activation_ranges(options, dtype, scale, zero_point):
    _, model = exported(linear(torch.ones(1, 1)), RAMP, activations=options)

    _, found_scale, found_zero_point = operands(model, "0/Gemm", 0)

    assert found_scale == pytest.approx(scale, rel=1e-5)
    assert (found_zero_point.dtype, found_zero_point) == (dtype, zero_point)


def test_histogram_calibration_gives_up_a_rare_outlier():
    samples = torch.cat(
        [torch.rand(999, 1000), torch.rand(1, 1000).index_fill(1, torch.tensor(0), 30)]
    )

    _, model = exported(
        linear(torch.ones(1, 1000)), samples, activations={"calibration": "histogram"}
    )

    def squared_error(scale):
        return ((samples / scale).round().clamp(0, 255) * scale - samples).square().sum()

    found = float(operands(model, "0/Gemm", 0)[1])
    assert found < 15 / 255
    assert squared_error(found) < 0.8 * squared_error(30 / 255)  # which min-max would choose


@pytest.mark.parametrize(
    ("options", "integers", "scale"),
    [
        ({}, [[63, -21], [21, 63]], [3 / 63, 0.3 / 63]),
        ({"range": "full"}, [[127, -42], [42, 127]], [3 / 127, 0.3 / 127]),
        ({"per_channel": False}, [[63, -21], [2, 6]], 3 / 63),
        ({"symmetric": False, "range": "full"}, [[255, 0], [85, 255]], [4 / 255, 0.3 / 255]),
    ],
)
def test_weight_ranges(options, integers, scale):
    module = linear(torch.tensor([[3.0, -1.0], [0.1, 0.3]]))

    found, found_scale, _ = operands(
        exported(module, torch.randn(8, 2), weights=options)[1], "0/Gemm", 1
    )

    assert found.tolist() == integers
    assert found_scale == pytest.approx(scale, rel=1e-5)


def test_overrides_match_through_covers_and_the_last_wins():
    module = nn.Sequential(conv(), nn.BatchNorm2d(4), nn.ReLU(), conv(), conv()).eval()
    overrides = [
        {"match": "*", "weights": {"range": "full"}},
        {"match": "1", "weights": {"per_channel": False}},  # the BatchNorm, folded into conv 0
        {"match": "4", "weights": {"range": "reduced"}},
    ]

    _, model = exported(module, networks.images(), overrides=overrides)

    weights = [operands(model, f"{layer}/Conv", 1) for layer in "034"]
    assert [(abs(w).max(), scale.size) for w, scale, _ in weights] == [(127, 1), (127, 4), (63, 4)]


def test_a_16_bit_layer_reads_and_writes_16_bits():
    overrides = [{"match": "1", "activations": {"bits": 16}}]

    _, model = exported(
        nn.Sequential(*(conv() for _ in range(4))), networks.images(), overrides=overrides
    )

    types = [operands(model, f"{layer}/Conv", 0)[2].dtype for layer in "0123"]
    assert types == [np.uint8, np.uint16, np.uint16, np.uint8]
    assert kernel_summary("onnx", model)[1][0].code == "float_fallback"


def test_a_float_layer_between_quantized_ones_really_runs_in_float(tmp_path):
    overrides = [{"match": "1", "activations": {"bits": "float"}}]
    simulated, model = exported(
        nn.Sequential(conv(), conv(), conv()), networks.images(), overrides=overrides
    )

    run_onnx(model.proto, networks.images(), optimized=tmp_path / "real.onnx")

    kernels = [node.op_type for node in onnx.load(tmp_path / "real.onnx").graph.node]
    assert kernels.count("QLinearConv") == 2
    assert (
        alarms(pipeline.featuremap_similarity([simulated, model], networks.images(8, seed=9))) == []
    )


@pytest.mark.parametrize(
    ("recipe", "cause"),
    [
        ({"overrides": [{"match": "3.conv9"}]}, "'3.conv9'.*'3.conv[12]'"),
        ({"overrides": [{"match": "3"}]}, r"use '3\[\.:\]\*'"),
        ({"activations": {"bits": "float"}}, "nothing to quantize"),
    ],
)
def test_a_recipe_that_would_do_nothing_is_refused(recipe, cause, forms, calibration):
    with pytest.raises(pipeline.InputError, match=cause):
        calibrate(forms.fused, calibration, minmax(**recipe))


def test_the_default_weight_range_cannot_saturate():
    # The worst case for 16-bit sums of pairs: every activation and weight at its largest.
    samples = torch.cat([torch.zeros(1, 64), torch.ones(1, 64)])
    recipe = configs.read_entry("recipe", "integer")

    _, model = exported(linear(torch.ones(3, 64)), samples, **recipe)

    weights = operands(model, "0/Gemm", 1)[0].astype(int)
    assert 255 * abs(weights[:, 0::2] + weights[:, 1::2]).max() <= 2**15 - 1
    assert run_onnx(model.proto, samples)[1] == pytest.approx([64] * 3, rel=1e-5)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("full_range", {"weights": {"range": "full"}}),
        ("integer", {"activations": {"arithmetic": "integer"}}),
        ("weights_only", {"activations": {"arithmetic": "float"}}),
        ("dynamic", {"activations": {"arithmetic": "integer", "dynamic": True}}),
    ],
)
def test_the_built_in_recipes_differ_from_the_default_in_one_respect(name, changes):
    assert Recipe(**configs.read_entry("recipe", name)) == Recipe(**changes)


def test_real_kernels_are_within_1_db_of_the_simulation(forms, held_out, tmp_path):
    inputs = all_inputs(held_out)
    expected = forms.module(inputs).detach()

    real = run_onnx(forms.onnx.proto, inputs, optimized=tmp_path / "real.onnx")

    assert sqnr_db(expected, real) == pytest.approx(
        sqnr_db(expected, outputs(forms.calib, held_out)), abs=1
    )
    assert sqnr_db(expected, real) > 25
    kernels = [node.op_type for node in onnx.load(tmp_path / "real.onnx").graph.node]
    assert [kernels.count(name) for name in ("QLinearConv", "QLinearAdd", "QGemm")] == [3, 1, 1]


@pytest.mark.slow
@pytest.mark.parametrize("factory", networks.ALL)
def test_awkward_networks_survive_quantization(factory, calibration, held_out):
    model = pipeline.load_model(networks.build(factory))
    weights = {"rounding": "compensated"}
    recipe = minmax(**{"activations": {"equalize": 0.5}, "weights": weights})
    calib = calibrate(model, calibration, recipe)
    int8 = convert(calib)
    models = {"float": model, "int8": int8, "onnx": to_onnx(int8, calibration)}

    result = pipeline.featuremap_similarity(models, held_out, against="previous")
    ranked = pipeline.sensitivity({**models, "calib": calib}, held_out, top=1)

    assert alarms(result) == result.tables["unmatched"] == []
    # Equalised on 64 samples, a quiet channel can really clip on others.
    clips = findings(pipeline.check_quantizers([calib], held_out), "clipping")
    assert {f.layer for f in alarms(ranked)} <= {f.layer for f in clips}
    assert {f.cause for f in alarms(ranked)} <= {"clipping"}
    assert [f for f in findings(ranked, "unexplained_error") if f.model == "calib"] == []
    assert {item["model"] for item in ranked.tables["layers"]} == {"calib", "int8", "onnx"}
    figures = [item for item in result.tables["outputs"] if item["model"] == "int8"]
    assert all(20 < item["sqnr_db"] < 70 for item in figures if item["mismatches"] is None)


def test_the_bias_of_a_dead_channel_survives():
    module = nn.Sequential(conv())
    module[0].weight.data[0] = 1e-12
    module[0].bias.data[0] = 40

    _, model = exported(module, networks.images())

    assert run_onnx(model.proto, networks.images())[:, 0] == pytest.approx(40, abs=0.2)


@pytest.mark.parametrize("method", ["minmax", "percentile", "histogram"])
def test_calibration_skips_infinities(method):
    mask = torch.tensor([0.0, -math.inf])
    module = Forward(lambda m, x: m.fc(x + mask), fc=nn.Linear(2, 2))

    _, model = exported(module, torch.rand(500, 2), activations={"calibration": method})

    assert operands(model, "fc/Gemm", 0)[1] == pytest.approx(1 / 255, rel=0.05)


def test_the_file_holds_no_path_of_this_computer(forms):
    assert b"networks.py" not in forms.onnx.proto.SerializeToString()
    onnx.checker.check_model(forms.onnx.proto, full_check=True)
