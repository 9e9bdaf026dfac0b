"""Float models as people keep them: with weights that are worked out, or in half precision."""

import copy

import onnx
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import pipeline
from pipeline.quantize.calibration import calibrate
from pipeline.quantize.fusion import fuse
from pipeline.quantize.onnx_export import to_onnx
from pipeline.quantize.training import train
from tests.helpers import alarms, all_inputs, outputs, row, rows, sqnr_db
from tests.recipes import minmax


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


WRAPS = {
    "weight_norm_hook": nn.utils.weight_norm,
    "weight_norm": parametrizations.weight_norm,
    "spectral_norm_hook": nn.utils.spectral_norm,
    "spectral_norm": parametrizations.spectral_norm,
    "pruned": lambda layer: prune.l1_unstructured(layer, "weight", 0.25),
    "own": lambda layer: parametrize.register_parametrization(layer, "weight", Doubled()),
}


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("wrap", WRAPS)
def test_a_computed_weight_is_compared_under_its_layers_name(wrap):
    first, last = (WRAPS[wrap](nn.Conv1d(8, 8, 3)) for _ in range(2))
    module = nn.Sequential(first, nn.ReLU(), last, nn.BatchNorm1d(8))
    data = pipeline.load_data(torch.randn(16, 8, 12))
    module(all_inputs(data))  # spectral norm settles as it runs
    before, classes = copy.deepcopy(module.state_dict()), list(map(type, module.modules()))
    source = pipeline.load_model(module)
    calib = calibrate(source, data, minmax())
    models = {"float": source, "calib": calib}
    if wrap.startswith("weight_norm"):
        models["onnx"] = to_onnx(calib, data)

    weights = pipeline.compare_weights(models, data)
    layers = pipeline.featuremap_similarity(models, data)

    for name in list(models)[1:]:
        # Uniform weights on 127 levels: 20 log10(127) dB.
        assert row(weights, "weights", model=name, name="0.weight")["sqnr_db"] == pytest.approx(
            42, abs=2
        )
        assert row(weights, "weights", model=name, name="2.weight")["covers"] == ["2", "3"]
        assert row(layers, "layers", model=name, layer="3")["sqnr_db"] > 30
    assert rows(weights, "unmatched") == rows(layers, "unmatched") == []
    assert source.parameter_count() == 2 * (8 * 8 * 3 + 8) + 2 * 8
    assert alarms(pipeline.check_shared([source], data)) == []
    assert list(map(type, module.modules())) == classes
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
def test_a_model_with_the_hook_form_of_weight_norm_trains():
    module, x = nn.utils.weight_norm(nn.Linear(4, 2)), torch.randn(32, 4)
    data = pipeline.load_data((x, (x[:, 0] > 0).long()), label=1)

    trained, _ = train(pipeline.load_model(module), data, epochs=40, lr=0.1, loss="auto")

    assert (outputs(trained, data).argmax(1) == (x[:, 0] > 0)).float().mean() > 0.9


class Casting(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.fc = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Linear(8, 5)

    def forward(self, x):
        y = self.norm(self.conv(x)).relu()
        return self.fc(y.float().mean((2, 3)).to(y.dtype) + torch.ones(8, dtype=y.dtype))


@pytest.mark.parametrize("exported", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_half_precision_model_is_quantized_from_float32(dtype, exported):
    module, data = Casting().eval().to(dtype), pipeline.load_data(torch.randn(16, 3, 6, 6))
    expected = copy.deepcopy(module).float()(all_inputs(data)).detach()
    source = torch.export.export(module, (all_inputs(data).to(dtype),)) if exported else module

    fused = fuse(pipeline.load_model(source), data)
    calib = calibrate(fused, data, minmax())

    assert torch.allclose(outputs(fused, data), expected, atol=1e-5)
    assert 25 < sqnr_db(expected, outputs(calib, data)) < 70
    assert calib.weights()["conv.weight"].scale is not None
    assert module.conv.weight.dtype == dtype


@pytest.mark.parametrize(
    ("dtype", "stored"),
    [(torch.float16, onnx.TensorProto.FLOAT16), (torch.bfloat16, onnx.TensorProto.FLOAT)],
)
def test_a_direct_export_keeps_float16_which_onnxruntime_can_run(dtype, stored):
    model = pipeline.load_model(Casting().to(dtype))

    exported = to_onnx(model, pipeline.load_data(torch.randn(4, 3, 6, 6)))

    assert exported.proto.graph.input[0].type.tensor_type.elem_type == stored


def test_a_near_dead_channel_keeps_its_bias_behind_16_bit_activations():
    depthwise = nn.Conv2d(8, 8, 3, groups=8)
    depthwise.weight.data[[2, 7]] *= 1e-9
    depthwise.bias.data[[2, 7]] = 1.0
    module = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), depthwise, nn.ReLU(), nn.Conv2d(8, 4, 1))
    data = pipeline.load_data(torch.randn(16, 3, 8, 8))

    calib = calibrate(pipeline.load_model(module), data, minmax(activations={"bits": 16}))

    assert sqnr_db(module(all_inputs(data)).detach(), outputs(to_onnx(calib, data), data)) > 30
