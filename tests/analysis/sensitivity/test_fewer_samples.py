"""A few weighted samples give the figures of all, and hide no rare fault."""

import pytest
import torch
from torch import nn

import pipeline
from pipeline.analysis.sensitivity.sampling import representatives
from tests import faults, networks
from tests.helpers import alarms, outputs, row, sqnr_db


def test_the_worst_and_the_loudest_samples_are_certain_and_the_others_share_the_rest():
    worst = dict.fromkeys((7, 40, 41), (1.0, 5.0))
    energies = dict.fromkeys(range(100), (1.0, 0.0)) | worst | {90: (500.0, 0.0)}

    chosen = representatives(energies, 6)

    assert [chosen.pop(index) for index in (7, 40, 41, 90)] == [1] * 4
    assert list(chosen.values()) == pytest.approx([96 / 2] * 2)


@pytest.mark.parametrize("error", [0.0, float("inf")])
def test_samples_that_are_all_alike_still_stand_for_all(error):
    chosen = representatives(dict.fromkeys(range(60), (1.0, error)), 6)

    assert sorted(chosen.values()) == pytest.approx([1] * 3 + [57 / 3] * 3)


@pytest.mark.parametrize("method", ["estimate", "exact"])
@torch.no_grad()
def test_one_clipped_sample_in_500_is_found_and_counts_as_one(method):
    torch.manual_seed(0)
    module, x = faults.mlp(16, 16), faults.features(500)
    model = faults.quantized(module, faults.features(500, seed=1))
    x[123] *= 30
    data = pipeline.load_data(x)

    result = pipeline.sensitivity([module, model], data, max_samples=16, method=method)

    first = row(result, "layers", part="both")
    assert first["sqnr_db"] == pytest.approx(sqnr_db(module(x), outputs(model, data)), abs=0.1)
    assert (first["samples"], result.summary["samples"]) == (16, 500)
    assert [finding.cause for finding in alarms(result)] == ["clipping"]


@torch.no_grad()
def test_the_planted_fault_and_its_gain_are_those_of_all_samples(calibration):
    torch.manual_seed(0)
    module, data = faults.with_outlier(faults.chain(3), 1), networks.images(160, seed=3)
    model = faults.quantized(module, calibration)

    result = pipeline.sensitivity([module, model], data, calibration=calibration, max_samples=16)

    advice = result.tables["advice"][0]
    assert advice["cause"] == "outlier_channel"
    pasted = faults.quantized(module, calibration, overrides=[advice["override"]])
    before, after = (
        sqnr_db(module(data), outputs(each, pipeline.load_data(data))) for each in (model, pasted)
    )
    assert advice["gain_db"] == pytest.approx(after - before, abs=1)


@pytest.mark.parametrize(
    ("last", "count"), [(lambda y: y, "auto"), (lambda y: y.argmax(1), 8), (lambda y: y.T, 8)]
)
def test_all_are_used_for_a_small_model_and_for_outputs_that_cannot_be_weighted(last, count):
    module = networks.Forward(lambda m, x: last(m.fc(x)), fc=nn.Linear(16, 32)).eval()
    x = faults.features(64)

    result = pipeline.sensitivity([module, faults.quantized(module, x)], x, max_samples=count)

    assert {item["samples"] for item in result.tables["layers"]} == {64}


@pytest.mark.parametrize(("has_fault", "samples"), [(False, 16), (True, 48)])
def test_a_few_samples_never_decide_a_warning(has_fault, samples, calibration, monkeypatch):
    monkeypatch.setattr("pipeline.analysis.sensitivity.analysis._AUTO_MACS", 1)
    module = faults.with_outlier(faults.chain(2), 1) if has_fault else faults.chain(2)
    models = [module, faults.quantized(module, calibration)]

    result = pipeline.sensitivity(models, networks.images(48, seed=3), max_samples="auto")

    assert {item["samples"] for item in result.tables["layers"]} == {samples}
    assert bool(alarms(result)) == has_fault
