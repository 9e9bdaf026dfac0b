"""`tune`, with its file checked in a plain session. The clock is replaced, so no test times."""

import math
from collections import defaultdict
from types import SimpleNamespace
from unittest.mock import Mock

import onnx
import pytest
import torch
import yaml
from PIL import Image
from torch import nn

import pipeline
from pipeline.core.results import Result
from pipeline.quantize.onnx_export import to_onnx
from pipeline.tuning import search, tables, trials
from pipeline.tuning.parts import divide
from tests import faults, networks
from tests.helpers import alarms, all_inputs, findings, row, rows, run_onnx, sqnr_db
from tests.recipes import minmax
from tests.tasks.own_task import Angle


def integer_layers(model):
    """Those that read rounded values."""
    rounded = {n.output[0] for n in model.graph.node if n.op_type == "DequantizeLinear"}
    layers = (n for n in model.graph.node if n.op_type in ("Gemm", "MatMul", "Conv"))
    return [node.input[0] in rounded for node in layers]


class Clock:
    """A layer takes 2 ms on floats and `integer_ms` on integers. `fixed` has times by trial."""

    def __init__(self):
        self.integer_ms, self.fixed, self.doubt = 1, {}, {}

    def __call__(self, models, data, **options):
        times = {
            name: sum(self.integer_ms if it else 2 for it in integer_layers(model.proto))
            for name, model in models.items()
        }
        rows = []
        for name, ms in times.items():
            ms = self.fixed.get(name, ms)
            speedup = None if name == "float" else times["float"] / ms
            verdict = "slower" if ms > times["float"] else "same"
            own = {"median_ms": ms, "speedup": speedup, "speedup_low": speedup, "verdict": verdict}
            rows.append({"model": name, **own, **self.doubt})
        return Result(kind="latency", tables={"timings": rows})


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    monkeypatch.setattr(trials, "latency", clock := Clock())
    return clock


def exported(module):
    """Once for many tests: an export takes longer than a search."""
    return to_onnx(pipeline.load_model(module.eval()), pipeline.load_data(faults.features(8)))


@pytest.fixture(scope="module")
@torch.no_grad()
def module():
    """The layer `a` reads small values beside a mask of -300, so 8 bits ruin its input."""

    def forward(m, x):
        return m.c(m.b(m.a(x.masked_fill(x > 1, -300)).tanh()).relu())

    torch.manual_seed(0)
    parts = {"a": nn.Linear(16, 16), "b": nn.Linear(16, 16), "c": nn.Linear(16, 4)}
    parts["a"].weight.data = torch.eye(16)
    module = networks.Forward(forward, **parts).requires_grad_(False)
    module.c.bias -= module(faults.features(400)).mean(0)  # so that every class occurs
    return module


@pytest.fixture(scope="module")
def masked(module):
    return exported(module)


@pytest.fixture(scope="module")
def plain():
    torch.manual_seed(0)
    return exported(faults.mlp(16, 8, 4))


@pytest.mark.slow
@torch.no_grad()
def test_the_planted_fault_is_repaired_at_full_speed_and_the_recipe_rebuilds_the_file(tmp_path):
    torch.manual_seed(0)
    module, data = faults.with_outlier(faults.chain(2), 0), pipeline.load_data(networks.images(200))
    fresh = networks.images(64, seed=9)

    result = pipeline.tune(module, data, recipe="minmax", min_sqnr_db=30, folder=tmp_path)

    assert row(result, "frontier", trial="start")["sqnr_db"] < 25
    assert sqnr_db(module(fresh), run_onnx(tmp_path / "model.onnx", fresh)) > 30
    assert result.findings == [] and result.summary["goals_met"]
    assert result.summary["integer_kernels"] == result.summary["quantized_layers"] == 3
    assert yaml.safe_load((tmp_path / "recipe.yaml").read_text()) == result.summary["recipe"]
    rebuilt = pipeline.quantize(module, data, recipe=tmp_path / "recipe.yaml").model
    assert rebuilt.proto.graph == onnx.load(tmp_path / "model.onnx").graph

    unseen = all_inputs(data)[[d not in result.model.provenance.fitted_on for d in data.digests]]
    assert result.summary["samples"] == {"calibration": 80, "search": 60, "holdout": len(unseen)}
    expected = sqnr_db(module(unseen), run_onnx(tmp_path / "model.onnx", unseen))
    assert result.summary["sqnr_db"] == pytest.approx(expected, abs=0.01)
    assert row(result, "frontier", chosen=True)["on_frontier"]
    assert not row(result, "frontier", trial="start")["on_frontier"]


