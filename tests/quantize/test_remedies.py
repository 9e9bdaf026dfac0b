"""Bias correction, compensated rounding and equalisation, as options of a recipe."""

from pathlib import Path

import pytest
import torch
import yaml
from torch import nn

import pipeline
from pipeline.data.splits import fixed_share
from pipeline.quantize.calibration import convert
from pipeline.quantize.onnx_export import to_onnx
from pipeline.quantize.qat import fine_tune
from tests import faults, networks
from tests.helpers import all_inputs, outputs, rows, sqnr_db
from tests.recipes import minmax

CORRECTED = {"bias_correction": True}
COMPENSATED = {"bias_correction": True, "rounding": "compensated"}
EQUALIZED = {"equalize": 0.5}


def with_weights_of(model, module, x):
    """The float layer, with the quantized model's weight and bias."""
    weights = {name: weight.values for name, weight in model.weights().items()}
    return torch.func.functional_call(module, {n: weights[n] for n in module.state_dict()}, x)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Linear(8, 5), (4, 8)),
        (lambda: nn.Conv1d(4, 6, 4, padding="same", dilation=2), (4, 11)),
        (lambda: nn.Conv2d(4, 6, (3, 2), stride=(2, 1), padding=(1, 0), groups=2), (4, 7, 6)),
        (lambda: nn.Conv3d(4, 4, 3, padding=1, groups=4), (4, 3, 4, 5)),
    ],
)
@torch.no_grad()
def test_bias_correction_leaves_no_mean_error_from_the_weights(make, shape):
    module, x = nn.Sequential(make()), torch.rand(40, *shape) + 2
    axis = -1 if isinstance(module[0], nn.Linear) else 1

    def mean_error(**weights):
        model = faults.quantized(module, pipeline.load_data(x, batch_size=7), weights=weights)
        error = (with_weights_of(model, module, x) - module(x)).movedim(axis, 0).flatten(1).mean(1)
        return error.abs(), model.weights()["0.bias"].scale.flatten()

    error, step = mean_error(**CORRECTED)
    assert (error <= 0.51 * step + 1e-6).all()
    assert (mean_error(bias_correction=False)[0] > 10 * step).any()


@torch.no_grad()
def test_compensation_passes_an_error_on_to_an_input_that_always_agrees():
    module = nn.Sequential(nn.Linear(3, 1, bias=False))
    module[0].weight.data = torch.tensor([[63, 10.4, 20.4]])  # a step is 1
    x = faults.features(4000, 2)[:, [0, 1, 1]]

    nearest, compensated = (
        faults.quantized(module, x, weights={"rounding": rounding}).weights()["0.weight"].values
        for rounding in ("nearest", "compensated")
    )

    assert (nearest.tolist(), compensated.tolist()) == ([[63, 10, 20]], [[63, 10, 21]])


@pytest.mark.parametrize(
    "options", [{}, {"range": "full", "symmetric": False}, {"per_channel": False}]
)
@torch.no_grad()
def test_compensation_lowers_the_error_on_unseen_images(options):
    module = nn.Sequential(networks.conv(4, 8, groups=2))
    seen, unseen = nn.functional.interpolate(torch.rand(128, 4, 3, 3), 12, mode="bilinear").chunk(2)

    plain, compensated = (
        sqnr_db(
            module(unseen),
            with_weights_of(faults.quantized(module, seen, weights=w), module, unseen),
        )
        for w in (options | CORRECTED, options | COMPENSATED)
    )

    assert compensated > plain + 3


@pytest.fixture(scope="module")
def repaired(calibration):
    torch.manual_seed(0)
    module = faults.with_outlier(faults.chain(2), 0)
    module.insert(1, nn.MaxPool2d(2))
    calib = faults.quantized(module, calibration, activations=EQUALIZED, weights=COMPENSATED)
    return module, calib


@torch.no_grad()
def test_equalisation_repairs_an_outlier_and_keeps_the_float_result(
    repaired, calibration, held_out
):
    module, calib = repaired
    expected = module(all_inputs(held_out))

    plain = sqnr_db(expected, outputs(faults.quantized(module, calibration), held_out))

    assert sqnr_db(expected, outputs(calib, held_out)) > plain + 12
    assert sqnr_db(expected, outputs(calib.qat_weights(), held_out)) > 100


