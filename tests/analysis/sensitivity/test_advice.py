"""Each planted fault gets its cause, and its override gains what it says when it is pasted."""

import numpy as np
import onnx
import pytest
import torch
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from onnx import numpy_helper
from torch import nn

import pipeline
from pipeline.quantize.onnx_export import to_onnx
from pipeline.quantize.recipe import Override
from tests import faults, networks, onnx_tools
from tests.helpers import alarms, all_inputs, outputs, row, run_onnx, sqnr_db
from tests.qdq_graphs import layer

UINT8, WIDE = {"range": "full", "symmetric": False}, {"bits": 16}


def outlier_channel():
    return faults.with_outlier(faults.chain(3), 1), networks.images(64), {"weights": UINT8}


def weights_that_read_an_outlier():
    return faults.with_outlier(faults.chain(3), 1), networks.images(64), {"activations": WIDE}


def outlier_feature():
    module, x = faults.mlp(16, 12, 3), faults.features(256)
    x[:, 3] *= 100
    module[0].weight.data[:, 3] /= 100
    return module, x, {"weights": {"bias_correction": True}}


def clipping():
    recipe = {"activations": {"calibration": "percentile", "percentile": 90.0}}
    return faults.mlp(16, 3), faults.features(256), recipe


def rare_value():
    module = networks.Forward(lambda m, x: m.fc(x).tanh(), fc=nn.Linear(16, 3))
    x = faults.features(1024)
    x[5, 2] = 400
    return module, x, {}


def mask():
    def forward(m, x):
        return m.fc(x.masked_fill(x > 1, -300)).tanh()

    module = networks.Forward(forward, fc=nn.Linear(16, 16))
    module.fc.weight.data = torch.eye(16)
    return module, faults.features(256), {"weights": {"bias_correction": True}}


def concat():
    parts = {"a": networks.conv(), "b": networks.conv(), "c": networks.conv(8)}
    module = networks.Forward(lambda m, x: m.c(torch.cat([m.a(x), m.b(x)], 1)), **parts)
    module.b.weight.data *= 100
    module.c.weight.data[:, 4:] /= 100
    return module, networks.images(64), {}


def add():
    def forward(m, x):
        large = m.b(x)
        return m.c((m.a(x) + large) - large)

    module = networks.Forward(forward, **{name: networks.conv() for name in "abc"})
    module.b.weight.data *= 60
    return module, networks.images(64), {}


def uneven_weights():
    module = faults.mlp(16, 12, 3)
    module[0].weight.data[0] *= -60
    module[0].bias.data[0] = -1e3  # the large channel is dead, so only the weights suffer
    return module, faults.features(256), {"weights": {"per_channel": False}}


def plain_rounding():
    module = faults.mlp(16, 3)
    return module, torch.rand(512, 2) @ torch.rand(2, 16), {"weights": {"bias_correction": False}}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "culprit", "cause", "options"),
    [
        (
            outlier_channel,
            "1.2",
            "outlier_channel",
            {"match": "2.0", "activations": {"equalize": 0.5}},
        ),
        (weights_that_read_an_outlier, "2.2", "outlier_channel", {"match": "2.0"}),
        (outlier_feature, "1", "outlier_channel", {"match": "0", "activations": {"equalize": 0.5}}),
        (clipping, "0", "clipping", {"activations": {"calibration": "minmax"}}),
        (rare_value, "fc", "wasted_range", {"match": "fc"}),
        (mask, "fc", "wasted_range", {"activations": {"bits": 16}}),
        (concat, "c", "mismatched_inputs", {"activations": {"equalize": 0.5}}),
        (add, ":add", "mismatched_inputs", {"activations": {"bits": 16}}),
        (uneven_weights, "1", "uneven_weights", {"weights": {"per_channel": True}}),
        (
            plain_rounding,
            "0",
            "weight_rounding",
            {"weights": {"bias_correction": True, "rounding": "compensated"}},
        ),
    ],
)
@torch.no_grad()
def test_a_fault_gets_its_cause_and_an_override_that_gains_what_it_says(
    case, culprit, cause, options
):
    module, x, recipe = case()
    data = pipeline.load_data(x, batch_size=256)
    model = faults.quantized(module, data, **recipe)

    result = pipeline.sensitivity([module, model], data, calibration=data)

    advice = result.tables["advice"][0]
    assert (advice["layer"], advice["cause"]) == (culprit, cause)
    assert options.items() <= advice["override"].items()
    repaired = faults.quantized(
        module, data, **recipe, overrides=[yaml.safe_load(advice["override_text"])]
    )
    before, after = (sqnr_db(module(x), outputs(each, data)) for each in (model, repaired))
    assert after - before > 3
    assert (advice["gain_db"], advice["sqnr_after_db"]) == pytest.approx(
        (after - before, after), abs=0.3
    )
    blamed = [f.layer for f in alarms(result) if f.code != "data_overlap"]
    assert blamed == [culprit] * (cause != "weight_rounding")


