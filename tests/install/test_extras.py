"""A missing extra is named, with the command that installs it."""

import importlib.metadata
import shlex
import sys
import tomllib
from pathlib import Path

import pytest
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from packaging.requirements import Requirement
from PIL import Image
from torch import nn

import pipeline
from pipeline.cli.main import main
from pipeline.core import extras, plugins
from pipeline.core.errors import InputError
from tests import networks

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]


@pytest.fixture
def without(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def remove(name):
        if name in extras.MODULES:
            monkeypatch.setitem(sys.modules, name, None)
        else:
            Plugins.instance()
            monkeypatch.delitem(ConfigStore.instance().repo["hydra"]["launcher"], f"{name}.yaml")

    return remove


def test_the_commands_install_what_pyproject_asks_for():
    declared = {name: it for name, it in PROJECT["optional-dependencies"].items() if name != "dev"}

    plain = {name: [item.partition(";")[0] for item in it] for name, it in declared.items()}
    assert plain == {name: it.split() for name, it in extras.REQUIREMENTS.items()}
    required = {Requirement(item).name for item in PROJECT["dependencies"]}
    assert required.isdisjoint(Requirement(it).name for own in plain.values() for it in own)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("absent", "extra", "arguments"),
    [
        ("timm", "timm", "+experiment=check model=resnet18 data=photos"),
        ("timm", "timm", "+experiment=check model=timm model.name=resnet18"),
        ("transformers", "transformers", "+experiment=check model=distilbert data=sentences"),
        (
            "tensorboard",
            "tensorboard",
            "+experiment=ptq_vs_float ++stages.weights.tensorboard=true",
        ),
        ("memray", "memray", "+experiment=check profiler.kind=memray"),
        ("joblib", "joblib", "-m +experiment=check hydra/launcher=joblib"),
        ("submitit_local", "submitit", "-m +experiment=check hydra/launcher=submitit_local"),
    ],
)
def test_the_command_is_refused_before_it_writes(absent, extra, arguments, without, capsys):
    without(absent)

    assert main(arguments.split()) == 1

    said = capsys.readouterr().err
    assert f"quantscope[{extra}]" in said and extras.install_command(extra) in said
    assert not Path("outputs").exists()


def test_the_users_own_import_of_an_extra(without):
    without("timm")
    Path("wants_timm.py").write_text("import timm\n")

    with pytest.raises(InputError, match=r"wants_timm.*quantscope\[timm\]"):
        plugins.build("wants_timm.build")


@pytest.mark.parametrize("name", ["resnet18", "resnet18.a1_in1k", "timm/resnet18.a1_in1k"])
def test_timms_preprocessing_by_name(name, without, tmp_path):
    without("timm")
    without("transformers")
    Image.new("RGB", (8, 8)).save("one.png")

    with pytest.raises(InputError, match=r"quantscope\[timm\]"):
        pipeline.load_data(tmp_path, preprocess=name)


def test_a_fault_in_the_users_transform_is_not_put_down_to_timm(without, tmp_path):
    without("timm")
    Image.new("RGB", (8, 8)).save("one.png")

    with pytest.raises(InputError, match="'json' has no 'transform'") as refusal:
        pipeline.load_data(tmp_path, preprocess="json.transform")

    assert "timm" not in str(refusal.value)


def test_tensorboard_from_python(without, tmp_path):
    without("tensorboard")

    with pytest.raises(InputError, match=r"quantscope\[tensorboard\]"):
        pipeline.featuremap_stats(
            [nn.ReLU()], networks.images(2), tensorboard=True, folder=tmp_path
        )


@pytest.mark.parametrize(
    ("pip", "installer"),
    [
        (pytest, ["/my envs/python", "-m", "pip", "install"]),  # any module stands for it
        (None, ["uv", "pip", "install", "--python", "/my envs/python"]),
    ],
)
def test_the_command_is_for_this_python_and_survives_a_shell(pip, installer, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/my envs/python")
    monkeypatch.setitem(sys.modules, "pip", pip)

    command = extras.install_command("timm")

    assert shlex.split(command) == [*installer, "timm>=1.0"]
    assert command.endswith("'timm>=1.0'")  # or the shell writes a file named =1.0


def test_on_windows(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")

    assert extras.install_command("timm").endswith(' "timm>=1.0"')
    refusal = extras.missing("memray")
    assert "memray" in refusal and "Windows" in refusal and "install" not in refusal


@pytest.mark.parametrize("runtime", ["openvino", "executorch"])
def test_a_runtimes_extra_has_no_say_in_which_torch_is_installed(runtime):
    needs = map(Requirement, importlib.metadata.requires(runtime))
    assert not {need.name for need in needs} & {"torch", "torchvision"}