def test_a_recipe_that_the_last_release_stored_still_builds(module, masked, tmp_path):
    (file := tmp_path / "recipe.yaml").write_text(
        "activations: {bits: 8, symmetric: false, calibration: minmax, percentile: 99.99,\n"
        "  equalize: 0.0}\n"
        "weights: {range: reduced, per_channel: true, symmetric: true, bias_correction: true,\n"
        "  rounding: compensated}\n"
        "algorithms: []\n"
        "calibration_share: 0.4\n"
        "overrides:\n"
        "  - {match: 'c', activations: {equalize: 0.5}}\n"
        "  - {match: 'a', activations: {bits: float}}\n"
        "  - {match: 'b', weights: {range: full, symmetric: false}}\n"
        "  - {match: 'c', activations: {bits: 16}}\n"
        "  - {match: 'b', activations: {calibration: histogram}}\n"
    )
    fresh = faults.features(seed=7)

    built = pipeline.quantize(masked, faults.features(2500), recipe=file)

    assert built.summary["samples"] == 1000 and "a" in built.model.provenance.float_layers
    assert sqnr_db(module(fresh), run_onnx(built.model.proto, fresh)) > 30


def test_only_the_layer_that_needs_it_leaves_the_integers(masked):
    result = pipeline.tune(masked, faults.features(400), recipe="minmax", min_sqnr_db=33)

    assert integer_layers(result.model.proto) == [False, True, True]
    assert result.summary["goals_met"] and result.summary["speedup"] == 6 / 4


def test_on_an_integer_target_that_layer_gets_16_bits(masked):
    """Its activations are signed, which costs a bit after a ReLU."""
    result = pipeline.tune(masked, faults.features(400), min_sqnr_db=30, target="bpu_bayes")

    overrides = result.summary["recipe"]["overrides"]
    assert [(it["match"], it["activations"]) for it in overrides] == [("a", {"bits": 16})]
    assert integer_layers(result.model.proto) == [True] * 3
    assert result.summary["goals_met"] and result.summary["mac_share"] == 1
    assert alarms(result) == []


@pytest.mark.parametrize(
    ("times", "chosen"),
    [
        ({"start": 3, "dynamic": 2}, "dynamic"),
        ({"start": 2, "dynamic": 3}, "start"),
        ({"start": 1, "dynamic": 1.02, "weights only": 1.04}, "weights only"),  # the most accurate
    ],
)
def test_the_clock_decides_and_accuracy_breaks_a_tie(plain, clock, times, chosen):
    clock.integer_ms, clock.fixed = 1.9, times

    result = pipeline.tune(plain, faults.features(200), min_sqnr_db=20)

    assert result.summary["trial"] == chosen


@pytest.mark.parametrize(("target", "speedup"), [(None, 1), ("bpu_bayes", 2 / 3)])
def test_it_is_slower_than_float_only_for_a_target(plain, clock, target, speedup):
    clock.integer_ms = 3

    result = pipeline.tune(plain, faults.features(200), target=target)

    assert result.summary["speedup"] == speedup


def test_a_speed_that_the_quality_rules_out_is_kept_and_the_miss_is_said(masked):
    result = pipeline.tune(masked, faults.features(400), min_sqnr_db=33, min_speedup=1.9)

    (missed,) = findings(result, "goal_missed")
    assert missed.cause == "limits" and "1.50×" in missed.advice
    assert (result.summary["speedup"], result.summary["goals_met"]) == (2, False)
    assert [item["met"] for item in result.tables["goals"]] == [False, True]