def test_the_same_advice_holds_for_the_onnx_file(calibration):
    module = faults.with_outlier(faults.chain(3), 1)
    calib = faults.quantized(module, calibration)
    models = {"float": module, "calib": calib, "onnx": to_onnx(calib, calibration)}

    result = pipeline.sensitivity(models, calibration, top=1)

    simulated, real = result.tables["advice"]
    assert (real["override"], real["evidence"]) == (simulated["override"], simulated["evidence"])
    assert real["gain_db"] == pytest.approx(simulated["gain_db"], abs=0.1)


def test_a_healthy_model_raises_no_alarm(forms, held_out):
    result = pipeline.sensitivity([forms.float, forms.calib], held_out)

    assert [(f.code, f.severity) for f in result.findings] == [("sensitive_layer", "info")]


def test_one_range_for_two_calls(tmp_path):
    def forward(m, x):
        return m.b(m.act(m.a(x))) + m.act(100 * x).mean() / 1e4

    parts = {"a": networks.conv(), "b": networks.conv(), "act": nn.Softplus()}
    module, inputs = networks.Forward(forward, **parts), {"x": networks.images(32)}
    exported = onnx_tools.export(module, inputs, tmp_path / "float.onnx")
    ends = {"rmin": np.float32(0), "rmax": np.float32(400)}
    calls = [
        node.output[0] for node in onnx.load(exported).graph.node if node.op_type == "Softplus"
    ]
    options = {"TensorQuantOverrides": {name: [ends] for name in calls}}
    file = onnx_tools.quantize(
        exported, inputs, "qdq", extra_options=options, op_types_to_quantize=["Conv", "Softplus"]
    )

    advice = pipeline.sensitivity([module, file], inputs).tables["advice"][0]

    assert (advice["cause"], advice["override"]["activations"]) == (
        "shared_quantizer",
        {"calibration": "minmax"},
    )
    assert advice["gain_db"] > 15


def test_saturation_is_blamed_where_the_real_kernel_overflows():
    weights = np.full((64, 8), 127)
    plain = layer("MatMul", x=None, w=None, y=None, weights=weights)
    file, x = layer("MatMul", y=None, weights=weights), torch.full((3, 64), 255.0)
    real = run_onnx(file, x)

    result = pipeline.sensitivity([plain, file], x)

    if real[0, 0] == 64 * 255 * 127:  # this processor does not saturate
        assert result.tables["advice"] == []
        return
    assert row(result, "layers", part="kernel")["sqnr_db"] == pytest.approx(
        sqnr_db(run_onnx(plain, x), real)
    )
    advice = row(result, "advice")
    assert (advice["cause"], advice["override"]) == (
        "saturation",
        {"match": "*", "weights": {"range": "reduced"}},
    )
    assert [f.code for f in alarms(result)] == ["sensitive_layer"]


def test_a_wrong_scale_in_the_file_is_not_called_rounding(forms, held_out):
    proto = onnx.ModelProto()
    proto.CopyFrom(forms.onnx.proto)
    conv = next(node for node in proto.graph.node if node.name == "3.conv2/Conv")
    name = next(node for node in proto.graph.node if node.output[0] == conv.input[1]).input[1]
    scale = next(tensor for tensor in proto.graph.initializer if tensor.name == name)
    scale.CopyFrom(numpy_helper.from_array(2 * numpy_helper.to_array(scale), name))

    result = pipeline.sensitivity([forms.float, proto], all_inputs(held_out))

    advice = result.tables["advice"][0]
    assert (advice["layer"], advice["cause"], advice["override"]) == (
        "3.bn2",
        "wrong_weights",
        None,
    )
    assert [f.layer for f in alarms(result)] == ["3.bn2"]


@pytest.mark.parametrize("others", [[], ["fc"]])
@pytest.mark.parametrize("name", ["block.0:add#1", "heads[0]*", "0", "true", "é, x"])
def test_an_override_can_be_pasted_into_yaml_and_the_command_line(name, others):
    text = Override.of(
        [*others, name], {"weights": {"symmetric": False}, "activations": {"bits": "float"}}
    ).to_text()

    typed = OverridesParser.create().parse_overrides([f"recipe.overrides=[{text}]"])[0].value()[0]

    assert typed == yaml.safe_load(text)
    override = Override.model_validate(typed)
    assert override.matches([name]) and not override.matches([f"{name}x", "heads0"])
    assert (override.weights.symmetric, override.activations.bits) == (False, "float")
