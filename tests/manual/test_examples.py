"""Every Python block of the manual runs and shows what it is meant to, and its YAML is valid."""

import re
import runpy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml

import pipeline
from pipeline.analysis.placement.target import Target
from pipeline.dag.check import check
from pipeline.quantize.recipe import Recipe
from pipeline.stages.registry import stage_class
from tests.helpers import row
from tests.manual.pages import PAGES, ROOT, blocks, example

NUMBER = r"\d[\d.e-]*"
# For each of a page's Python blocks, what it prints.
PRINTS = {
    "models-and-data": [r"^\['stem.relu', .*'head.fc'\]\n$"],
    "python": [
        r"^(ship|check|reject) \S+stages.quantized.model\.onnx\n$",
        rf"^float 1.0 None\nint8 {NUMBER} [2-5]\d\.\d+\n$",
        r"(?s)(?=.*fetch +8 )(?=.*step +8 )",  # ten steps, less two of warm-up
    ],
    "extending": [r"^$", r"^$", r"^$", r"^onnxruntime 1.0\nreference 1.0\n$"],
}
PYTHON = [(name, n) for name in PAGES for n in range(len(blocks(name, "python")))]
# The other YAML blocks are stages.
WHOLE_FILES = ("quantize", "runtimes", "ci", "extending")


@pytest.fixture
def run(readers_folder, capsys):
    """Runs a block where the reader has a `module`, its `converted` form and some `images`."""
    module = runpy.run_path("my_net.py")["build"]().eval()
    module.load_state_dict(torch.load("best.pt"))
    given = {
        "module": module,
        "converted": torch.ao.quantization.quantize_dynamic(module),
        "images": torch.from_numpy(np.load("x.npz")["x"]),
    }

    def run_block(name, number=0):
        script = readers_folder / "block.py"
        script.write_text(blocks(name, "python")[number], encoding="utf-8")
        names = runpy.run_path(str(script), given, "__main__")
        return SimpleNamespace(names=names, printed=capsys.readouterr().out)

    return run_block


@pytest.mark.slow
@pytest.mark.parametrize(("name", "number"), PYTHON)
def test_a_python_block_prints_what_it_should(name, number, run):
    assert re.search(PRINTS[name][number], run(name, number).printed)


def test_the_example_of_a_users_own_analysis(run):
    data = pipeline.load_data(torch.tensor([[1.0], [-7.0], [3.0]]), batch_size=2)
    models = {"net": torch.nn.Identity(), "clipped": torch.nn.ReLU()}
    peak = run("extending", 1).names["peak"]

    result = peak({name: pipeline.load_model(model) for name, model in models.items()}, data)

    assert [row(result, "peaks", model=name)["peak"] for name in models] == [7, 3]
    assert [(it.model, it.message) for it in result.findings] == [("net", "its output reaches 7")]


@pytest.mark.slow
def test_the_examples_of_a_task_and_an_algorithm(run, monkeypatch):
    net = torch.nn.Linear(1, 1)
    net.weight.data, net.bias.data = torch.ones(1, 1), torch.zeros(1)
    data = pipeline.load_data((torch.tensor([[3.0], [-3.0]]), torch.tensor([2.0, 0.0])), label=1)
    task, sigma_ranges = (
        run("extending", 0).names["FirstValue"],
        run("extending", 2).names["sigma_ranges"],
    )

    monkeypatch.setattr("__main__.sigma_ranges", sigma_ranges, raising=False)
    scored = pipeline.evaluate([net], data, task=task)
    recipe = {"algorithms": ["__main__.sigma_ranges"], "activations": {"arithmetic": "integer"}}
    made = pipeline.calibrate(net, data, recipe=recipe)

    assert row(scored, "metrics", metric="squared_error")["value"] == 5  # (1 + 9) / 2
    scales = [float(it.scale) for it in made.model.quantizers(data.first()) if it.weight is None]
    assert scales[0] == pytest.approx(24 / 255)  # 4 × RMS is 12, on both sides


def test_the_example_experiment_passes_the_checks(readers_folder):
    experiment = check(yaml.safe_load(example("extending", "yaml")))

    assert experiment.needs["scores"] == ["float", "onnx", "unseen"]


def test_the_example_recipe_changes_the_default_only_where_it_says():
    recipe = Recipe.model_validate(yaml.safe_load(example("quantize", "yaml")))

    default = yaml.safe_load((ROOT / "conf/recipe/default.yaml").read_text(encoding="utf-8"))
    default["activations"]["calibration"] = "percentile"
    assert recipe.model_copy(update={"overrides": []}) == Recipe.model_validate(default)
    bits = [recipe.for_layer([name]).activations.bits for name in ("stem", "block2.conv", "fc")]
    assert bits == [8, 16, "float"]


def test_the_example_target_parses():
    assert Target.model_validate(yaml.safe_load(example("runtimes", "yaml"))).name == "tiny"


@pytest.mark.parametrize(
    "text", [text for name in PAGES for text in blocks(name, "yaml")[name in WHOLE_FILES :]]
)
def test_an_example_stage_has_valid_options(text):
    for options in yaml.safe_load(text).values():
        assert stage_class(options["kind"]).model_validate(options).models == options["models"]
