"""Faults that a pooled figure, or the runtime itself, hides. Each has a healthy twin."""

import copy
import math
import re

import numpy as np
import onnx
import pytest
import torch
from onnxruntime.transformers.onnx_model import OnnxModel
from torch import nn
from torch.ao import quantization as ao

import pipeline
from pipeline import check_quantizers, featuremap_similarity
from pipeline.metrics.error_sums import ErrorSums
from pipeline.quantize.calibration import calibrate
from tests import onnx_tools
from tests.helpers import alarms, findings, row, run_onnx, sqnr_db
from tests.networks import Apply, Forward
from tests.recipes import minmax


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def files(module, calibration, folder, how="qdq", **options):
    """The float file, and what onnxruntime's quantizer makes of it."""
    source = onnx_tools.export(module.eval(), {"x": calibration[:2]}, folder / "float.onnx")
    return {
        "float": source,
        "int8": onnx_tools.quantize(source, {"x": calibration}, how, **options),
    }


def raised(result):
    return [(finding.code, finding.layer) for finding in alarms(result)]


def numbers(finding):
    found = re.findall(r"-?\d[\d,]*(?:\.\d+)?", finding.message)
    return [float(text.replace(",", "")) for text in found]


def linear(weight):
    layer = nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight.data = weight.float()
    return layer


def dynamic(module, x, form, folder):
    if form == "onnx":
        return files(module, x, folder, "dynamic")
    return {"float": module, "int8": ao.quantize_dynamic(module)}


@pytest.mark.parametrize("form", ["onnx", "torch"])
def test_a_loud_sample_in_each_batch_is_blamed_on_the_batch(form, tmp_path):
    x = torch.randn(32, 24)
    loud = x * torch.tensor([80.0, *[1] * 15]).repeat(2)[:, None]
    module = nn.Sequential(nn.Linear(24, 40, bias=False), nn.LayerNorm(40)).eval()
    models = dynamic(module, x, form, tmp_path)

    def run(part):
        return models["int8"](part).detach() if form == "torch" else run_onnx(models["int8"], part)

    together, alone = (
        sqnr_db(module(loud).detach(), np.concatenate([run(part) for part in loud.split(size)]))
        for size in (16, 1)
    )

    result = check_quantizers(models, pipeline.load_data(loud, batch_size=16))

    assert raised(result) == [("batch_dependent", "0")]
    assert numbers(result.findings[0]) == pytest.approx([together, 16, alone, 1], abs=0.06)
    assert row(result, "batches")["alone_sqnr_db"] == pytest.approx(alone, abs=0.01)
    assert check_quantizers(models, x).findings == []
    assert check_quantizers(models, pipeline.load_data(loud, batch_size=1)).findings == []


def test_a_loud_output_does_not_hide_the_quiet_samples_of_its_batch(tmp_path):
    x = torch.randn(8, 24) * torch.tensor([1000.0, *[1] * 7])[:, None]
    models = dynamic(nn.Sequential(nn.Linear(24, 24, bias=False)), x, "onnx", tmp_path)

    result = check_quantizers(models, x)

    own = row(result, "batches")
    assert own["sqnr_db"] > 30  # all but the loud sample round to zero
    assert own["poor_sample_sqnr_db"] == pytest.approx(0, abs=0.01)
    assert raised(result) == [("batch_dependent", "0")]
    (finding,) = findings(featuremap_similarity(models, x), "divergence")
    assert (finding.layer, 7 in numbers(finding)) == ("0", True)


class RmsNorm(nn.Module):
    def __init__(self, in_float32):
        super().__init__()
        self.in_float32 = in_float32

    def forward(self, x):
        wide = x.float() if self.in_float32 else x
        return (wide / wide.pow(2).mean(-1, keepdim=True).sqrt()).to(x.dtype)


def in_float16(module, x, form, folder, **options):
    if form == "onnx":
        source = onnx_tools.export(module.eval(), {"x": x}, folder / "float.onnx")
        half = OnnxModel(onnx.load(source))
        half.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True, **options)
        return {"float": source, "half": half.model}
    half = copy.deepcopy(module).half()
    half = torch.export.export(half, (x.half(),)) if form == "graph" else half
    return {"float": module, "half": half}


@pytest.mark.parametrize("form", ["onnx", "eager", "graph"])
def test_a_square_that_passes_float16s_range_inside_a_layer_is_named(form, tmp_path):
    x = torch.tensor([[3.0, 1, -1, 2], [1, 1, 1, 1]])
    module = nn.Sequential(linear(100 * torch.eye(4)), RmsNorm(in_float32=False))
    models = in_float16(module, x, form, tmp_path)

    result = check_quantizers(models, x)

    assert raised(result) == [("float16_overflow", "1")]
    assert result.findings[0].message.lower().startswith("pow")
    assert {300**2, 65504} <= set(numbers(result.findings[0]))
    assert check_quantizers(models, x / 4).findings == []


