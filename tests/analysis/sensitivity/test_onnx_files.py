"""With every quantizer off, an ONNX file must compute the float model, whatever it lacks."""

import copy
import re

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper
from onnx.numpy_helper import from_array, to_array
from onnxruntime.quantization import QuantFormat
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from torch import nn

import pipeline
from pipeline.data.splits import fixed_share
from pipeline.quantize.onnx_export import to_onnx
from tests import faults, networks, onnx_tools
from tests.helpers import alarms, findings, run_onnx, sqnr_db
from tests.qdq_graphs import layer


def by_onnxruntime(module, x, folder, **options):
    exported = onnx_tools.export(module, {"x": x}, folder / "float.onnx")
    options |= {"per_channel": True, "activation_type": onnx_tools.ort.QuantType.QUInt8}
    return onnx_tools.quantize(exported, {"x": x}, "qdq", **options)


@pytest.mark.parametrize(
    ("activation", "shape"),
    [
        (nn.ReLU(), (64, 6, 16)),  # a quantizer between the MatMul and its bias
        (nn.Hardtanh(), (256, 16)),
        (nn.Hardtanh(0, 2), (256, 16)),
    ],
)
@torch.no_grad()
def test_a_dropped_activation_is_no_error_of_a_layer(activation, shape, tmp_path):
    torch.manual_seed(0)
    layers = [nn.Linear(16, 32), activation, nn.Linear(32, 32), activation, nn.Linear(32, 8)]
    module, x = nn.Sequential(*layers).eval(), 3 * torch.randn(shape)
    file = by_onnxruntime(module, x, tmp_path)

    result = pipeline.sensitivity([module, file], x)

    whole = sqnr_db(module(x), run_onnx(file, x))
    assert whole < min(item["sqnr_db"] for item in result.tables["layers"])
    assert alarms(result) == findings(result, "unexplained_error") == []


def test_a_file_whose_quantizer_stands_for_a_rounding_of_the_model_is_refused():
    """At a step of 1 the file is exact. Without its quantizer it gives 8 × 1.3 in place of 10."""
    plain = layer("MatMul", x=None, w=None, y=None, after="Round")
    file, x = layer("MatMul", x=None, w=None), torch.full((2, 8), 1.3)
    assert np.all(run_onnx(plain, x) == 10) and np.all(run_onnx(file, x) == 10)

    with pytest.raises(pipeline.InputError, match=r"model1 .*model0 .*featuremap_similarity"):
        pipeline.sensitivity([plain, file], x)


def test_quantizers_inside_a_branch_are_refused():
    plain, file = layer("MatMul", x=None, w=None, y=None), layer("MatMul")
    outer = file.graph
    result = helper.make_tensor_value_info("result", TensorProto.FLOAT, None)
    branch = helper.make_graph(outer.node, "branch", [], outer.output)
    always = helper.make_node("Constant", [], ["always"], value=from_array(np.array(True)))
    choice = helper.make_node("If", ["always"], ["result"], then_branch=branch, else_branch=branch)
    graph = helper.make_graph([always, choice], "outer", outer.input, [result], outer.initializer)
    file.graph.CopyFrom(graph)

    with pytest.raises(pipeline.InputError, match="inside an If"):
        pipeline.sensitivity([plain, file], torch.ones(2, 8))


def test_no_relu_is_made_up_for_a_range_that_starts_at_zero():
    module = networks.build(lambda: nn.Sequential(networks.conv(), networks.conv()))
    module[0].weight.data.abs_(), module[0].bias.data.abs_()
    x = networks.images(32)
    calib = faults.quantized(module, x.abs())

    result = pipeline.sensitivity([module, to_onnx(calib, pipeline.load_data(x))], -x.abs())

    assert findings(result, "unexplained_error") == []


@pytest.mark.parametrize("first_negative", [0, 40])
@pytest.mark.parametrize("then", [nn.Identity(), nn.Flatten()])
@torch.no_grad()
def test_an_output_that_is_cut_at_zero_is_clipping(first_negative, then, tmp_path):
    """Also where the first batch has nothing below zero."""
    module = nn.Sequential(networks.conv(), then).eval()
    module[0].weight.abs_(), module[0].bias.abs_()
    x = networks.images(64).abs()
    file = by_onnxruntime(module, x, tmp_path)
    x[first_negative::2] *= -1

    result = pipeline.sensitivity([module, file], pipeline.load_data(x, batch_size=32))

    assert result.tables["advice"][0]["cause"] == "clipping"
    whole = sqnr_db(module(x), run_onnx(file, x))
    assert result.summary["models"]["model1"]["sqnr_db"] == pytest.approx(whole, abs=0.01)
    assert result.tables["layers"][0]["sqnr_db"] == pytest.approx(whole, abs=0.1)
    assert {finding.code for finding in alarms(result)} == {"sensitive_layer"}


@torch.no_grad()
def test_a_relu_at_the_output_is_no_clipping(tmp_path):
    module, x = nn.Sequential(networks.conv(), nn.ReLU()).eval(), networks.images(64)

    result = pipeline.sensitivity([module, by_onnxruntime(module, x, tmp_path)], x)

    assert alarms(result) == [] and result.tables["layers"][0]["sqnr_db"] > 30