def test_a_speed_that_nothing_reaches_does_not_cost_the_quality(masked):
    result = pipeline.tune(masked, faults.features(400), min_sqnr_db=33, min_speedup=5)

    assert [item["met"] for item in result.tables["goals"]] == [True, False]
    assert result.summary["speedup"] == 6 / 4


@pytest.mark.parametrize("doubt", [{"noise": "it was busy"}, {"speedup_low": 1.4}])
def test_a_speed_goal_is_met_only_by_a_timing_that_shows_it(plain, doubt, clock):
    clock.doubt = doubt

    result = pipeline.tune(
        plain, faults.features(100), recipe="minmax", min_speedup=1.5, max_seconds=1e-6
    )

    assert (result.summary["speedup"], result.summary["goals_met"]) == (2, False)


@pytest.mark.parametrize(
    ("doubt", "stays"), [({}, False), ({"speedup_high": 1.3}, True), ({"noise": "busy"}, True)]
)
def test_a_trial_leaves_the_frontier_only_if_the_timing_shows_it(doubt, stays, monkeypatch):
    monkeypatch.setattr(tables, "_names", lambda *_: {})
    better, worse = (
        Mock(timing={"median_ms": 1, **timing}, facts=defaultdict(int))
        for timing in ({"speedup": 1.25, "speedup_low": 1.2}, {"speedup": 1.1, **doubt})
    )
    held_out = {
        it: Mock(noise=n, figures={}, measurements=[]) for n, it in enumerate((better, worse))
    }

    found = tables.frontier_rows(None, held_out, better)

    assert [it["on_frontier"] for it in found] == [True, stays]


def test_a_goal_in_the_score_needs_labels_only_where_it_is_checked(module, masked):
    others, held_out = faults.features(400), faults.features(200, seed=7)
    holdout = pipeline.load_data((held_out, module(held_out).argmax(1)), label=1)
    parts = {"calibration": others, "holdout": holdout}

    result = pipeline.tune(masked, others, **parts, recipe="minmax", max_accuracy_drop=0.02)

    real = torch.as_tensor(run_onnx(result.model.proto, held_out)).argmax(1)
    lost = float((real != module(held_out).argmax(1)).float().mean())
    assert row(result, "goals")["reached"] == pytest.approx(lost, abs=1e-6) and lost <= 0.02
    start = row(result, "frontier", trial="start")
    assert start["accuracy_low"] < start["accuracy"] < min(start["accuracy_high"], 0.9)
    assert result.summary["samples"] == {"calibration": 200, "search": 200, "holdout": 200}


def test_a_fast_trial_that_meets_the_goal_is_not_lost_to_the_stand_in_for_labels(module, masked):
    """The held-out samples are clear cases, so only the search sees predictions change."""
    x = faults.features(2000, seed=7)
    first, second = module(x).topk(2).values.T
    clear = x[(first - second).topk(100).indices]
    holdout = pipeline.load_data((clear, module(clear).argmax(1)), label=1)

    result = pipeline.tune(
        masked, faults.features(400), holdout=holdout, recipe="integer", max_accuracy_drop=0.03
    )

    assert row(result, "trials", trial=result.summary["trial"])["agreement"] < 1 - 3 * 0.03
    assert (result.summary["speedup"], result.summary["goals_met"]) == (2, True)


def test_the_held_out_samples_cannot_pass_a_trial_that_the_search_saw_fail(module, masked):
    x = faults.features(2000, seed=7)
    first, second = module(x).topk(2).values.T
    parts = {"data": faults.features(400), "holdout": x[(first - second).topk(100).indices]}
    parts["task"] = "classification"
    start = pipeline.tune(masked, **parts, recipe="integer", max_seconds=1e-6).tables["trials"][0]
    goal = start["agreement"] + 0.005  # one more of 200 predictions

    result = pipeline.tune(masked, **parts, recipe="integer", min_agreement=goal)

    assert row(result, "frontier", trial="start")["agreement"] >= goal
    assert row(result, "trials", trial=result.summary["trial"])["agreement"] >= goal


