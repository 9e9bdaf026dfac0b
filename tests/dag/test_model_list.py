"""The root key `models`, whose entries become stages."""

from pathlib import Path

import pytest

import pipeline
from pipeline.cli.compose import compose_experiments
from pipeline.cli.config_source import Sources
from pipeline.dag.check import check
from pipeline.dag.model_list import model_stages


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.onnx", "b.onnx", "best.pt", "${x}.onnx"):
        Path(name).touch()


def compared(*overrides, sweep=False):
    return compose_experiments(Sources(), ["+experiment=compare", "data=random", *overrides], sweep)


@pytest.mark.parametrize(
    ("entries", "ids"),
    [
        (["float.onnx", "net.int8 (1).onnx"], "float net_int8_1"),
        (["v1/model.onnx", "v2/model.onnx", "b.pt2"], "v1_model v2_model b"),
        (["v1/out/model.onnx", "v2/out/model.onnx"], "v1_model v2_model"),
        (["model.pt2", "model.onnx"], "pt2_model onnx_model"),
        (["a.onnx", "a.onnx", "a_2.onnx", "A.onnx"], "a a_3 a_2 A_4"),
        (["drift.onnx", "Drift.pt2", "samples.onnx"], "onnx_drift pt2_Drift samples_model"),
        (
            ["modèle.onnx", "模型.onnx", "量化.onnx", "8bit.onnx"],
            "modele model_2 model_3 model_8bit",
        ),
        (["...onnx", "x" * 200 + ".onnx"], "model_1 " + "x" * 40),
        ([{"factory": "net.build"}, {"factory": {"_target_": "net.int8"}}], "build int8"),
        ([{"factory": "old.build"}, {"factory": "new.build"}], "old_build new_build"),
        ([{"factory": f"n.{f}", "path": "best.pt"} for f in ("fp", "q")], "fp_best q_best"),
        ([{"factory": "hub.timm", "name": "timm/vit.in1k"}, "b.onnx"], "vit_in1k b"),
        (["a.onnx", {"path": "b.onnx", "id": "a"}, "model"], "a_2 a resnet18"),
    ],
)
def test_ids_are_readable_and_unique(entries, ids):
    assert list(model_stages(entries, ["drift", "samples"], {}, "resnet18")) == ids.split()


def test_entries_become_stages_that_take_overrides_and_rerun():
    (experiment,) = compared(
        "models=[{factory:tests.networks.residual,path:best.pt},a.onnx,'\\${x}.onnx']",
        "++stages.a.names=[[own.0,other.0]]",
        "++stages.timing.models=[a]",
    )

    stages = experiment.stages
    assert (stages["best"].factory, stages["best"].path) == ("tests.networks.residual", "best.pt")
    assert (stages["a"].path, stages["a"].names) == ("a.onnx", {"own.0": "other.0"})
    assert stages["x"].path == "${x}.onnx"
    assert (stages["drift"].models, stages["fusion"].models) == (["best", "a", "x"], ["best"])
    assert (stages["timing"].models, stages["samples"].split) == (["a"], "all")
    assert check(experiment.config).stages == stages


@pytest.mark.slow
def test_the_model_groups_entry_can_be_the_reference():
    (named,) = compared("models=[model,a.onnx]", "model=resnet18")
    (custom,) = compared("models=[model,a.onnx]", "model=custom", "model.path=b.onnx")

    assert named.stages["resnet18"].factory["model_name"] == "resnet18.a1_in1k"
    assert custom.stages["drift"].models == ["b", "a"]


@pytest.mark.slow
def test_a_sweep_over_lists():
    jobs = compared("models=[a.onnx,b.onnx],[b.onnx,{path:a.onnx,id:mine}]", sweep=True)

    assert [job.stages["drift"].models for job in jobs] == [["a", "b"], ["b", "mine"]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], "models: needs a list of two or more models. Write 'models=[a.onnx,b.onnx]'"),
        (["models=[a.onnx]"], "two or more models, not ['a.onnx']"),
        (["models=a.onnx"], "two or more models, not 'a.onnx'"),
        (["models=[a.onnx,gone.onnx]"], "no such file: gone.onnx"),
        (["models=[a.onnx,3]"], "models[1]: 3 is not a model"),
        (["models=[a.onnx,my_net.build]"], "write {factory:my_net.build}"),
        (["models=[a.onnx,best.pt]"], "trust_pickle=true"),
        (["models=[a.onnx,{path:b.onnx,id:drift}]"], "another stage has the id 'drift'"),
        (["models=[a.onnx,{path:b.onnx,id:../up}]"], "should start with a letter"),
        (["models=[a.onnx,{path:b.onnx,name:x}]"], "Did you mean 'names'"),
        (["models=[a.onnx,b.onnx]", "stages.b.names=x"], "write ++stages.b.names="),
        (["models=[a.onnx,b.onnx]", "++stages.bb.names=x"], "Did you mean 'b'"),
        (["models=[a.onnx,é.onnx]"], "inner quotes"),
        (["model=a.onnx"], "model=custom model.path=a.onnx"),
    ],
)
def test_a_bad_list_is_refused(overrides, expected):
    with pytest.raises(pipeline.InputError) as refusal:
        compared(*overrides)

    assert expected in str(refusal.value)
