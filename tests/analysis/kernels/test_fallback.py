"""`kernels`: which layers get integer kernels, and why the others do not."""

import re

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import pipeline
from pipeline.analysis.kernels.fallback import kernel_summary
from pipeline.quantize.calibration import calibrate
from pipeline.quantize.onnx_export import to_onnx
from pipeline.runtimes.onnxruntime import sessions
from pipeline.runtimes.onnxruntime.kernels.causes import CAUSES
from pipeline.runtimes.onnxruntime.sessions import runtime_prefers_uint8
from tests import networks, onnx_tools
from tests.helpers import alarms, findings, row, rows, run_onnx
from tests.qdq_graphs import layer
from tests.recipes import minmax

INTEGER = {"QLinearConv", "QGemm", "QLinearMatMul", "MatMulIntegerToFloat", "QLinearAdd"}
SHARED_INT8 = {"x": "int8", "y": "int8", "also": ["x_dq"]}


def inputs_for(model):
    axes = model.graph.input[0].type.tensor_type.shape.dim
    return torch.ones([axis.dim_value or 2 for axis in axes])


def read(model, **options):
    return pipeline.kernels({"m": model}, inputs_for(model), **options)


def main_row(result):
    (only,) = (item for item in rows(result, "kernels") if item["covers"][0] == "layer")
    return only


def is_integer_in_a_plain_session(model, folder):
    run_onnx(model, inputs_for(model), folder / "plain.onnx")
    return bool(INTEGER & {node.op_type for node in onnx.load(folder / "plain.onnx").graph.node})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cause", "faulty", "mend"),
    [
        ("no_kernel", {"op": "ConvTranspose"}, {"op": "Conv"}),
        ("float_input", {"x": None}, {"x": "uint8"}),
        ("float_input", {"op": "MatMul", "x": None}, {"x": "uint8"}),
        ("float_output", {"y": None}, {"y": "uint8"}),
        ("float_output", {"after": "Tanh"}, {"after": None}),
        ("shared_output", {"also": ["result"]}, {"also": []}),
        ("shared_output", {"op": "Gemm", "also": ["result"]}, {"also": []}),
        ("clamp", {"after": "Relu", "x": "int8", "y": "int8"}, {"after": None}),
        ("clamp", {"op": "Gemm", "after": "Relu", "y": "int8"}, {"y": "uint8"}),
        ("activation_type", {"x": "uint16"}, {"x": "uint8"}),
        ("activation_type", {"op": "MatMul", "y": "int16"}, {"y": "uint8"}),
        ("signed_activations", SHARED_INT8, {"x": "uint8"}),
        ("signed_activations", {"op": "MatMul", **SHARED_INT8}, {"also": []}),
        ("activation_axis", {"op": "Gemm", "x_axis": 1}, {"x_axis": None}),
        ("weight_type", {"w": "int16"}, {"w": "int8"}),
        ("weight_type", {"op": "MatMul", "w": ml_dtypes.int4}, {"w": "int8"}),
        ("weight_axis", {"op": "MatMul", "axis": 0}, {"axis": 1}),
        ("weight_axis", {"op": "Gemm", "axis": 1, "block": 4}, {"block": 0}),
        ("float_bias", {"op": "Gemm", "y": None, "bias": "float"}, {"bias": "int32"}),
        ("bias_scale", {"bias": "int32", "bias_factor": 1.012}, {"bias_factor": 1.008}),
        ("scaled_bias", {"op": "Gemm", "bias": "int32", "beta": 2.0}, {"beta": 1.0}),
        ("scaled_bias", {"op": "Gemm", "bias": "int32", "alpha": 2.0}, {"alpha": 1.0}),
    ],
)
def test_changing_the_named_cause_alone_gives_an_integer_kernel(cause, faulty, mend, tmp_path):
    if cause == "signed_activations" and not runtime_prefers_uint8("cpu"):
        pytest.skip("Arm has kernels for int8 activations")
    before, after = layer(**faulty), layer(**faulty | mend)

    result, mended = read(before), read(after)

    assert not is_integer_in_a_plain_session(before, tmp_path)
    assert is_integer_in_a_plain_session(after, tmp_path)
    own = main_row(result)
    assert (own["integer"], own["causes"], own["reason"]) == (False, [cause], CAUSES[cause].reason)
    (alarm,) = alarms(result)
    assert (alarm.code, alarm.layer) == ("float_fallback", own["layer"])
    assert (main_row(mended)["integer"], main_row(mended)["reason"]) == (True, None)
    assert mended.findings == []


