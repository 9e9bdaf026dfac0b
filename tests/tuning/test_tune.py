"""`tune`, with its file checked in a plain session. The clock is replaced, so no test times."""

import pytest
import torch
import yaml
from PIL import Image
from torch import nn

import pipeline
from pipeline.core.results import Result
from pipeline.quantize.onnx_export import to_onnx
from pipeline.tuning import trials
from pipeline.tuning.parts import divide
from tests import faults, networks
from tests.helpers import all_inputs, findings, row, rows, run_onnx, sqnr_db
from tests.tasks.own_task import Angle


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """A float layer takes 2 ms, and a quantized one 1."""

    noise = {}

    def latency(models, data, **options):
        def milliseconds(model):
            matrices = [weight for weight in model.weights().values() if weight.values.ndim > 1]
            return sum(
                2 if weight.scale is None else 1 for weight in matrices if not weight.is_buffer
            )

        times = {name: milliseconds(model) for name, model in models.items()}
        timings = [
            {
                "model": name,
                "median_ms": ms,
                "speedup": None if name == "float" else times["float"] / ms,
            }
            for name, ms in times.items()
        ]
        timings = [own | {"speedup_low": own["speedup"]} | noise for own in timings]
        return Result(kind="latency", tables={"timings": timings})

    monkeypatch.setattr(trials, "latency", latency)
    return noise


def masked():
    """No post-training algorithm helps the layer `a`, whose input holds a mask."""

    def forward(m, x):
        return m.c(m.b(m.a(x.masked_fill(x > 1, -300)).tanh()).relu())

    parts = {"a": nn.Linear(16, 16), "b": nn.Linear(16, 16), "c": nn.Linear(16, 4)}
    parts["a"].weight.data = torch.eye(16)
    return networks.Forward(forward, **parts)


@pytest.mark.slow
@torch.no_grad()
def test_the_planted_fault_is_repaired_at_full_speed_and_the_recipe_rebuilds_the_file(tmp_path):
    torch.manual_seed(0)
    healthy = faults.chain(2)
    torch.manual_seed(0)
    module, data = faults.with_outlier(faults.chain(2), 0), pipeline.load_data(networks.images(200))
    fresh = networks.images(64, seed=9)

    result = pipeline.tune(module, data, min_sqnr_db=30, min_agreement=0.9, folder=tmp_path)

    real = run_onnx(tmp_path / "model.onnx", fresh)
    of_healthy = faults.quantized(healthy, data).run(
        pipeline.load_data(fresh, batch_size=64).first()
    )[""]
    assert sqnr_db(module(fresh), real) > sqnr_db(healthy(fresh), of_healthy) - 1
    assert result.findings == [] and result.summary["goals_met"]
    assert result.summary["integer_kernels"] == result.summary["quantized_layers"] == 3
    recipe = yaml.safe_load((tmp_path / "recipe.yaml").read_text())
    assert recipe == result.summary["recipe"]
    rebuilt = to_onnx(faults.quantized(module, data, **recipe), data)
    assert (run_onnx(rebuilt.proto, fresh) == real).all()

    unseen = all_inputs(data)[[d not in result.model.provenance.fitted_on for d in data.digests]]
    assert result.summary["samples"] == {"calibration": 80, "search": 60, "holdout": len(unseen)}
    expected = sqnr_db(module(unseen), run_onnx(tmp_path / "model.onnx", unseen))
    assert result.summary["sqnr_db"] == pytest.approx(expected, abs=0.01)
    points = {
        item["trial"]: (item["on_frontier"], item["chosen"]) for item in result.tables["frontier"]
    }
    assert points == {
        "float": (True, False),
        "start": (False, False),
        "post-training": (True, True),
    }


@pytest.mark.parametrize(("target", "bits"), [(None, "float"), ("bpu_bayes", 16)])
def test_only_the_layer_that_needs_it_gets_more_precision_and_never_off_the_target(target, bits):
    result = pipeline.tune(masked(), faults.features(400), min_sqnr_db=30, target=target)

    raised = [
        o for o in result.summary["recipe"]["overrides"] if "bits" in o.get("activations", {})
    ]
    assert raised == [{"match": "a", "activations": {"bits": bits}}]
    assert result.summary["goals_met"] and result.summary["sqnr_db"] >= 30


def test_a_speed_that_the_quality_rules_out_is_kept_and_the_miss_is_said():
    result = pipeline.tune(masked(), faults.features(400), min_sqnr_db=30, min_speedup=1.9)

    (missed,) = findings(result, "goal_missed")
    assert missed.cause == "limits" and "1.50×" in missed.advice
    assert (result.summary["speedup"], result.summary["goals_met"]) == (2, False)
    assert [item["met"] for item in result.tables["goals"]] == [False, True]


@pytest.mark.parametrize("doubt", [{"noise": "it was busy"}, {"speedup_low": 1.4}])
def test_a_speed_goal_is_met_only_by_a_timing_that_shows_it(doubt, clock):
    clock |= doubt

    result = pipeline.tune(
        faults.mlp(16, 8, 4), faults.features(100), min_speedup=1.5, max_seconds=1e-6
    )

    assert (result.summary["speedup"], result.summary["goals_met"]) == (2, False)