@pytest.mark.parametrize("kind", ["conv", "linear"])
@torch.no_grad()
def test_a_bias_that_overflows_int32_is_the_cause_and_wider_scales_mend_it(kind, tmp_path):
    torch.manual_seed(0)
    module, x = faults.mlp(16, 16, 6), faults.features()
    if kind == "conv":
        module = nn.Sequential(networks.conv(4, 16), nn.ReLU(), networks.conv(16, 6)).eval()
        x = networks.images(32)
    module[0].weight[[1, 4, 9]] *= 1e-9
    module[0].bias[[1, 4, 9]] = 2
    unguarded = {"QDQDisableWeightAdjustForInt32Bias": True}
    file = by_onnxruntime(module, x, tmp_path, extra_options=unguarded)

    result = pipeline.sensitivity([module, file], x)

    advice = result.tables["advice"][0]
    assert (advice["covers"][0], advice["cause"]) == ("0", "bias_overflow")
    assert "3 of 16" in advice["evidence"] and len(alarms(result)) == 1
    widened = by_onnxruntime(module, x, tmp_path)  # as onnxruntime does by default
    real = sqnr_db(module(x), run_onnx(widened, x))
    assert advice["sqnr_after_db"] == pytest.approx(real, abs=0.5) and advice["gain_db"] > 20
    causes = {item["cause"] for item in pipeline.sensitivity([module, widened], x).tables["advice"]}
    assert "bias_overflow" not in causes


@pytest.mark.parametrize("top", [1, 255])
@torch.no_grad()
def test_other_preprocessing_is_one_warning_and_new_ranges_mend_it(top, tmp_path):
    torch.manual_seed(0)
    module, pixels = faults.mlp(16, 16, 16, 4), torch.rand(256, 16)
    file, x = by_onnxruntime(module, pixels * top, tmp_path), (pixels - 0.5) / 0.25

    result = pipeline.sensitivity([module, file], x)

    advice = result.tables["advice"][0]
    assert advice["override"] == {"match": "*", "activations": {"calibration": "minmax"}}
    assert "different preprocessing" in advice["evidence"] and len(alarms(result)) == 1
    first = fixed_share(pipeline.load_data(x), 0.5).indices
    halves = x[first], x[sorted(set(range(256)) - set(first))]
    real = [run_onnx(by_onnxruntime(module, a, tmp_path), b) for a, b in (halves[::-1], halves)]
    expected = sqnr_db(module(torch.cat(halves)), np.concatenate(real))
    assert advice["sqnr_after_db"] == pytest.approx(expected, abs=0.3)


def test_each_call_of_a_shared_linear_has_its_float_weights():
    module = networks.Forward(lambda m, x: m.fc(m.fc(x).relu()), fc=nn.Linear(16, 16)).eval()
    x = faults.features()

    result = pipeline.sensitivity(
        [module, to_onnx(faults.quantized(module, x), pipeline.load_data(x))], x
    )

    assert {item["state"] for item in result.tables["layers"]} == {"ok"}
    assert findings(result, "unexplained_error") == []


def test_symmetric_int4_blocks_rank_the_layer_whose_blocks_one_huge_row_spoils():
    random = np.random.default_rng(0)
    weights = {f"fc{n}": random.normal(0, 1 / 8, (64, 64)).astype("f4") for n in (1, 2, 3)}
    weights["fc1"][:, [3, 40]] /= 30
    weights["fc2"][[3, 40]] *= 30
    nodes = [
        helper.make_node("MatMul", [given, f"{name}.weight"], [made], f"/{name}/MatMul")
        for name, given, made in zip(weights, "xac", "aby", strict=True)
    ]
    nodes.insert(2, helper.make_node("Relu", ["b"], ["c"], "/act2/Relu"))
    ends = ([helper.make_tensor_value_info(n, TensorProto.FLOAT, ["n", 64])] for n in "xy")
    stored = [from_array(values, f"{name}.weight") for name, values in weights.items()]
    graph = helper.make_graph(nodes, "plain", *ends, stored)
    plain = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    quantizer = MatMulNBitsQuantizer(
        copy.deepcopy(plain), 4, 32, is_symmetric=True, quant_format=QuantFormat.QDQ
    )
    quantizer.process()
    file, x = quantizer.model.model, faults.features(64, 64)

    result = pipeline.sensitivity([plain, file], x)

    first = result.tables["layers"][0]
    integers, scales = (
        next(to_array(t) for t in file.graph.initializer if re.match(pattern, t.name))
        for pattern in (r"fc2.*Q4", r"fc2.*scale")
    )
    rounded = integers.astype("f4") * scales.repeat(32, 0)
    hidden = x.numpy() @ weights["fc1"]
    expected, found = ((hidden @ own).clip(0) @ weights["fc3"] for own in (weights["fc2"], rounded))
    assert first["layer"] == "fc2"
    assert first["sqnr_db"] == pytest.approx(sqnr_db(expected, found), abs=0.01)
    assert [finding.code for finding in result.findings] == ["sensitive_layer"]
