"""`+experiment=quantize`, and the other experiments on a float ONNX file."""

import itertools
import json
from pathlib import Path

import pytest

import pipeline
from pipeline.cli.compose import compose_experiments
from pipeline.cli.config_source import Sources
from pipeline.dag.check import check
from pipeline.dag.runner import run_experiment
from pipeline.report.store.files import read_report

ON_THE_FILE = ("model=custom", "model.path=given/float.onnx", "data=custom", "data.path=x.npz")
PLACED = (
    "++stages.on={kind:deploy_device,models:[qat,calibrate,quantized],data:eval_data,"
    "target:bpu_bayes}"
)
_numbers = itertools.count()


def composed(name, *overrides):
    return compose_experiments(Sources(), [f"+experiment={name}", *overrides], sweep=False)[0]


def run(*overrides):
    (folder := Path(f"run{next(_numbers)}").absolute()).mkdir()
    run_experiment(composed("quantize", *ON_THE_FILE, "~stages.timing", *overrides), folder, [])
    return read_report(folder)


@pytest.mark.slow
def test_it_scores_a_file_says_what_stayed_float_and_is_cached_for_its_task_alone(float_file):
    (float_file.parent / "tokenizer.json").write_text("{}")
    first = run("recipe=weights_only")
    (float_file.parent / "tokenizer.json").write_text("[]")
    only_made = ("recipe=weights_only", "~stages.scores", "~stages.execution")
    again, other = run(*only_made), run(*only_made, "task={name:multilabel,threshold:0.3}")

    assert [first.results[it].summary["samples"] for it in ("calib_data", "eval_data")] == [64, 56]
    scores = first.results["scores"].tables["scores"]
    assert [(it["model"], it["reference"]) for it in scores][1:] == [("quantized", "float")]
    assert scores[1]["sqnr_db"] > 30
    assert [it.file for it in first.manifest.candidates] == ["stages/quantized/model.onnx"]
    (line,) = (it for it in (first.folder / "report.md").read_text().splitlines() if "Stayed" in it)
    assert "2 layers" in line and "100% of the bytes" in line and "Softsign" in line
    records = [it.manifest.stages["quantized"] for it in (first, again, other)]
    assert [(it.status, it.cache_reason) for it in records] == [
        (status, None) for status in ("ok", "cached", "ok")
    ]
    kept = again.folder / "stages/quantized"
    assert json.loads((kept / "tokenizer.json").read_text()) == []
    assert "arithmetic: float" in (kept / "recipe.yaml").read_text()


def test_an_onnx_file_needs_no_stage_that_is_for_torch(float_file):
    experiment = composed("latency", *ON_THE_FILE, "limits.model=onnx")

    assert {key: it.kind for key, it in experiment.stages.items()} == {
        **{"float": "load_model", "samples": "load_data", "calib": "quantize"},
        **{"execution": "kernels", "timing": "latency"},
    }
    assert experiment.stages["timing"].models == ["float", "calib"]
    assert experiment.settings.limits.model == "calib"
    assert check(experiment.config).stages == experiment.stages


@pytest.mark.parametrize(("model", "is_trained"), [("digits", True), ("resnet18", False)])
def test_training_and_its_samples_are_left_out_where_there_is_none(model, is_trained):
    stages = composed("quantize", f"model={model}", "data=digits").stages

    assert ("trained" in stages, "train_data" in stages) == (is_trained, is_trained)
    assert stages["float_onnx"].model == ("trained" if is_trained else "float")


@pytest.mark.parametrize(
    ("overrides", "arithmetic"),
    [
        ((), "auto"),
        (("target=bpu_bayes",), "integer"),
        (("target=coreml",), "float"),
        ((PLACED,), "integer"),
        (("target=qnn", "recipe=weights_only"), "float"),
    ],
)
def test_an_integer_only_target_settles_the_arithmetic(overrides, arithmetic):
    more = (
        f"++stages.{it}={{kind:{it},model:float,data:calib_data}}" for it in ("calibrate", "qat")
    )
    stages = composed("quantize", *overrides, *more).stages

    found = [stages[it].recipe.activations.arithmetic for it in ("calibrate", "qat", "quantized")]
    assert found == [arithmetic] * 3


def test_a_stage_with_the_example_target_is_placed_as_its_recipe_has_it():
    placed = "++stages.on={kind:deploy_device,models:[quantized],data:eval_data,target:rdk_x5}"
    given = "quantize", "recipe=weights_only", placed

    with pytest.raises(pipeline.InputError, match=r"activations\.arithmetic"):
        composed(*given)
    recipe = composed(*given, "++stages.quantized.target=example").stages["quantized"].recipe
    assert (recipe.activations.arithmetic, recipe.accelerator) == ("float", None)


@pytest.mark.parametrize(
    ("total", "limit", "count"), [(120, None, 64), (40, None, 30), (120, 5, 5)]
)
def test_calibration_fills_up_from_train_and_never_from_eval(x, total, limit, count):
    def rows(**options):
        batches = pipeline.load_data(x[:total], **options)
        return {row.numpy().tobytes() for batch in batches for row in batch.inputs[0]}

    calibration = rows(split="calibration", calibration_size=64, limit=limit)

    assert len(calibration) == count and not calibration & rows(split="eval")


def test_the_rest_holds_no_calibration_sample(x):
    calibration, rest = (
        pipeline.load_data(x[:120], split=it, calibration_size=20) for it in ("calibration", "rest")
    )

    assert sorted([*calibration.indices, *rest.indices]) == list(range(120))