def test_two_causes_are_both_named():
    result = read(layer(x="uint16", y=None))

    assert main_row(result)["causes"] == ["activation_type", "float_output"]
    assert len(alarms(result)) == 2


@pytest.mark.parametrize(
    "options", [{"graph_optimization_level": "basic"}, {"session": {"disable_quant_qdq": True}}]
)
def test_session_options_that_prevent_the_fusion(options):
    assert main_row(read(layer(), session_options=options))["causes"] == ["not_optimized"]


def test_a_session_option_that_allows_int8_activations():
    options = {"session.qdqisint8allowed": 1}

    assert main_row(read(layer(**SHARED_INT8), session_options=options))["integer"]


def test_a_cause_that_no_rule_knows_is_called_unknown():
    options = {"optimization.disable_specified_optimizers": "QDQSelectorActionTransformer"}

    assert main_row(read(layer(), session_options=options))["causes"] == ["unknown"]


def test_weight_only_products_are_integer_only_where_the_kernel_rounds_its_input():
    model = layer("MatMul", x=None, y=None, w=ml_dtypes.int4)

    results = [
        read(model, session_options={"session.qdq_matmulnbits_accuracy_level": level})
        for level in (4, 1)
    ]

    assert [(own["kernel"], own["integer"]) for own in map(main_row, results)] == [
        ("MatMulNBits", True),
        ("MatMulNBits", False),
    ]
    assert [finding.severity for finding in results[1].findings] == ["info"]


def test_a_cheap_op_that_falls_back_is_only_a_note():
    result = read(layer("Add", x="uint16"))

    assert [(item.code, item.severity) for item in result.findings] == [("float_fallback", "info")]


def test_every_form_of_a_sound_model(forms, held_out):
    models = {name: getattr(forms, name) for name in ("float", "int8", "float_onnx", "onnx")}

    result = pipeline.kernels(models, held_out)

    assert result.findings == []
    assert list(result.summary["not_read"]) == ["float", "int8"]
    integer = rows(result, "kernels", integer=True)
    assert [(item["model"], item["layer"], item["call"], item["op"]) for item in integer] == [
        ("onnx", "2", 0, "Conv"),
        ("onnx", "3.relu", 0, "Conv"),
        ("onnx", "3.bn2", 0, "Conv"),
        ("onnx", "3.relu", 1, "Add"),
        ("onnx", "4", 0, "MaxPool"),
        ("onnx", "7", 0, "Gemm"),
    ]
    assert integer[0]["conversions"] == ["QuantizeLinear", "Transpose"]
    assert {item["reason"] for item in rows(result, "kernels", model="float_onnx")} == {
        "the model is float"
    }
    assert {item["provider"] for item in rows(result, "kernels")} == {"CPUExecutionProvider"}
    counts = result.summary["models"]["onnx"]
    assert (counts["quantized_layers"], counts["integer_kernels"]) == (4, 4)


@pytest.mark.slow
def test_layers_meant_to_be_float_raise_nothing_and_export_says_the_same(calibration):
    def forward(m, x):
        y = m.b(m.a(x))
        return (
            m.wide(m.kept(y).tanh().sin()).softmax(-1) @ y
        )  # a float tensor times a quantized one

    convs = {name: networks.conv() for name in ("a", "b", "kept", "wide")}
    overrides = [
        {"match": "kept", "activations": {"bits": "float"}},
        {"match": "wide", "activations": {"bits": 16}},
    ]
    model = pipeline.load_model(networks.Forward(forward, **convs))
    exported = to_onnx(calibrate(model, calibration, minmax(overrides=overrides)), calibration)

    result = pipeline.kernels({"onnx": exported}, calibration)

    reasons = {item["covers"][0]: item["reason"] for item in rows(result, "kernels")}
    assert row(result, "kernels", layer=":tanh")["covers"] == ["kept", ":tanh"]
    assert "recipe" in reasons["kept"]
    assert re.search("onnxruntime.* no .*kernel", reasons[":sin"])
    assert re.search("input.* not quantized", reasons[":matmul"])
    assert [(item.layer, "(wide)" in item.message) for item in result.findings] == [("wide", True)]
    summary, at_export = kernel_summary("onnx", exported)
    assert (summary["quantized_layers"], summary["integer_kernels"]) == (3, 2)
    assert at_export == result.findings


