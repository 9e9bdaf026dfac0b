"""Why a quantized model is slower. No test here depends on how long anything takes."""

import onnx
import pytest
import torch
from torch import nn

import pipeline
from pipeline.analysis.speed.slowness import Cost, explain, explain_slowness
from pipeline.quantize.onnx_export import to_onnx
from pipeline.runtimes.onnxruntime.kernels.causes import CAUSES
from tests import networks, onnx_tools
from tests.qdq_graphs import layer


def explained(model, inputs, device="cpu"):
    batch = pipeline.load_data(inputs, batch_size=len(inputs)).first()
    return explain_slowness(pipeline.load_model(model), batch, 1, device)


def test_the_shares_and_the_cause_of_worked_times():
    found = explain(
        [
            Cost("a", "integer", "integer", 45),
            Cost("a", "conversion", "conversion", 5),
            Cost("b", "conversion", "activation_type", 10),
            Cost("b", "float", "activation_type", 5),
            Cost("c", "float", "activation_type", 20),
            Cost("d", "float", "float", 10),
            Cost("e", "other", "other", 5),
        ],
        CAUSES,
    )

    assert (found.conversion_share, found.float_share, found.integer_share) == (0.15, 0.35, 0.45)
    assert (found.cause, found.advice) == ("activation_type", CAUSES["activation_type"].remedy)
    assert "35%" in found.sentence and "(mostly in c, b)" in found.sentence


def test_small_burdens_are_not_blamed():
    found = explain([Cost("a", "integer", "integer", 90), Cost("b", "float", "float", 10)], {})

    assert (found.cause, found.integer_share) == ("integer", 0.9)
    assert explain([Cost("a", "other", "other", 1)], {}) is None


def test_a_dynamically_quantized_conv_net(tmp_path):
    module = nn.Sequential(networks.conv(16, 16), networks.conv(16, 16)).eval()
    inputs = {"x": torch.randn(2, 16, 32, 32)}
    path = onnx_tools.export(module, inputs, tmp_path / "m.onnx")

    found = explained(onnx_tools.quantize(path, inputs, "dynamic"), inputs["x"])

    shares = found.conversion_share, found.float_share, found.integer_share
    assert min(shares) > 0 and sum(shares) == pytest.approx(1)
    assert (found.cause, "100%" in found.sentence) == ("dynamic_conv", True)
    assert "quantize_static" in found.advice


def test_a_layer_that_falls_back_is_explained_by_its_cause():
    found = explained(layer(x="uint16", y="uint16"), torch.ones(256, 8, 4, 4))

    assert (found.cause, found.integer_share) == ("activation_type", 0)
    assert found.conversion_share + found.float_share == pytest.approx(1)


@pytest.mark.filterwarnings("ignore")  # torch.ao is announced for removal
def test_a_torch_model_with_real_integer_kernels():
    module = nn.Sequential(nn.Linear(64, 64), nn.GELU()).eval()
    quantized = torch.ao.quantization.quantize_dynamic(module)

    found = explained(quantized, torch.randn(64, 64))

    assert found.integer_share > 0 and found.float_share > 0


def test_nothing_is_said_of_float_simulated_or_failing_models(forms):
    images = networks.images()

    assert explained(forms.float_onnx, images) is None
    assert explained(forms.int8, images) is None
    assert explained(forms.onnx, torch.ones(2, 3)) is None
    assert explained(forms.onnx, images, device="cuda:99") is None


def test_the_models_that_it_was_timed_among_lend_their_names(tmp_path):
    """quantize_dynamic drops the layer ids of the convs, so alone the file has only node names."""
    module, x = nn.Sequential(nn.Conv2d(4, 4, 3), nn.ReLU()).eval(), torch.randn(2, 4, 8, 8)
    data = pipeline.load_data(x)
    exported = to_onnx(pipeline.load_model(module), data)
    onnx.save(exported.proto, tmp_path / "m.onnx")
    dynamic = pipeline.load_model(onnx_tools.quantize(tmp_path / "m.onnx", {}, "dynamic"))

    found = explain_slowness(dynamic, data.first(), 1, "cpu", among=[exported, dynamic])

    assert found.sentence.endswith("(mostly in 0).")