def test_after_the_deadline_only_the_favourite_is_scored(plain, clock, monkeypatch):
    late = SimpleNamespace(monotonic=lambda: math.inf)

    def slow_clock(*args, **options):
        monkeypatch.setattr(search, "time", late)
        return clock(*args, **options)

    monkeypatch.setattr(trials, "latency", slow_clock)

    result = pipeline.tune(plain, faults.features(100))

    assert len(result.tables["trials"]) > 1 and result.summary["out_of_time"]
    assert [it["trial"] for it in result.tables["frontier"]] == ["float", result.summary["trial"]]


def test_with_no_goal_it_aims_at_a_model_that_can_ship(masked):
    result = pipeline.tune(masked, faults.features(400), recipe="minmax")

    assert result.tables["goals"] == []
    assert row(result, "frontier", trial="start")["sqnr_db"] < 20 < result.summary["sqnr_db"]


def test_an_earlier_model_in_the_folder_is_not_overwritten(masked, tmp_path):
    (tmp_path / "model.onnx").write_text("mine")

    with pytest.raises(pipeline.InputError, match="folder"):
        pipeline.tune(masked, faults.features(100), folder=tmp_path)

    assert (tmp_path / "model.onnx").read_text() == "mine"


def test_an_impossible_goal_gives_the_best_model_that_is_still_quantized(plain):
    result = pipeline.tune(plain, faults.features(200), min_sqnr_db=200)

    assert findings(result, "goal_missed")[0].cause == "out_of_reach"
    best = max(rows(result, "trials", simulated=False), key=lambda item: item["sqnr_db"])
    assert result.summary["trial"] == best["trial"]
    matrices = [it for it in result.model.proto.graph.initializer if it.dims and max(it.dims) > 1]
    types = [it.data_type for it in matrices if len(it.dims) == 2 and min(it.dims) > 1]
    assert sorted(types) == [onnx.TensorProto.FLOAT, onnx.TensorProto.INT8]


def test_with_no_time_it_returns_the_start_verified(masked):
    result = pipeline.tune(
        masked, faults.features(100), recipe=minmax(), min_sqnr_db=30, max_seconds=1e-6
    )

    assert (row(result, "trials")["trial"], result.summary["out_of_time"]) == ("start", True)
    assert findings(result, "goal_missed")[0].cause == "out_of_time"


def test_a_recipe_given_as_a_mapping_merges_over_the_default(plain):
    recipe = {"activations": {"calibration": "percentile"}}

    result = pipeline.tune(plain, faults.features(), recipe=recipe, max_seconds=1e-6)

    assert result.summary["recipe"]["activations"]["calibration"] == "percentile"
    assert result.summary["recipe"]["weights"]["bias_correction"]


def test_an_accuracy_goal_is_met_on_labels(module, masked):
    x = faults.features(600)
    data = pipeline.load_data((x, module(x).argmax(1)), label=1)

    result = pipeline.tune(masked, data, recipe="minmax", max_accuracy_drop=0.05)

    assert row(result, "frontier", trial="start")["accuracy"] < 0.9
    assert result.summary["accuracy"] == pytest.approx(1 - result.summary["accuracy_drop"])
    assert result.summary["accuracy"] >= 0.95


def test_a_quantized_model_is_refused(plain):
    quantized = pipeline.quantize(plain, faults.features()).model

    with pytest.raises(pipeline.InputError, match="quantized already"):
        pipeline.tune(quantized, faults.features())


def test_two_class_folders_give_a_model_of_ten_classes_no_accuracy(tmp_path):
    for shade in range(20):
        folder = tmp_path / ("cats", "dogs")[shade % 2]
        folder.mkdir(exist_ok=True)
        Image.new("RGB", (8, 8), (10 * shade,) * 3).save(folder / f"{shade}.png")
    data = pipeline.load_data(tmp_path, preprocess={"size": 8})
    module = nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, 10))

    with pytest.raises(pipeline.InputError, match=r"score.* 2 class folders"):
        pipeline.tune(module, data, max_accuracy_drop=0.01, max_seconds=1e-6)


def test_a_folder_may_start_at_the_home_directory(plain, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "home"))

    pipeline.tune(plain, faults.features(), folder="~/out", max_seconds=1e-6)

    assert {file.name for file in (tmp_path / "home/out").iterdir()} == {
        "model.onnx",
        "recipe.yaml",
    }