@pytest.mark.parametrize("form", ["onnx", "eager"])
def test_a_square_that_is_kept_in_float32_is_no_overflow(form, tmp_path):
    x = torch.tensor([[3.0, 1, -1, 2], [1, 1, 1, 1]])
    module = nn.Sequential(linear(100 * torch.eye(4)), RmsNorm(in_float32=form != "onnx"))
    kept = ["Pow", "ReduceMean", "Sqrt"]

    models = in_float16(module, x, form, tmp_path, op_block_list=kept)

    assert check_quantizers(models, x).findings == []


def attention(after=torch.clone):
    """Its last position is masked with the least value of whatever type it runs in."""

    def forward(m, x):
        mask = (x[:, :1] * 0 + torch.tensor([0, 0, 0, 1]).to(x.dtype)) * torch.finfo(x.dtype).min
        return m.after((m.scores(x) - 40 + mask).softmax(-1))

    return Forward(forward, scores=linear(torch.eye(4)), after=Apply(after))


@pytest.mark.parametrize("form", ["onnx", "eager"])
def test_a_mask_that_becomes_infinite_in_float16_raises_nothing(form, tmp_path):
    x = torch.randint(-4, 4, (8, 4)) / 2
    models = in_float16(attention(), x, form, tmp_path)

    compared = featuremap_similarity(models, x)

    assert row(compared, "layers", layer=":add#1")["nonfinite"] == 8
    assert findings(compared, "nonfinite") == []
    assert raised(compared) == raised(check_quantizers(models, x)) == []


def test_an_overflow_behind_a_mask_is_blamed_on_its_own_layer(tmp_path):
    x = torch.zeros(2, 4)
    models = in_float16(attention(lambda p: (p * 900).square() / 900), x, "eager", tmp_path)

    compared = featuremap_similarity(models, x)

    found = [(each.layer, each.severity) for each in findings(compared, "nonfinite")]
    assert found == [("after", "error"), (None, "error")]
    assert raised(check_quantizers(models, x)) == [("float16_overflow", "after")]


@pytest.mark.parametrize(("x", "severity"), [(12.0, "info"), (None, "warning")])
def test_an_infinity_is_as_grave_as_its_effect_on_finite_outputs(x, severity):
    # e¹² passes float16's range. 1 + 1/∞ is as good as the true result, and 10⁴/∞ is not.
    last = (lambda e: 1 + 1 / e) if x else (lambda e: 1e4 / e)
    module = nn.Sequential(linear(torch.eye(2)), Apply(torch.exp), Apply(last))
    models, data = [module, copy.deepcopy(module).half()], torch.full((2, 2), 12.0)

    (finding,) = findings(featuremap_similarity(models, data), "nonfinite")

    assert (finding.layer, finding.severity) == ("1", severity)
    assert raised(check_quantizers(models, data)) == [("float16_overflow", "1")] * (x is None)


def test_large_negative_values_are_not_taken_for_masks():
    sums = ErrorSums()
    sums.add(torch.tensor([-1e4, -1e9]), torch.tensor([-1.001e4, -1e9]))
    overflowed = ErrorSums()
    overflowed.add(torch.tensor([-2e5]), torch.tensor([-math.inf]))

    assert (sums.count, sums.max_abs_error, overflowed.state) == (2, 10, "nonfinite")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("top", "gain", "shift"), [(255, 4, -2), (1, 4, -2), (255, 1, 0), (1, 255, 0)]
)
def test_calibration_on_other_preprocessing_is_called_so(top, gain, shift, tmp_path):
    pixels = torch.linspace(0, 1, 384).reshape(8, 3, 4, 4)
    models = files(nn.Sequential(nn.Conv2d(3, 2, 1)), top * pixels, tmp_path)

    result = check_quantizers(models, gain * pixels + shift)

    (finding,) = findings(result, "calibration_mismatch")
    assert (finding.model, finding.layer, finding.severity) == ("int8", "0", "warning")
    assert {0, top, shift, gain + shift} <= set(numbers(finding))
    assert findings(result, "uncalibrated") == []
    assert check_quantizers(models, top * pixels).findings == []
    assert findings(check_quantizers(models, top * pixels / 3), "calibration_mismatch") == []