@pytest.mark.slow
def test_an_equalised_model_still_compares_with_its_source_once_saved(repaired, held_out, tmp_path):
    module, calib = repaired
    files = {"calib": calib.save(tmp_path), "onnx": to_onnx(calib, held_out).save(tmp_path)}
    models = {"float": module, **files}

    layers = pipeline.featuremap_similarity(models, held_out)
    weights = pipeline.compare_weights(models, held_out)
    ranked = pipeline.sensitivity(models, held_out, method="exact", advise=False)

    assert layers.findings == layers.tables["unmatched"] == weights.tables["unmatched"] == []
    assert all(min(item["sqnr_db"], item["local_sqnr_db"]) > 25 for item in layers.tables["layers"])
    assert all(
        item["sqnr_db"] > 20 for item in weights.tables["weights"] if "weight" in item["name"]
    )
    assert ranked.findings == []
    own, exported = (
        {(r["layer"], r["part"]): r["sqnr_db"] for r in rows(ranked, "layers", model=m)}
        for m in files
    )
    assert exported == pytest.approx(own, abs=0.05)
    quick = pipeline.sensitivity([module, files["onnx"]], held_out, top=1, probes=32, advise=False)
    estimates = {(r["layer"], r["part"]): r["sqnr_db"] for r in quick.tables["layers"]}
    assert estimates == pytest.approx(own, abs=1)


@torch.no_grad()
def test_a_factor_is_not_folded_through_a_relu6_or_into_a_tensor_that_others_read(calibration):
    def forward(m, x):
        y = m.b(m.clip(m.a(x))).relu()
        return m.c(y) + y

    parts = {name: networks.conv() for name in "abc"}
    module = networks.Forward(forward, clip=nn.ReLU6(), **parts)
    module.a.weight.data *= 20

    calib = faults.quantized(module, calibration, activations=EQUALIZED)

    assert [[slot.name for slot in item.divided] for item in calib.provenance.rescalings] == [
        ["a.weight"]
    ]
    assert sqnr_db(module(all_inputs(calibration)), outputs(calib.qat_weights(), calibration)) > 100


def test_qat_starts_from_the_corrections_and_learns_from_the_float_model(repaired, calibration):
    module, calib = repaired

    tuned, summary = fine_tune(calib, calibration, steps=2, lr=1e-7, loss="distill")

    expected = (
        (module(all_inputs(calibration)).detach() - outputs(calib, calibration)).square().mean()
    )
    assert summary["loss_before"] == pytest.approx(float(expected), rel=0.02)
    assert (
        pipeline.featuremap_similarity([module, convert(tuned)], calibration.shuffled())
        .findings[0]
        .code
        == "weights_moved"
    )


def test_a_share_of_the_data_is_the_same_in_any_order(calibration):
    part = fixed_share(calibration, 0.25)

    model = faults.quantized(faults.chain(1), calibration.shuffled(), calibration_share=0.25)

    assert part.samples == 16 and model.provenance.fitted_on == set(part.digests)


def test_a_stored_recipe_keeps_its_meaning():
    stored = pipeline.load_model("tests/models/format_1/model.onnx").provenance.recipe

    assert minmax(**stored).weights.bias_correction is False


def test_a_recipe_file_of_format_1_opens_whole():
    stored = yaml.safe_load(Path("tests/models/format_1/recipe.yaml").read_text())
    module = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(4)))
    data = pipeline.load_data(faults.features())

    model = faults.quantized(module, data, **stored)

    kept = model.provenance.recipe
    for part in ("activations", "weights"):
        assert stored[part].items() <= kept[part].items()
    assert (kept["overrides"], len(model.provenance.fitted_on)) == (stored["overrides"], 32)
    assert list(model.provenance.float_layers) == ["2"]
    assert 16 in {it.bits for it in model.quantizers(data.first()) if it.layer == "0"}
