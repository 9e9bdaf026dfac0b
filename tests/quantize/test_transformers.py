"""What transformer and detection models need of the path from float to int8 ONNX."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torchvision.ops import FrozenBatchNorm2d

import pipeline
from pipeline.analysis.kernels.fallback import kernel_summary
from pipeline.quantize.calibration import calibrate, convert
from pipeline.quantize.fusion import fuse
from pipeline.quantize.onnx_export import to_onnx
from tests import networks, onnx_tools
from tests.helpers import alarms, assert_unchanged, findings, is_exact, row, snapshot
from tests.recipes import minmax

INTEGER_MATMULS = ("QGemm", "MatMulIntegerToFloat", "QLinearMatMul")


def tokens(count, seed):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(4, 13, (count, 1), generator=generator)
    ids = torch.randint(5, 99, (count, 12), generator=generator)
    return pipeline.load_data(
        {"input_ids": ids, "attention_mask": (torch.arange(12) < lengths).long()}
    )


def tiny(name):
    import transformers

    torch.manual_seed(0)
    if name == "gpt2":
        config = transformers.GPT2Config(vocab_size=100, n_embd=16, n_layer=1, n_head=2)
        config.use_cache = False
        return transformers.GPT2LMHeadModel(config).eval()
    config = transformers.DistilBertConfig(
        vocab_size=100, dim=16, n_layers=1, n_heads=2, hidden_dim=24
    )
    return transformers.DistilBertForSequenceClassification(config).eval()


# Six linears in the block and two in the head; four Conv1D in the block and one linear head.
@pytest.mark.slow
@pytest.mark.parametrize(("name", "linears"), [("distilbert", 8), ("gpt2", 5)])
def test_every_linear_gets_an_integer_kernel_that_agrees_with_the_simulation(name, linears):
    module, fit, unseen = tiny(name), tokens(32, 0), tokens(4, 1)
    simulated = convert(calibrate(pipeline.load_model(module), fit, minmax()))
    real = to_onnx(simulated, fit)

    steps = pipeline.featuremap_similarity([simulated, real], unseen)
    weights = pipeline.compare_weights([module, simulated, real], unseen)

    kernels = kernel_summary("onnx", real)[0]["kernels"]
    assert sum(kernels.get(kernel, 0) for kernel in INTEGER_MATMULS) == linears
    # onnxruntime moves the next quantizer up to the attention, which must not show as its error.
    attention = [item for item in steps.tables["layers"] if "dot_product" in item["layer"]]
    assert len(attention) == 1 and (attention[0]["local_sqnr_db"] or 99) > 80
    assert not alarms(steps)
    rounded = [w for w in weights.tables["weights"] if w["max_steps"] and "weight" in w["name"]]
    # In both forms: each linear and the table of tokens.
    assert len(rounded) == 2 * (linears + 1) and all(item["max_steps"] < 0.51 for item in rounded)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["distilbert", "gpt2"])
def test_every_remedy_keeps_a_transformers_float_output_and_its_layers_can_be_ranked(name):
    module, fit, unseen = tiny(name), tokens(32, 0), tokens(4, 1)
    recipe = minmax(activations={"equalize": 0.5}, weights={"rounding": "compensated"})
    calib = calibrate(pipeline.load_model(module), fit, recipe)

    result = pipeline.sensitivity([module, calib, to_onnx(calib, fit)], unseen, calibration=fit)

    assert findings(result, "unexplained_error") == []
    assert all(item["sqnr_db"] > 25 for item in result.tables["layers"])


def test_advice_on_a_rounded_activation_names_the_linear_that_it_is_rounded_for():
    module = networks.build(lambda: nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 2)))
    module[0].weight.data[0] *= 1000
    fit = pipeline.load_data(torch.randn(64, 8))
    simulated = calibrate(pipeline.load_model(module), fit, minmax())

    result = pipeline.featuremap_similarity([module, simulated], torch.randn(64, 8))

    first = findings(result, "divergence")[0]
    assert first.layer == "1" and "match: '2'" in first.advice


class FrozenBatchNormWithRelu(FrozenBatchNorm2d):
    def forward(self, x):
        return F.relu(super().forward(x))


def backbone(norm):
    module = networks.build(lambda: nn.Sequential(networks.conv(bias=False), norm(4), nn.ReLU6()))
    for tensor in (module[1].weight, module[1].running_var, module[1].running_mean):
        tensor.uniform_(0.5, 2)
    return module


def test_a_frozen_batch_norm_folds(calibration):
    module, x = backbone(FrozenBatchNorm2d), networks.images()
    before = snapshot(module)

    fused = fuse(pipeline.load_model(module), calibration)

    only = row(pipeline.featuremap_similarity([module, fused], x), "layers")
    assert only["covers"] == ["0", "1", "2"] and is_exact(only)
    weights = pipeline.compare_weights([module, fused], x).tables["weights"]
    assert len(weights) == 2 and all(map(is_exact, weights))
    assert_unchanged(module, before)
    assert "forward" not in vars(module[1])


def test_one_that_does_more_than_normalise_stays_as_it_is(calibration):
    module = backbone(FrozenBatchNormWithRelu)
    fused = fuse(pipeline.load_model(module), calibration)

    result = pipeline.featuremap_similarity([module, fused], networks.images())

    assert is_exact(row(result, "layers", covers=["1"]))


@pytest.mark.parametrize("how", ["pt2", "", "optimized"])
def test_a_frozen_batch_norm_in_another_tools_export_is_no_alarm(tmp_path, how):
    module, x = backbone(FrozenBatchNorm2d), networks.images()
    other = torch.export.export(module, (x,))
    if how != "pt2":
        source = onnx_tools.export(module, {"x": x}, tmp_path / "a.onnx")
        other = onnx_tools.quantize(source, {"x": x}, how)

    layers = pipeline.featuremap_similarity([module, other], x).tables["layers"]
    weights = pipeline.compare_weights([module, other], x).tables["weights"]

    assert {name for item in layers for name in item["covers"]} == {"0", "1", "2"}
    assert "0.weight" in {item["name"] for item in weights}
    assert all(map(is_exact, [*layers, *weights]))
