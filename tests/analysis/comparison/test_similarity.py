import copy
import math
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from torch import nn

import pipeline
from pipeline import featuremap_similarity
from pipeline.analysis.comparison import layer_errors
from pipeline.analysis.comparison.findings import _beyond_rounding
from pipeline.analysis.comparison.tensor_errors import TensorErrors
from pipeline.analysis.placement.target import load_target
from pipeline.metrics.error_sums import ExtraMetrics
from pipeline.models.graph.model import GraphModel
from pipeline.quantize.calibration import calibrate
from pipeline.quantize.onnx_export import to_onnx
from pipeline.shipping.options import recipe_for
from tests import networks
from tests.helpers import alarms, all_inputs, findings, outputs, row, rows, run_onnx, sqnr_db
from tests.networks import Apply
from tests.recipes import minmax


def compare(reference, candidate, data, **options):
    """Two one-layer models, made of these functions."""
    models = [nn.Sequential(Apply(function)) for function in (reference, candidate)]
    result = featuremap_similarity(models, data, **options)
    return row(result, "layers"), result


def test_every_figure_on_a_hand_worked_pair():
    given = torch.tensor([[3.0, 4.0], [0.0, 0.0]])
    shift = torch.tensor([[1.0, 0.0], [0.0, -2.0]])

    item, _ = compare(torch.clone, lambda x: x + shift, given)

    assert item["mse"] == 5 / 4
    assert item["l1"] == 3 / 4
    assert item["max_abs_error"] == 2
    assert item["sqnr_db"] == pytest.approx(10 * math.log10(25 / 5))
    assert item["cosine"] == pytest.approx(28 / (5 * 6))
    assert (item["state"], item["scale"], item["max_steps"]) == ("ok", None, None)
    assert "kl" not in item


@pytest.mark.parametrize("local", [True, False])
def test_twice_the_signal_has_cosine_1_and_is_flagged(local):
    item, result = compare(torch.clone, lambda x: 2 * x, networks.images(), local=local)

    assert item["cosine"] == pytest.approx(1)
    assert item["cosine"] <= 1
    assert item["sqnr_db"] == pytest.approx(0, abs=1e-9)
    assert (result.findings[0].code, result.findings[0].layer) == ("divergence", "0")


class Scaled(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.head, self.factor = nn.ReLU(), factor

    def forward(self, x):
        return self.head(x) * self.factor


def test_a_functional_operation_is_told_with_the_layer_before_it():
    found = featuremap_similarity([Scaled(1.5), Scaled(3.0)], networks.images()).findings[0]

    assert found.layer == ":mul" and "head" in found.message and "0 dB" in found.message


@pytest.mark.parametrize(("target", "overrides"), [(None, 4), ("bpu_bernoulli2", 0)])
def test_the_advice_offers_only_overrides_that_the_target_takes(target, overrides):
    module = networks.build(lambda: nn.Sequential(nn.Conv2d(4, 8, 1), nn.Conv2d(8, 2, 1)))
    module[0].weight.data[0] *= 1000
    recipe = recipe_for(minmax(), target and load_target(target))
    simulated = calibrate(
        pipeline.load_model(module), pipeline.load_data(networks.images()), recipe
    )

    advice = featuremap_similarity([module, simulated], networks.images()).findings[0].advice

    assert (advice.count("{match: '0', "), "override" in advice) == (overrides, overrides > 0)


def test_zeros_against_zeros_are_identical():
    item, result = compare(torch.zeros_like, torch.zeros_like, networks.images())

    assert (item["state"], item["sqnr_db"], item["cosine"], item["mse"]) == (
        "identical",
        None,
        None,
        0,
    )
    assert result.findings == []


def test_zeros_against_ones_are_flagged():
    item, result = compare(torch.zeros_like, torch.ones_like, networks.images())

    assert (item["state"], item["sqnr_db"], item["mse"]) == ("zero_reference", None, 1)
    assert [finding.layer for finding in findings(result, "divergence")] == ["0"]


def test_tiny_values_are_not_lost_to_underflow():
    tiny = torch.full((3, 5), 1e-20)

    same, result = compare(torch.clone, torch.clone, tiny)
    off, _ = compare(torch.clone, lambda x: 1.1 * x, tiny)

    assert (same["state"], same["cosine"], result.findings) == ("identical", 1, [])
    assert off["sqnr_db"] == pytest.approx(20, abs=1e-3)


def test_a_mask_on_both_sides_is_counted_and_a_nan_on_one_is_an_error():
    mask = torch.full((4, 4), -math.inf).triu(1)
    poison = torch.zeros(4, 4).index_put((torch.tensor(3), torch.tensor(0)), torch.tensor(math.nan))

    masked, quiet = compare(lambda x: x + mask, lambda x: x + mask + 0.01, torch.ones(1, 4, 4))
    broken, loud = compare(lambda x: x + mask, lambda x: x + mask + poison, torch.ones(1, 4, 4))

    assert (masked["nonfinite"], masked["state"], quiet.findings) == (6, "ok", [])
    assert masked["sqnr_db"] == pytest.approx(40, abs=1e-3)
    assert (broken["nonfinite"], broken["state"]) == (7, "nonfinite")
    assert (loud.findings[0].code, loud.findings[0].severity) == ("nonfinite", "error")


def test_nan_is_blamed_on_the_layer_where_it_starts():
    reference = nn.Sequential(Apply(torch.abs), networks.conv(), networks.conv())
    candidate = nn.Sequential(Apply(torch.log), *reference[1:])

    result = featuremap_similarity([reference, candidate], networks.images())

    assert [finding.layer for finding in findings(result, "nonfinite")] == ["0", None]


def test_kl_is_of_the_softmax_over_channels():
    logits = torch.tensor([0.0, math.log(3)]).reshape(1, 2, 1, 1).expand(2, 2, 3, 3)

    item, _ = compare(torch.clone, torch.zeros_like, logits, metrics=["kl"])

    assert item["kl"] == pytest.approx(0.25 * math.log(0.25 / 0.5) + 0.75 * math.log(0.75 / 0.5))


def test_a_linear_layers_channels_are_its_last_axis():
    reference, candidate = nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False)
    nn.init.eye_(reference.weight)
    nn.init.zeros_(candidate.weight)
    tokens = torch.tensor([0.0, math.log(3)]).expand(2, 5, 2)

    result = featuremap_similarity([reference, candidate], tokens, metrics=["kl"])

    assert row(result, "layers")["kl"] == pytest.approx(0.25 * math.log(0.5) + 0.75 * math.log(1.5))


