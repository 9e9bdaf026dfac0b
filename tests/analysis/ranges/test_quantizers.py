import copy
import math

import pytest
import torch
from torch import nn
from torch.ao import quantization as ao
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

import pipeline
from pipeline import check_quantizers, featuremap_stats
from pipeline.quantize.calibration import calibrate, convert
from pipeline.quantize.onnx_export import to_onnx
from tests import networks
from tests.foreign_graphs import prepared, xnnpack
from tests.helpers import alarms, all_inputs, assert_unchanged, findings, row, rows, snapshot
from tests.recipes import minmax

RAMP = torch.linspace(-1, 1, 256).reshape(64, 4)
SEVEN_BITS = {"quant_min": -63, "quant_max": 63}  # more would overflow on x86 without VNNI
FORMS = ["calib", "int8", "onnx", "eager_fake", "eager_int8"]


def stubbed(*layers):
    return nn.Sequential(ao.QuantStub(), *layers, ao.DeQuantStub())


def eager(module, data, fake=False):
    """With min-max observers. A fake-quantized one is left with its observers on."""
    module = copy.deepcopy(module)
    activation, weight = ao.MinMaxObserver, ao.default_weight_observer.with_args(**SEVEN_BITS)
    if fake:
        activation = ao.FakeQuantize.with_args(observer=activation, quant_min=0, quant_max=255)
        weight = ao.default_weight_fake_quant
    module.qconfig = ao.QConfig(activation=activation, weight=weight)
    module = ao.prepare_qat(module.train()) if fake else ao.prepare(module.eval())
    if data is not None:
        module(data)
    return module if fake else ao.convert(module)


def quantized(module, data, form, **recipe):
    if form.startswith("eager"):
        return eager(module, data, fake=form == "eager_fake")
    stream = pipeline.load_data(data)
    calib = calibrate(pipeline.load_model(module), stream, minmax(**recipe))
    return (
        calib if form == "calib" else convert(calib) if form == "int8" else to_onnx(calib, stream)
    )


def codes(result):
    return [(finding.code, finding.layer) for finding in alarms(result)]


def identity_conv(gains=(1, 1, 1, 1)):
    conv = nn.Conv2d(len(gains), len(gains), 1, bias=False)
    conv.weight.data = torch.diag(torch.tensor(gains).float())[..., None, None]
    return conv


@pytest.mark.parametrize("form", ["calib", "int8", "onnx"])
def test_a_healthy_model_lists_its_parameters_and_raises_nothing(
    forms, calibration, held_out, form
):
    result = check_quantizers({"float": forms.float, form: getattr(forms, form)}, held_out)

    seen = all_inputs(calibration)
    first = row(result, "quantizers", part="inputs", covers=["0", "1", "2"])
    scale = float(seen.max() - seen.min()) / 255
    assert (first["dtype"], first["scale"]) == ("uint8", pytest.approx(scale))
    assert first["zero_point"] == round(-float(seen.min()) / scale)
    assert first["min"] == pytest.approx(float(all_inputs(held_out).min()))
    weight = row(result, "quantizers", weight="7.weight")
    peaks = forms.module[7].weight.abs().amax(1)
    assert (weight["layer"], weight["dtype"], weight["axis"]) == ("7", "int8", 0)
    assert weight["scales"] == pytest.approx((peaks / 63).tolist(), rel=0.01)
    assert (rows(result, "quantizers", model="float"), result.findings) == ([], [])


@pytest.mark.slow
@pytest.mark.parametrize("form", ["eager", "graph"])
def test_observers_left_on_learn_nothing_and_clipping_is_raised(form):
    module = stubbed(nn.Linear(4, 2))
    if form == "eager":
        module = eager(module, RAMP, fake=True)
    else:
        module = prepared(module, xnnpack(is_qat=True), RAMP)
    before = snapshot(module)

    once, twice = (check_quantizers(module, 100 * RAMP) for _ in range(2))

    assert_unchanged(module, before)
    assert once == twice
    # Of 256 even steps from −100 to 100, only ±0.39 lie within ±1.
    assert once.tables["quantizers"][0]["clipped"] == 254 / 256
    assert findings(once, "clipping")[0].layer == once.tables["quantizers"][0]["layer"]
    assert {code for code, _ in codes(once)} == {"clipping"}


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_ranges_that_do_not_fit_the_data(form):
    images = RAMP[..., None, None]
    model = quantized(stubbed(identity_conv()), images, form)

    def raised(factor):
        return {code for code, _ in codes(check_quantizers(model, factor * images))}

    assert [raised(f) for f in (1, 1.02, 0.2)] == [set()] * 3
    assert (raised(2), raised(0.03)) == ({"clipping"}, {"wide_range"})