@pytest.mark.parametrize(
    ("how", "conv", "linear"),
    [
        ("qdq", "QLinearConv", "QGemm"),
        ("qoperator", "QLinearConv", "QGemm"),
        ("dynamic", "ConvInteger", "DynamicQuantizeMatMul"),
    ],
)
def test_files_from_onnxruntimes_tools_take_the_torch_models_names(how, conv, linear, tmp_path):
    parts = networks.conv(), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(256, 3)
    module, inputs = networks.settled(nn.Sequential(*parts)), {"x": networks.images()}
    path = onnx_tools.quantize(onnx_tools.export(module, inputs, tmp_path / "m.onnx"), inputs, how)

    result = pipeline.kernels({"torch": module, "file": path}, inputs)

    integer = rows(result, "kernels", integer=True)
    assert [(item["covers"][:2], item["kernel"]) for item in integer] == [
        (["0", "1"], conv),
        (["4"], linear),
    ]
    assert result.findings == []


def test_a_model_that_cannot_be_read_leaves_the_others():
    broken = layer()
    broken.graph.node[3].op_type = "Unheard"

    result = pipeline.kernels({"broken": broken, "sound": layer()}, inputs_for(broken))
    only_torch = pipeline.kernels([nn.ReLU()], inputs_for(broken))

    (failure,) = findings(result, "kernels_not_read")
    assert (failure.model, failure.severity) == ("broken", "error")
    assert "Unheard" in failure.message and "@" not in failure.message
    assert row(result, "kernels", model="sound")["integer"]
    assert only_torch.tables["kernels"] == []
    assert [(item.code, item.severity) for item in only_torch.findings] == [
        ("kernels_not_read", "info")
    ]


def test_an_absent_provider_is_never_reported_on():
    if "OpenVINOExecutionProvider" in onnxruntime.get_available_providers():
        pytest.skip("it is here")

    with pytest.raises(pipeline.DeviceAbsentError, match="OpenVINO"):
        read(layer(), provider="OpenVINO")


def test_a_provider_that_compiles_its_share_gives_no_guessed_kernels(monkeypatch):
    real = onnxruntime.InferenceSession

    def session(content, options, **rest):
        if options.optimized_model_filepath:
            raise RuntimeError("Unable to serialize model as it contains compiled nodes.")
        return real(content, options, **rest)

    monkeypatch.setattr(sessions.onnxruntime, "InferenceSession", session)

    result = read(layer(weights=np.full((8, 8, 1, 1), 127)))

    own = main_row(result)
    assert (own["kernel"], own["integer"], own["provider"]) == (None, None, "CPUExecutionProvider")
    assert "cannot be seen" in own["reason"]
    assert (result.findings, result.tables["nodes"]) == ([], [])


def test_a_finding_says_how_many_of_its_layers_the_summary_counts(tmp_path):
    module = nn.Sequential(nn.Conv2d(4, 4, 3), nn.Sigmoid()).eval()
    inputs = {"x": torch.randn(2, 4, 8, 8)}
    path = onnx_tools.quantize(
        onnx_tools.export(module, inputs, tmp_path / "m.onnx"), inputs, "qdq16"
    )

    result = pipeline.kernels({"m": path}, inputs["x"])

    assert result.summary["models"]["m"]["quantized_layers"] == 1
    said = "2 quantized layers, 1 of them with a conv or a matrix product, run on float kernels"
    assert findings(result, "float_fallback")[0].message.startswith(said)