def peak(reference, candidate):
    return (reference - candidate).abs().max()


def test_the_users_metric_is_averaged_over_samples_and_can_have_a_threshold():
    given = torch.tensor([[1.0, 2.0], [3.0, 6.0]])
    options = {"metrics": [peak], "thresholds": {"peak": {"max": 0.03}}}

    item, result = compare(torch.clone, lambda x: 1.01 * x, given, **options)

    assert item["peak"] == pytest.approx((0.02 + 0.06) / 2, rel=1e-4)
    assert (result.findings[0].code, result.findings[0].layer) == ("divergence", "0")
    options["thresholds"] = {"peak": {"max": 0.05}}
    assert compare(torch.clone, lambda x: 1.01 * x, given, **options)[1].findings == []


@pytest.mark.parametrize(
    ("thresholds", "fires"),
    [
        ({}, False),
        ({"sqnr_db": 21}, True),
        ({"sqnr_db": 19}, False),
        ({"l1": 0.09}, True),
        ({"cosine": 0.99}, False),
    ],
)
def test_each_metric_can_have_a_threshold(thresholds, fires):
    _, result = compare(torch.clone, lambda x: 1.1 * x, torch.ones(2, 3), thresholds=thresholds)

    assert bool(result.findings) == fires


def test_a_default_threshold_can_be_switched_off():
    _, result = compare(
        torch.clone, torch.neg, torch.ones(2, 3), thresholds={"local_sqnr_db": None}
    )

    assert result.findings == []


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"metrics": ["cosin"]}, "Did you mean 'cosine'"),
        ({"thresholds": {"sqnr": 3}}, "Did you mean 'sqnr_db'"),
        ({"thresholds": {"kl": 3}}, "needs `kl`"),
        ({"against": "last"}, "should be 'first' or 'previous'"),
        ({"locale": False}, "Did you mean 'local'"),
        ({"metrics": [lambda a, b: a - b]}, "must return one number"),
        ({"devices": {"model7": "cpu"}}, "'model7', which is not in"),
    ],
)
def test_bad_options_are_refused(options, cause):
    with pytest.raises(pipeline.InputError, match=cause):
        compare(torch.clone, torch.clone, torch.ones(2, 3), **options)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["calib", "onnx"])