@pytest.mark.parametrize(
    ("options", "text"),
    [
        (
            {"max_accuracy_drop": 0.01},
            "max_accuracy_drop cannot be measured: the data has no labels",
        ),
        ({"min_agreement": 95}, "min_agreement: is a fraction"),
        ({"min_sqnr": 30}, "Did you mean 'min_sqnr_db'"),
        ({"min": {"agrement": 0.9}, "task": "classification"}, "Did you mean 'agreement'"),
        ({"max_drop": {"sqnr_db": 1}}, "max_drop.sqnr_db cannot be measured"),
        ({"target": "bayes"}, "no target 'bayes'"),
        ({"recipe": {"weights": {"round": "up"}}}, "recipe.weights.round: unknown key"),
        ({"holdout": faults.features(20)}, "too few distinct ones that `calibration`"),
    ],
)
def test_bad_goals_are_refused_before_the_search(plain, options, text):
    with pytest.raises(pipeline.InputError, match=text):
        pipeline.tune(plain, faults.features(20), **options)


def test_the_three_parts_share_no_sample_even_when_the_data_repeats_some():
    data = pipeline.load_data(faults.features(20).repeat(2, 1))

    parts = divide(data, None, None, 1.0)

    own = [set(part.digests) for part in (parts.calibration, parts.search, parts.holdout)]
    assert [len(each) for each in own] == [8, 6, 6] and len(set().union(*own)) == 20


def test_a_calibration_set_that_leaves_few_samples_to_search_on_is_shared():
    x = faults.features(86)
    data, calibration, holdout = map(pipeline.load_data, (x[:66], x[:64], x[66:]))

    parts = divide(data, calibration, holdout, 1.0)

    assert (parts.share, parts.calibration.samples, parts.search.samples) == (0.5, 32, 34)


def mean_error(outputs, targets):
    return float((outputs - targets).abs().mean())


def test_a_users_metric_is_a_goal(module, masked):
    fresh = faults.features(200, seed=7)
    metric = {"_target_": f"{__name__}.mean_error", "higher_is_better": False}

    result = pipeline.tune(
        masked,
        faults.features(200),
        holdout=fresh,
        recipe="minmax",
        metrics=[metric],
        max={"mean_error": 0.005},
    )

    real = mean_error(torch.as_tensor(run_onnx(result.model.proto, fresh)), module(fresh))
    (gate,) = result.gates
    assert (gate.name, gate.passed) == ("max.mean_error", True)
    assert gate.found == row(result, "goals")["reached"] == pytest.approx(real, rel=1e-3)
    assert row(result, "frontier", trial="start")["mean_error"] > 0.005 > real


def test_a_tasks_metric_may_drop_by_no_more_than_the_goal(module, masked):
    x, fresh = faults.features(400), faults.features(200, seed=7)
    data, holdout = (pipeline.load_data((it, module(it)[:, 0]), label=1) for it in (x, fresh))

    result = pipeline.tune(
        masked, data, holdout=holdout, recipe="minmax", task=Angle, max_drop={"rmse": 0.005}
    )

    errors = run_onnx(result.model.proto, fresh)[:, 0] - module(fresh)[:, 0].numpy()
    real = float((errors**2).mean() ** 0.5)
    assert row(result, "goals", met=True)["reached"] == pytest.approx(real, rel=1e-3)
    assert row(result, "frontier", trial="start")["rmse"] > 0.005 > real


def test_a_size_limit_comes_before_quality(tmp_path):
    torch.manual_seed(0)
    module, x = faults.mlp(16, 256, 256, 4), faults.features(200)

    # The middle layer alone takes 0.066 MB in int8, and 0.26 in float.
    result = pipeline.tune(module, x, min_sqnr_db=200, max_size_mb=0.15, folder=tmp_path)

    size = row(result, "goals", goal="max_size_mb", met=True)
    assert size["reached"] == (tmp_path / "model.onnx").stat().st_size / 1e6 < 0.15
    assert [gate.name for gate in result.gates if not gate.passed] == ["min_sqnr_db"]
    assert len(result.model.provenance.float_layers) == 2