def test_clipping_inside_a_kernel_shows_as_saturation():
    # The input's range is the same in both, but only these add up.
    apart, together = torch.stack([RAMP[:, 0], -RAMP[:, 0] / 2], 1), RAMP[:, :2]
    linear = nn.Linear(2, 1, bias=False)
    nn.init.ones_(linear.weight)

    result = check_quantizers(eager(stubbed(linear), apart), together)

    own = row(result, "quantizers", layer="1", part="outputs")
    assert codes(result) == [("clipping", "1")]
    assert (own["clipped"], own["saturated"]) == (None, pytest.approx(0.75, abs=0.03))
    assert "cannot be read" in own["reason"]


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("activation", [nn.ReLU, nn.ReLU6])
def test_what_an_activation_cuts_is_no_clipping(form, activation):
    images = 20 * RAMP[..., None, None]
    module = stubbed(identity_conv(), activation(), identity_conv()).eval()
    if activation is nn.ReLU:
        module = ao.fuse_modules(module, [["1", "2"]]) if form == "eager_int8" else module

    result = check_quantizers(quantized(module, images, form), images)

    assert rows(result, "quantizers", part="outputs")
    assert result.findings == []


def test_a_graph_holds_its_relus_so_what_else_is_cut_at_zero_is_clipping():
    positive = RAMP.abs()[..., None, None]
    model = quantized(nn.Sequential(identity_conv()), positive, "calib")
    with_negative_outputs = copy.deepcopy(model)
    with_negative_outputs.module.get_parameter("0.weight").data[0] *= -1

    assert codes(check_quantizers(with_negative_outputs, positive)) == [("clipping", "0")]
    assert codes(check_quantizers(model, RAMP[..., None, None])) == [
        ("calibration_mismatch", "0"),
        ("clipping", "0"),
    ]


@pytest.mark.parametrize("method", ["minmax", "histogram", "percentile"])
def test_calibration_survives_a_mask_and_the_mask_is_no_clipping(method):
    mask = torch.full((4, 4), -math.inf).triu(1)
    scores = (torch.arange(16.0).reshape(4, 4) + mask).expand(8, 1, 4, 4)
    conv = identity_conv([1])
    model = quantized(nn.Sequential(conv), scores, "calib", activations={"calibration": method})

    result = check_quantizers(model, scores)

    own = row(result, "quantizers", part="inputs")
    assert own["scale"] == pytest.approx(15 / 255, rel=0.01)
    assert (own["min"], own["max"]) == (0, 15)
    assert findings(result, "clipping") == findings(result, "uncalibrated") == []


@pytest.mark.parametrize("form", ["eager", "prepared_graph", "graph"])
def test_a_model_that_was_never_calibrated(form):
    module = stubbed(nn.Linear(4, 4), nn.Linear(4, 2))
    if form == "eager":
        model = eager(module, None)
    else:
        model = prepared(module, xnnpack(), RAMP, calibrate=False)
        model = convert_pt2e(model) if form == "graph" else model

    result = check_quantizers(model, RAMP)

    assert {code for code, _ in codes(result)} == {"uncalibrated"}
    assert {"1", "2"} <= {layer for _, layer in codes(result)}
    assert not row(result, "quantizers", layer="2", part="outputs")["calibrated"]


def test_a_branch_that_never_runs_is_a_note_until_some_batch_takes_it():
    def forward(m, x):
        return m.out((m.rare if x.min() > 0.9 else m.usual)(m.into(x)))

    stubs = {"into": ao.QuantStub(), "out": ao.DeQuantStub()}
    branches = networks.Forward(forward, usual=nn.Linear(4, 2), rare=nn.Linear(4, 2), **stubs)
    model = eager(branches, RAMP)

    never = check_quantizers(model, RAMP)
    later = check_quantizers(model, pipeline.load_data(RAMP, batch_size=2))

    assert [(f.code, f.layer, f.severity) for f in never.findings] == [
        ("uncalibrated", "rare", "info")
    ]
    assert codes(later) == [("uncalibrated", "rare")]


def test_pixels_calibrate_to_the_default_parameters_without_an_alarm():
    pixels = torch.arange(256.0).reshape(64, 4, 1, 1)

    result = check_quantizers(
        quantized(nn.Sequential(identity_conv([0.5] * 4)), pixels, "int8"), pixels
    )

    own = row(result, "quantizers", part="inputs")
    assert (own["scale"], own["zero_point"], own["calibrated"]) == (1, 0, True)
    assert result.findings == []