def test_figures_do_not_depend_on_the_batch_size(form, forms, held_out):
    models = [forms.float, getattr(forms, form)]

    single, seven = (
        featuremap_similarity(models, held_out.with_batch_size(size), metrics=["kl", peak])
        for size in (1, 7)
    )

    assert len(single.tables["layers"]) == 7
    for one, other in zip(single.tables["layers"], seven.tables["layers"], strict=True):
        assert one["samples"] == other["samples"] == 15
        # Float kernels round differently at each batch size, which can flip a value by a step.
        for name in ("cosine", "mse", "l1", "sqnr_db", "max_abs_error", "kl", "peak"):
            assert one[name] == pytest.approx(other[name], rel=2e-3)
        assert one["local_state"] == other["local_state"]
        if one["local_state"] == "ok":
            assert one["local_sqnr_db"] == pytest.approx(other["local_sqnr_db"], rel=2e-3)


class TwoLines(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 2)

    def forward(self, x):
        x = self.first(x)
        return self.second(x)


def test_a_row_names_the_line_that_calls_its_layer():
    model, data = pipeline.load_model(TwoLines()), pipeline.load_data(torch.randn(8, 3))
    calib = calibrate(model, data, minmax())
    lines = Path(__file__).read_text().splitlines()

    for pair in ([model, calib], [calib, to_onnx(calib, data)]):
        found = rows(featuremap_similarity(pair, data, local=False), "layers")

        assert [item["layer"] for item in found] == ["first", "second"]
        for item in found:
            file, _, number = item["source"].partition(":")
            assert file == Path(__file__).name
            assert f"self.{item['layer']}(x)" in lines[int(number) - 1]


def test_local_error_leaves_out_what_came_from_upstream():
    def chain(*gains):
        return nn.Sequential(*(Apply(lambda x, gain=gain: gain * x) for gain in gains))

    result = featuremap_similarity([chain(1, 1, 1), chain(1.5, 1, 1.01)], torch.ones(2, 3))

    first, second, third = result.tables["layers"]
    assert second["sqnr_db"] == pytest.approx(first["sqnr_db"]) == pytest.approx(20 * math.log10(2))
    assert second["local_state"] == "identical"
    assert third["local_sqnr_db"] == pytest.approx(40, abs=1e-3)
    assert [finding.layer for finding in result.findings] == ["0"]


def test_against_previous_shows_which_step_lost_it():
    models = {name: Apply(lambda x, g=gain: g * x) for name, gain in (("a", 1), ("b", 2), ("c", 2))}

    result = featuremap_similarity(models, torch.ones(2, 3), against="previous")

    steps = [(item["model"], item["reference"], item["state"]) for item in result.tables["outputs"]]
    assert steps == [("b", "a", "ok"), ("c", "b", "identical")]
    assert {finding.model for finding in result.findings} == {"b"}


def test_onnx_figures_are_those_of_a_plain_session(forms, held_out):
    inputs = all_inputs(held_out)
    expected = sqnr_db(forms.module(inputs).detach(), run_onnx(forms.onnx.proto, inputs))

    result = featuremap_similarity({"float": forms.float, "onnx": forms.onnx}, held_out)

    assert row(result, "outputs")["sqnr_db"] == pytest.approx(expected, abs=0.01)
    assert result.summary["tapped_against_untouched"]["onnx"]["state"] == "identical"
    assert result.findings == []


def disturbed_by_taps(proto, gain):
    model = pipeline.load_model(proto)
    trace = model.trace

    def disturbed(batch, taps, forced=None):
        result = trace(batch, taps, forced)
        result.outputs[""] *= gain if taps else 1
        return result

    model.trace = disturbed
    return model


def test_taps_that_change_the_result_are_reported(forms, held_out):
    onnx_model = disturbed_by_taps(forms.onnx.proto, gain=2)

    result = featuremap_similarity([forms.float, onnx_model], held_out, local=False)

    assert findings(result, "taps_change_output")[0].severity == "warning"
    assert row(result, "outputs")["sqnr_db"] > 25  # from the untouched model


@pytest.mark.parametrize(("gain", "checked"), [(1, 16), (1 + 1e-6, 16), (1 + 9e-5, 64), (2, 64)])
def test_the_untouched_model_runs_for_as_long_as_taps_could_move_a_figure(
    gain, checked, forms, calibration
):
    # At about 35 dB, taps that agree to 120 dB cannot move the figure, and 81 dB can.
    onnx_model = disturbed_by_taps(forms.onnx.proto, gain)
    images = all_inputs(calibration)

    result = featuremap_similarity([forms.float, onnx_model], calibration, local=False)

    (check,) = result.summary["tapped_against_untouched"].values()
    assert check["samples"] == checked
    expected = sqnr_db(forms.module(images).detach(), run_onnx(forms.onnx.proto, images))
    assert row(result, "outputs")["sqnr_db"] == pytest.approx(expected, abs=0.01)