@pytest.mark.parametrize("how", ["qdq", "qoperator"])
@pytest.mark.parametrize("has_relu", [False, True])
def test_an_output_cut_at_zero_is_clipping_unless_the_float_model_cuts_it(how, has_relu, tmp_path):
    conv = nn.Conv2d(2, 1, 1, bias=False)
    conv.weight.data = torch.tensor([1.0, -1]).reshape(1, 2, 1, 1)
    ramp = torch.linspace(0.5, 1, 16).reshape(4, 1, 2, 2)
    above = torch.cat([ramp, 0 * ramp], 1)
    both = torch.cat([above, above.flip(1)])
    module = nn.Sequential(conv, *[nn.ReLU()] * has_relu, nn.Flatten())
    models = files(module, above, tmp_path, how)

    checked, compared = check_quantizers(models, both), featuremap_similarity(models, both)

    assert raised(checked) == [("clipping", "0")] * (not has_relu)
    assert raised(compared) == [("divergence", "0")] * (not has_relu)
    if not has_relu:  # half the values, and half the energy
        own = row(checked, "quantizers", layer="0", part="outputs")
        assert (own["clipped"], own["clipping_sqnr_db"]) == pytest.approx((0.5, 3.01), abs=0.01)
        stats = pipeline.featuremap_stats(models, both)
        assert row(stats, "layers", model="int8", layer="0", part="outputs")["clipped"] == 0.5


def detector(size):
    def forward(m, x):
        return torch.cat([m.boxes(x).sigmoid() * size, m.scores(x).sigmoid()], 1)

    return Forward(forward, boxes=nn.Conv2d(3, 4, 1), scores=nn.Conv2d(3, 2, 1)).eval()


@pytest.mark.slow
@pytest.mark.parametrize("form", ["onnx", "graph"])
@pytest.mark.parametrize("size", [1, 1000])
def test_a_concat_of_boxes_and_scores_names_the_lost_channels(size, form, tmp_path):
    module, x = detector(size), torch.randn(16, 3, 4, 4)
    if form == "onnx":
        models = files(module, x, tmp_path)
    else:
        data = pipeline.load_data(x)
        models = [module, calibrate(pipeline.load_model(module), data, minmax())]

    checked, compared = check_quantizers(models, x), featuremap_similarity(models, x)

    is_mixed = size > 1 and row(compared, "layers", layer=":cat")["scale"] is not None
    assert is_mixed or size == 1 or form == "graph"
    assert [f.layer for f in findings(checked, "shared_scale")] == [":cat"] * is_mixed
    assert bool(findings(compared, "divergence")) == is_mixed
    if is_mixed:
        assert row(compared, "outputs")["sqnr_db"] > 30
        assert numbers(findings(checked, "shared_scale")[0])[-2:] == [4, 5]
        assert {4, 5} <= set(numbers(findings(compared, "divergence")[-1]))


@pytest.mark.parametrize("is_widened", [False, True])
def test_a_bias_that_does_not_fit_int32_is_named(is_widened, tmp_path):
    conv = nn.Conv2d(4, 5, 1)
    conv.weight.data[1:4] *= 1e-10
    conv.bias.data[1:4] = torch.tensor([1.0, -1, 2])  # the ReLU cuts channel 2 anyway
    x = torch.randn(16, 4, 2, 2)
    options = {"QDQDisableWeightAdjustForInt32Bias": not is_widened}
    models = files(
        nn.Sequential(conv, nn.ReLU()), x, tmp_path, per_channel=True, extra_options=options
    )

    found = findings(check_quantizers(models, x), "bias_overflow")

    expected = [("1", [0, 32, 2, 5, 1, 3])] * (not is_widened)  # "0.bias", "int32", 2 of 5: 1, 3
    assert [(finding.layer, numbers(finding)) for finding in found] == expected


def test_the_worst_samples_are_those_whose_small_channels_are_lost():
    x = torch.rand(12, 3, 8) * torch.tensor([500, 500, 1])[:, None]
    wrong = x.clone()
    wrong[2, 0] *= 1.05  # the largest error, but 26 dB in its channel
    wrong[9, 2] = 0

    def spoil(given):
        return wrong[(given[:, None] == x).flatten(2).all(2).long().argmax(1)]

    result = featuremap_similarity([Apply(torch.clone), Apply(spoil)], x, worst_samples=2)

    assert result.summary["sample_indices"] == [9, 2]


@pytest.mark.parametrize("by_position", [False, True])
def test_one_large_row_of_an_embedding_table_is_only_a_note(by_position, tmp_path):
    table = nn.Embedding(40, 8)
    table.weight.data[0] *= 50
    tokens = torch.arange(40).reshape(4, 10)

    def forward(m, x):
        return m.table(torch.arange(x.shape[0])).sum() + x if by_position else m.table(x)

    models = files(Forward(forward, table=table), tokens, tmp_path, "dynamic")
    result = check_quantizers(models, tokens)

    assert [(each.code, each.severity) for each in result.findings] == [("outlier_channel", "info")]
