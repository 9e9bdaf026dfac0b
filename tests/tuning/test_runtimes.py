"""Recipes, advice, QAT and `tune` keep to what the runtime runs. Nothing here is lowered."""

import importlib.util

import pytest
import torch
from torch import nn

import pipeline
from pipeline.core.results import Result
from pipeline.dag.check import ConfigError, check
from pipeline.dag.runner import run_experiment
from pipeline.models.runtime_names import built_in
from pipeline.quantize.calibration import Calibrator, calibrate
from pipeline.quantize.fusion import fuse
from pipeline.quantize.qat import fine_tune
from pipeline.quantize.recipe import Recipe
from pipeline.report.store.files import read_report
from pipeline.shipping.source import deployed
from pipeline.tuning import trials
from tests import faults
from tests.helpers import findings, row, sqnr_db
from tests.recipes import minmax

STAGES = {
    "net": {"kind": "load_model", "factory": "tests.networks.residual"},
    "samples": {"kind": "load_data", "factory": "tests.networks.images"},
    "fused": {"kind": "fuse", "model": "net", "data": "samples"},
    "int8": {"kind": "quantize", "model": "fused", "data": "samples"},
    "scores": {"kind": "evaluate", "models": ["net", "int8"], "data": "samples"},
}


def config(runtime, **root):
    return {"name": "mine", "cache": False, "stages": STAGES, "runtime": runtime, **root}


@pytest.fixture(scope="module")
def net():
    """The first conv has an outlier channel, which the second one all but ignores."""
    torch.manual_seed(0)
    module = nn.Sequential(
        *(nn.Conv2d(8, 16, 1), nn.ReLU(), nn.Conv2d(16, 16, 1), nn.Flatten()),
        *(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 4)),
    ).eval()
    with torch.no_grad():
        module[0].weight[0] *= 100
        module[2].weight[:, 0] /= 100
    data = pipeline.load_data(torch.randn(64, 8, 2, 2), batch_size=32)
    return fuse(pipeline.load_model(module), data), data


@pytest.mark.parametrize(
    ("runtime", "recipe", "option"),
    [
        ("openvino", "dynamic", "activations.dynamic"),
        ("openvino", "int4", "weights.block_size"),
        ("executorch", "weights_only", "activations.arithmetic"),
        ("executorch", {"overrides": [{"match": "*", "weights": {"bits": 4}}]}, "weights.bits"),
    ],
)
def test_a_recipe_without_kernels_is_refused_with_the_config(runtime, recipe, option):
    check(config("onnxruntime", recipe=recipe))
    with pytest.raises(ConfigError, match=option):
        check(config(runtime, recipe=recipe))


def test_dynamic_is_refused_where_it_would_leave_most_weights_float():
    module = nn.Sequential(nn.Conv2d(8, 16, 3), nn.Flatten(), nn.Linear(16, 8)).eval()
    data, recipe = (
        pipeline.load_data(torch.randn(8, 8, 3, 3)),
        minmax(activations={"dynamic": True}),
    )
    with pytest.raises(pipeline.InputError, match="90%"):  # 1,152 of 1,280
        calibrate(pipeline.load_model(module), data, recipe, runtime=built_in("executorch"))


def test_an_absent_runtime_makes_no_model_and_passes_no_gate(monkeypatch, tmp_path):
    tuned = {"kind": "tune", "model": "fused", "data": "samples", "min_sqnr_db": 1}
    stages = STAGES | {"tuned": tuned}
    experiment = check(config("openvino", limits={"min_sqnr_db": 1}, stages=stages))
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util,
        "find_spec",
        lambda name, *it: None if name == "openvino" else find(name, *it),
    )
    run_experiment(experiment, tmp_path, [])
    manifest = read_report(tmp_path).manifest
    assert [it.status for it in manifest.stages.values()] == ["ok"] * 2 + ["skipped"] * 4
    assert "[openvino]" in manifest.stages["fused"].reason
    assert [gate.passed for gate in manifest.gates] == [False, False]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, {"4": True, "6": True}),  # with a quantizer of their own after the conv's
        ({"activations": {"arithmetic": "integer"}}, {}),
        ({"weights": {"per_channel": False}}, {}),
    ],
)
def test_xnnpacks_linears_are_dynamic_only_where_the_recipe_leaves_that_open(
    net, changes, expected
):
    convs = [{"match": "[02]", "activations": {"arithmetic": "integer"}}]
    recipe = Recipe.model_validate({**changes, "overrides": convs})
    plan = Calibrator(*net, runtime=built_in("executorch")).plan(recipe)
    dynamic = {tensor: own.dynamic for tensor, own in plan.activations.items()}
    assert {op.covers[0]: True for it in dynamic if dynamic[it] for op in it.consumers} == expected
    written = {it.source.covers[0] for it in dynamic if it.source and not dynamic[it]}
    assert written == {"0", "2", "4", "6"} - expected.keys()