@pytest.mark.parametrize("form", FORMS)
def test_one_channel_that_sets_the_range_is_named(form):
    images = networks.images(16)
    module = stubbed(identity_conv([1, 1, 64, 1]), identity_conv([1, 1, 1, 1]))
    module[2].weight.data[2] /= 64
    module[2].weight.data[2, 0] = 1

    result = check_quantizers(
        quantized(module, images, form, weights={"per_channel": False}), images
    )

    # A weight's finding is for every call of its layer.
    assert [(f.layer, f.call) for f in findings(result, "outlier_channel")] == [
        ("1", None),
        ("1", 0),
    ]
    assert row(result, "quantizers", weight="1.weight")["peak_channel"] == 2
    assert row(result, "quantizers", layer="1", part="outputs")["peak_channel"] == 2
    assert row(result, "quantizers", weight="1.weight")["peak_ratio"] == pytest.approx(64, rel=0.02)


def test_weights_with_a_scale_for_each_channel_have_no_outlier():
    images = networks.images(16)
    model = quantized(nn.Sequential(identity_conv([1, 1, 64, 1])), images, "int8")

    result = check_quantizers(model, images)

    assert [(f.code, f.layer, f.call) for f in result.findings] == [("outlier_channel", "0", 0)]
    assert row(result, "quantizers", layer="0", part="outputs")["peak_channel"] == 2


def test_the_share_clipped_is_the_same_at_any_batch_size_and_in_both_analyses(forms, held_out):
    images = 3 * all_inputs(held_out)

    def shares(analysis, table, batch_size):
        result = analysis(forms.int8, pipeline.load_data(images, batch_size=batch_size))
        own = rows(result, table, part="outputs", dtype="uint8")
        return {(each["layer"], each["call"]): each["clipped"] for each in own}

    expected = shares(check_quantizers, "quantizers", 1)
    assert max(expected.values()) > 0.05
    assert shares(check_quantizers, "quantizers", 7) == pytest.approx(expected, abs=1e-3)
    assert shares(featuremap_stats, "layers", 7) == pytest.approx(expected, abs=1e-3)


def test_a_pool_on_integers_stays_on_its_inputs_grid():
    images = networks.images(8)
    model = eager(stubbed(nn.MaxPool2d(2)), images)

    result = featuremap_stats(model, images, keep_integers=True)

    own = row(result, "layers", layer="1", part="outputs")
    integers = model[1](model[0](images)).int_repr()
    assert (own["dtype"], own["min"], own["max"]) == ("uint8", integers.min(), integers.max())
    assert (own["scale"], own["clipped"]) == (pytest.approx(float(model[0].scale)), None)


def test_a_dynamic_quantizer_is_listed_with_no_range_to_check():
    model = ao.quantize_dynamic(nn.Sequential(nn.Linear(4, 4)))

    result = check_quantizers(model, 100 * RAMP)

    own = row(result, "quantizers", part="inputs")
    assert (own["dynamic"], own["scale"], own["clipped"], result.findings) == (True, None, None, [])


def test_a_channel_that_rests_at_the_end_of_a_kernels_range_is_no_clipping():
    linear = nn.Linear(4, 3)
    linear.weight.data[0], linear.bias.data[0] = 0, 5

    result = check_quantizers(eager(stubbed(linear), RAMP), RAMP)

    own = row(result, "quantizers", layer="1", part="outputs")
    assert own["saturated"] == pytest.approx(1 / 3, abs=0.02)
    assert findings(result, "clipping") == []


@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize("form", ["calib", "onnx"])
def test_the_histogram_and_channel_ranges_show_values_beyond_the_range(form, batch_size):
    # Calibrated on 0 to 255, a step is 1. From -100 to 300, 64 bins must be 8 steps wide.
    pixels = torch.linspace(0, 255, 64).reshape(8, 2, 2, 2)
    model = quantized(nn.Sequential(identity_conv((1, 1))), pixels, form)
    wild = torch.zeros(3, 2, 2, 2)
    wild[0, 0, 0, 0], wild[1, 1, 0, 0], wild[2, 1, 0, 0] = 7.0, 300.0, -100.0

    result = check_quantizers([model], pipeline.load_data(wild, batch_size=batch_size))

    given = row(result, "quantizers", part="inputs")
    assert (given["histogram_low"], given["histogram_high"]) == pytest.approx((-104.5, 303.5))
    assert given["histogram"] == [1, *[0] * 12, 22, *[0] * 36, 1]
    assert (given["channel_min"], given["channel_max"]) == ([0, -100], [7, 300])
    assert (given["range_min"], given["range_max"]) == pytest.approx((0, 255))
