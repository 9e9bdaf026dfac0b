"""With every quantizer off, an ONNX file must compute the float model, whatever it lacks."""

import numpy as np
import pytest
import torch
from torch import nn

import pipeline
from pipeline.quantize.onnx_export import to_onnx
from tests import faults, networks, onnx_tools
from tests.helpers import alarms, findings, run_onnx, sqnr_db
from tests.qdq_graphs import layer


def by_onnxruntime(module, x, folder):
    exported = onnx_tools.export(module, {"x": x}, folder / "float.onnx")
    options = {"per_channel": True, "activation_type": onnx_tools.ort.QuantType.QUInt8}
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

    with pytest.raises(pipeline.InputError, match="further from model0 with its quantizers off"):
        pipeline.sensitivity([plain, file], x)


def test_no_relu_is_made_up_for_a_range_that_starts_at_zero():
    module = networks.build(lambda: nn.Sequential(networks.conv(), networks.conv()))
    module[0].weight.data.abs_(), module[0].bias.data.abs_()
    x = networks.images(32)
    calib = faults.quantized(module, x.abs())

    result = pipeline.sensitivity([module, to_onnx(calib, None)], -x.abs())

    assert findings(result, "unexplained_error") == []


def test_each_call_of_a_shared_linear_has_its_float_weights():
    module = networks.Forward(lambda m, x: m.fc(m.fc(x).relu()), fc=nn.Linear(16, 16)).eval()
    x = faults.features()

    result = pipeline.sensitivity([module, to_onnx(faults.quantized(module, x), None)], x)

    assert {item["state"] for item in result.tables["layers"]} == {"ok"}
    assert findings(result, "unexplained_error") == []
