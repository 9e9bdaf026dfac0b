"""The manual's examples work, and it names what the code has."""

import re
from pathlib import Path

import pytest
import torch
import yaml

import pipeline
from pipeline.analysis.placement.target import Target
from pipeline.dag.check import check
from pipeline.quantize.recipe import Recipe
from pipeline.stages.registry import KINDS

ROOT = Path(__file__).parents[1]


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text(encoding="utf-8")


def example(name, language):
    return re.search(rf"```{language}\n(.*?)```", page(name), re.DOTALL)[1]


def test_the_example_experiment_passes_the_checks(tmp_path, monkeypatch):
    for name in ("my_net.py", "best.pt", "x.npz"):
        (tmp_path / name).touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    experiment = check(yaml.safe_load(example("experiments", "yaml")))

    assert experiment.stages["split"].target.name == "bpu_bernoulli2"


def test_the_example_recipe_is_the_default_and_the_example_target_parses():
    recipe = Recipe.model_validate(yaml.safe_load(example("recipes", "yaml")))

    default = yaml.safe_load((ROOT / "conf/recipe/default.yaml").read_text(encoding="utf-8"))
    assert recipe.model_copy(update={"overrides": []}) == Recipe.model_validate(default)
    assert Target.model_validate(yaml.safe_load(example("targets", "yaml"))).name == "tiny"


def test_the_python_example_finds_the_edited_layer(capsys):
    exec(example("analyses", "python"), {})

    assert capsys.readouterr().out.startswith("2 2 departs from float")


def test_the_timing_example_prints_its_figures(capsys):
    exec(example("timing", "python"), {})

    median, p99, runs, _, verdict = capsys.readouterr().out.split()
    assert 0 < float(median) <= float(p99) and int(runs) <= 200
    assert verdict in ("faster", "slower", "same")


def test_the_example_of_a_users_own_analysis():
    code = {}
    exec(example("architecture", "python"), code)
    data = pipeline.load_data(torch.tensor([[1.0], [-7.0], [3.0]]), batch_size=2)

    result = code["peak"]({"net": pipeline.load_model(torch.nn.Identity())}, data)

    assert result.tables == {"peaks": [{"model": "net", "peak": 7}]}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_and_option_is_documented(kind):
    manual = "".join(page(file.stem) for file in ROOT.glob("docs/*.md"))

    assert [name for name in (kind, *KINDS[kind].model_fields) if f"`{name}" not in manual] == []


def test_every_finding_is_documented():
    source = "".join(file.read_text(encoding="utf-8") for file in ROOT.glob("pipeline/**/*.py"))
    lines = re.findall(r"\bcode ?= ?(\".*)", source)
    raised = {code for line in lines for code in re.findall(r'(?:^|else )"(\w+)"', line)}

    assert raised == set(
        re.findall(r"^\| `(\w+)`", page("analyses").partition("## Findings")[2], re.M)
    )