def test_steps_are_errors_in_units_of_the_candidates_scale(forms, calibration):
    result = featuremap_similarity([forms.float, forms.onnx], calibration.with_batch_size(64))

    add = row(result, "layers", layer="3.relu", call=1)
    assert add["max_steps"] == pytest.approx(add["max_abs_error"] / add["scale"])
    assert row(result, "layers", layer="4")["local_state"] == "identical"  # max pooling is exact
    assert add["local_sqnr_db"] > add["sqnr_db"]
    assert findings(result, "data_overlap")


@pytest.mark.parametrize("order", [("int8", "onnx"), ("onnx", "int8")])
def test_simulation_and_real_kernels_differ_by_rounding_alone(order, forms, held_out):
    result = featuremap_similarity([getattr(forms, name) for name in order], held_out)

    steps = [item["local_max_steps"] for item in result.tables["layers"] if item["scale"]]
    assert len(steps) == 6
    assert max(steps) < 1.01
    assert result.findings == []


def test_inputs_that_are_all_ties_raise_no_alarm():
    pixels = torch.randint(0, 256, (40, 4, 8, 8)) / 127.5 - 1
    data = pipeline.load_data(pixels[:32])
    simulated = calibrate(pipeline.load_model(nn.Sequential(networks.conv())), data, minmax())

    result = featuremap_similarity([simulated, to_onnx(simulated, data)], pixels[32:])

    assert row(result, "layers")["local_max_steps"] < 1.01
    assert result.findings == []


@pytest.mark.parametrize("reference", ["float", "int8"])
def test_a_doubled_weight_scale_in_the_file_is_blamed_on_that_layer(reference, forms, held_out):
    proto = copy.deepcopy(forms.onnx.proto)
    writers = {node.output[0]: node for node in proto.graph.node}
    conv = next(node for node in proto.graph.node if node.name == "3.conv1/Conv")
    stored = {tensor.name: tensor for tensor in proto.graph.initializer}
    scale = stored[writers[conv.input[1]].input[1]]
    scale.CopyFrom(
        numpy_helper.from_array(numpy_helper.to_array(scale) * np.float32(2), scale.name)
    )
    onnx.checker.check_model(proto)

    result = featuremap_similarity([getattr(forms, reference), proto], held_out)

    first = findings(result, "divergence")[0]
    assert (first.layer, first.call) == ("3.relu", 0)


def test_an_outlier_channel_is_found_though_the_pooled_sqnr_looks_fine(calibration, held_out):
    healthy = networks.settled(nn.Sequential(networks.conv(4, 8), nn.ReLU(), networks.conv(8, 4)))
    faulty = copy.deepcopy(healthy)
    with torch.no_grad():
        faulty[0].weight[0] *= 256
        faulty[0].bias[0] *= 256
        faulty[2].weight[:, 0] /= 256

    def analysed(module):
        model = pipeline.load_model(module)
        return featuremap_similarity([model, calibrate(model, calibration, minmax())], held_out)

    result = analysed(faulty)

    assert analysed(healthy).findings == []
    assert row(result, "layers", layer="1")["local_sqnr_db"] > 25
    assert result.findings[0].layer == "1"
    assert row(result, "layers", layer="1")["local_channel_sqnr_db"] < 10


def test_after_qat_the_local_error_is_rounding_and_not_training(forms, tuned, held_out):
    models = {"float": forms.float, "calib": forms.calib, "qat": tuned.qat, "onnx": tuned.onnx}

    result = featuremap_similarity(models, held_out)

    moved = sqnr_db(outputs(forms.float, held_out), outputs(tuned.qat, held_out))
    assert moved < 15
    for name in ("qat", "onnx"):
        assert row(result, "outputs", model=name)["sqnr_db"] == pytest.approx(moved, abs=0.1)
        assert min(item["local_sqnr_db"] or 99 for item in rows(result, "layers", model=name)) > 25
    assert [finding.model for finding in findings(result, "weights_moved")] == ["qat", "onnx"]
    assert "calib" in findings(result, "weights_moved")[0].advice
    assert alarms(result) == []


def test_models_whose_outputs_cannot_be_paired_are_not_called_fine():
    models = [Apply(lambda x, key=key: {key: x + 1}) for key in ("a", "b")]

    result = featuremap_similarity(models, torch.ones(2, 3))

    assert [finding.code for finding in result.findings] == ["unpaired"]