@pytest.mark.parametrize("runtime", ["openvino", "executorch"])
def test_each_remedy_runs_there_and_gives_what_it_promised(net, runtime):
    (fused, data), recipe = net, minmax(activations={"equalize": 0.0})
    calibrator = Calibrator(fused, data, runtime=built_in(runtime))
    result = pipeline.sensitivity([fused, calibrator.calibrate(recipe)], data, calibration=data)
    advised = [it for it in result.tables["advice"] if it["override"]]
    assert "warning" in [it.severity for it in findings(result, "sensitive_layer")]
    assert advised
    batch = data.with_batch_size(64).first()
    for it in advised:
        made = calibrator.calibrate(minmax(overrides=[it["override"]]))
        found = sqnr_db(fused.run(batch)[""], made.run(batch)[""])
        assert found == pytest.approx(it["sqnr_after_db"], abs=0.3)


def test_a_loud_row_does_not_blame_a_linear_that_ranges_each_row():
    """One range for the batch would leave the quiet rows nothing."""
    rows = faults.features(32)
    rows[0] *= 1000
    model, data = pipeline.load_model(faults.mlp(16, 16)), pipeline.load_data(rows, batch_size=32)
    recipe = minmax(activations={"dynamic": True}, weights={"bias_correction": False})
    made = calibrate(model, data, recipe, runtime=built_in("executorch"))
    result = pipeline.sensitivity([model, made], data, method="exact", advise=False)
    assert row(result, "layers", part="activations")["balanced_sqnr_db"] > 30
    assert not findings(pipeline.check_quantizers([model, made], data), "batch_dependent")


def test_qat_trains_dynamic_linears(net):
    fused, data = net
    recipe = minmax(overrides=[{"match": "[46]", "activations": {"dynamic": True}}])
    start = calibrate(fused, data, recipe, runtime=built_in("executorch"))
    tuned, summary = fine_tune(start, data, steps=10, lr=3e-4)
    assert summary["loss_after"] < summary["loss_before"]
    for name in ("4.weight", "6.weight"):
        before, after = (it.weights()[name] for it in (start, tuned))
        assert (
            not (before.values / before.scale).round().equal((after.values / after.scale).round())
        )


@pytest.mark.slow
def test_weights_for_xnnpack_do_not_saturate_in_an_onnx_file():
    """Two products of 255 and 127 overflow 16 bits."""
    module = nn.Sequential(nn.Conv2d(16, 8, 1, bias=False)).eval()
    nn.init.ones_(module[0].weight)
    images = 0.8 + 0.2 * torch.rand(8, 16, 2, 2)
    data, recipe = pipeline.load_data(images), minmax(weights={"range": "auto"})
    graph = calibrate(pipeline.load_model(module), data, recipe, runtime=built_in("executorch"))
    made = deployed(graph, data, "onnxruntime")
    assert made.weights()["0.weight"].qparams.dtype == "uint8"
    assert (
        sqnr_db(images.sum(1, keepdim=True).expand(-1, 8, -1, -1), made.run(data.first())[""]) > 40
    )


@pytest.mark.slow
def test_tune_for_openvino_tries_only_what_it_runs_and_its_recipe_rebuilds(monkeypatch, tmp_path):
    timed = []

    def clock(models, data, **options):
        timed.extend(model.runtime for model in models.values())
        return Result(kind="latency", tables={"timings": []})

    monkeypatch.setattr(trials, "latency", clock)
    torch.manual_seed(0)
    source = deployed(
        pipeline.load_model(faults.mlp(16, 64, 4)), pipeline.load_data(faults.features())
    )
    fit, search, holdout = (faults.features(32, seed=seed) for seed in range(3))
    given = {"calibration": fit, "holdout": holdout, "runtime": "openvino", "folder": tmp_path}
    result = pipeline.tune(source, search, min_sqnr_db=20, **given)
    names = [it["trial"] for it in result.tables["trials"]]
    assert "weights only" in names
    assert "dynamic" not in names
    assert set(timed) == {"openvino"} == {it["runtime"] for it in result.tables["scores"]}
    recipe = tmp_path / "recipe.yaml"
    assert "runtime=openvino" in recipe.read_text()
    again = pipeline.quantize(source, fit, recipe=recipe, runtime="openvino").model
    assert again.proto.graph == pipeline.load_model(tmp_path / "model.onnx").proto.graph