def test_a_goal_in_the_score_needs_labels_only_where_it_is_checked():
    module, others, held_out = masked(), faults.features(400), torch.randn(200, 16)
    holdout = pipeline.load_data((held_out, module(held_out).argmax(1)), label=1)

    result = pipeline.tune(
        module, others, calibration=others, holdout=holdout, max_accuracy_drop=0.02
    )

    real = torch.as_tensor(run_onnx(result.model.proto, held_out)).argmax(1)
    lost = float((real != module(held_out).argmax(1)).float().mean())
    assert row(result, "goals")["reached"] == pytest.approx(lost, abs=1e-6) and lost <= 0.02
    assert row(result, "frontier", trial="start")["accuracy"] < 0.9
    assert result.summary["samples"] == {"calibration": 200, "search": 200, "holdout": 200}


def test_with_no_goal_it_aims_at_a_model_that_can_ship():
    result = pipeline.tune(masked(), faults.features(400))

    assert result.tables["goals"] == []
    assert row(result, "frontier", trial="start")["sqnr_db"] < 20 < result.summary["sqnr_db"]


def test_an_earlier_model_in_the_folder_is_not_overwritten(tmp_path):
    (tmp_path / "model.onnx").write_text("mine")

    with pytest.raises(pipeline.InputError, match="folder"):
        pipeline.tune(masked(), faults.features(100), folder=tmp_path)

    assert (tmp_path / "model.onnx").read_text() == "mine"


@pytest.mark.slow
def test_an_impossible_goal_gives_the_best_model_that_is_still_quantized():
    result = pipeline.tune(faults.mlp(16, 8, 4), faults.features(200), min_sqnr_db=200)

    assert len(findings(result, "goal_missed")) == 1
    real = rows(result, "trials", simulated=False)
    assert result.summary["trial"] == max(real, key=lambda item: item["sqnr_db"])["trial"]
    assert result.summary["quantized_layers"] >= 1


def test_with_no_time_it_returns_the_start_verified():
    result = pipeline.tune(masked(), faults.features(100), min_sqnr_db=30, max_seconds=1e-6)

    assert (row(result, "trials")["trial"], result.summary["out_of_time"]) == ("start", True)
    assert findings(result, "goal_missed")[0].cause == "out_of_time"


def test_a_recipe_given_as_a_mapping_merges_over_the_default():
    recipe = {"activations": {"calibration": "histogram"}}

    result = pipeline.tune(faults.mlp(16, 4), faults.features(), recipe=recipe, max_seconds=1e-6)

    assert result.summary["recipe"]["activations"]["calibration"] == "histogram"
    assert result.summary["recipe"]["weights"]["bias_correction"]


@torch.no_grad()
def test_an_accuracy_goal_is_met_on_labels():
    module, x = masked(), faults.features(600)
    module.c.bias -= module(x).mean(0)  # so that every class occurs

    result = pipeline.tune(
        module, pipeline.load_data((x, module(x).argmax(1)), label=1), max_accuracy_drop=0.05
    )

    assert row(result, "frontier", trial="start")["accuracy"] < 0.9
    assert result.summary["accuracy"] == pytest.approx(1 - result.summary["accuracy_drop"])
    assert result.summary["accuracy"] >= 0.95


def test_two_class_folders_give_a_model_of_ten_classes_no_accuracy(tmp_path):
    for shade in range(20):
        folder = tmp_path / ("cats", "dogs")[shade % 2]
        folder.mkdir(exist_ok=True)
        Image.new("RGB", (8, 8), (10 * shade,) * 3).save(folder / f"{shade}.png")
    data = pipeline.load_data(tmp_path, preprocess={"size": 8})
    module = nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, 10))

    with pytest.raises(pipeline.InputError, match=r"score.* 2 folders"):
        pipeline.tune(module, data, max_accuracy_drop=0.01, max_seconds=1e-6)


def test_a_folder_may_start_at_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "home"))

    pipeline.tune(faults.mlp(16, 4), faults.features(), folder="~/out", max_seconds=1e-6)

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
def test_bad_goals_are_refused_before_the_search(options, text):
    with pytest.raises(pipeline.InputError, match=text):
        pipeline.tune(faults.mlp(16, 4), faults.features(20), **options)


def test_the_three_parts_share_no_sample_even_when_the_data_repeats_some():
    data = pipeline.load_data(faults.features(20).repeat(2, 1))

    parts = divide(data, None, None, 1.0)

    own = [set(part.digests) for part in (parts.calibration, parts.search, parts.holdout)]
    assert [len(each) for each in own] == [8, 6, 6] and len(set().union(*own)) == 20


def mean_error(outputs, targets):
    return float((outputs - targets).abs().mean())


@torch.no_grad()
def test_a_users_metric_is_a_goal():
    module, fresh = masked(), faults.features(200, seed=7)
    metric = {"_target_": f"{__name__}.mean_error", "higher_is_better": False}

    result = pipeline.tune(
        module, faults.features(400), holdout=fresh, metrics=[metric], max={"mean_error": 0.005}
    )

    real = mean_error(torch.as_tensor(run_onnx(result.model.proto, fresh)), module(fresh))
    (gate,) = result.gates
    assert (gate.name, gate.passed) == ("max.mean_error", True)
    assert gate.found == row(result, "goals")["reached"] == pytest.approx(real, rel=1e-3)
    assert row(result, "frontier", trial="start")["mean_error"] > 0.005 > real


@torch.no_grad()
def test_a_tasks_metric_may_drop_by_no_more_than_the_goal():
    module, x, fresh = masked(), faults.features(400), faults.features(200, seed=7)
    data, holdout = (pipeline.load_data((it, module(it)[:, 0]), label=1) for it in (x, fresh))

    result = pipeline.tune(module, data, holdout=holdout, task=Angle, max_drop={"rmse": 0.005})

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