@pytest.mark.parametrize(
    ("recipe", "form", "advised", "not_advised"),
    [
        ({}, "simulated", "bits: 16", "recipe=default"),
        ({"activations": {"bits": 16}}, "simulated", "range: full", "bits: 16"),
        ({"weights": {"range": "full"}}, "onnx", "recipe=default", "bits: 16"),
    ],
)
def test_the_advice_fits_the_layers_recipe(
    recipe, form, advised, not_advised, calibration, held_out
):
    model = pipeline.load_model(nn.Sequential(networks.conv()))
    candidate = calibrate(model, calibration, minmax(**recipe))
    candidate = to_onnx(candidate, calibration) if form == "onnx" else candidate

    result = featuremap_similarity([model, candidate], held_out, thresholds={"local_sqnr_db": 99})

    assert advised in result.findings[0].advice
    assert not_advised not in result.findings[0].advice


def test_an_identity_shares_figures_only_with_a_tensor_that_nothing_has_changed():
    class Net(nn.Module):
        def __init__(self, gain):
            super().__init__()
            self.fc, self.same, self.later = nn.Linear(1, 1, False), nn.Identity(), nn.Identity()
            self.fc.weight.data.fill_(gain)

        def forward(self, x):
            x = self.same(self.fc(x))
            x.data.add_(9)  # leaves the tensor's version as it was
            return self.later(x)

    result = featuremap_similarity([Net(1), Net(1.1)], torch.ones(4, 1), local=False)

    found = [row(result, "layers", layer=name)["sqnr_db"] for name in ("fc", "same", "later")]
    assert found == pytest.approx([20, 20, 40], abs=1e-3)


@pytest.fixture
def small_estimates(monkeypatch):
    monkeypatch.setattr(layer_errors, "_LEAST_VALUES", 1)


def estimated(function, **options):
    """32 batches of 4 samples, of which sample n holds n + 1."""
    data = pipeline.load_data(torch.arange(1.0, 129)[:, None], batch_size=4)
    return compare(torch.clone, function, data, local="estimate", **options)


def test_an_estimate_replays_every_eighth_batch_and_says_so(small_estimates):
    item, result = estimated(lambda x: 1.01 * x)

    assert (item["samples"], item["local_samples"]) == (128, 16)
    assert item["local_sqnr_db"] == pytest.approx(40, abs=1e-3)
    assert {m.name for m in result.measurements if m.estimated} == {"local_sqnr_db"}


def test_a_small_model_is_never_estimated():
    item, result = estimated(lambda x: 1.01 * x)

    assert item["local_samples"] == 128
    assert not any(m.estimated for m in result.measurements)


@pytest.mark.parametrize("wrong", [0, math.nan])
def test_a_fault_outside_the_replayed_batches_is_measured_in_full(small_estimates, wrong):
    item, result = estimated(lambda x: x.where(x < 121, wrong))

    assert item["local_samples"] == 128
    assert result.findings[0].layer == "0"
    if wrong == 0:
        signal, error = (sum(n * n for n in range(start, 129)) for start in (1, 121))
        assert item["local_sqnr_db"] == pytest.approx(10 * math.log10(signal / error))


def test_a_threshold_of_the_users_is_not_held_against_an_estimate(small_estimates):
    item, _ = estimated(lambda x: 1.01 * x, thresholds={"local_sqnr_db": 10})

    assert item["local_samples"] == 128


def test_a_converted_model_shares_the_runs_of_its_source_only_while_it_is_the_same(forms, held_out):
    damaged = GraphModel(copy.deepcopy(forms.int8.module), forms.int8.provenance)
    next(t for t in damaged.module.buffers() if t.dtype == torch.int8 and t.ndim == 4).neg_()
    models = {"float": forms.float, "calib": forms.calib, "int8": forms.int8, "damaged": damaged}

    result = featuremap_similarity(models, held_out)

    assert forms.int8.computes_as(forms.calib)
    assert not damaged.computes_as(forms.calib)
    for name in ("int8", "damaged"):
        expected = sqnr_db(outputs(forms.float, held_out), outputs(models[name], held_out))
        assert row(result, "outputs", model=name)["sqnr_db"] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("reads_floats", "moved", "is_fault"), [(True, 1, False), (False, 1, True), (True, 100, True)]
)
def test_a_tie_in_a_float_input_may_move_a_few_values_by_several_steps(
    reads_floats, moved, is_fault
):
    """Of 100,000 values at 50 steps, one that is 4 steps off gives 72 dB, and 100 give 52 dB."""
    errors = TensorErrors(ExtraMetrics.of([]), 1, 1.0, False, False)
    replayed = torch.full((1, 100_000), 50.0)
    errors.local.add(replayed, replayed + 4 * (torch.arange(100_000) < moved))

    assert bool(_beyond_rounding(errors, reads_floats)) == is_fault
