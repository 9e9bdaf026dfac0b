"""What a newcomer writes first works, and the report says what was assumed."""

import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pipeline
from pipeline.cli.compose import with_quotes
from pipeline.cli.main import main
from pipeline.dag.check import check
from pipeline.data.batch import InputSpec
from pipeline.data.images.guess import guessed_numbers
from pipeline.data.model_facts import ModelFacts
from pipeline.quantize.capture import to_graph
from pipeline.report.views.digest import input_notes
from pipeline.stages.base import Context
from tests.helpers import all_inputs

BUILD = "tests.cli.test_plain_spelling.build"


def build():
    return nn.Sequential(nn.Conv2d(1, 5, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("cat", "dog"):
        Path("été", name).mkdir(parents=True)
        Image.new("RGB", (6, 4), (51, 51, 51)).save(f"été/{name}/a.png")


def test_a_folder_for_ones_own_net_runs_and_every_view_has_the_notes(capsys):
    weights = {f"module.{key}": value for key, value in build().state_dict().items()}
    torch.save({"net": weights, "epoch": 3}, "best.pt")
    stages = [
        f"+stages.net={{kind:load_model,factory:{BUILD},path:best.pt}}",
        "+stages.photos={kind:load_data,path:été,preprocess:{size:4,channels:1}}",
        "+stages.scores={kind:evaluate,models:[net],data:photos}",
    ]

    assert main(["name=mine", "threads=1", *(f"+{stage}" for stage in stages)]) == 0

    folder = Path("outputs/mine/v0001")
    pages = [(folder / name).read_text(encoding="utf-8") for name in ("index.html", "report.md")]
    for view in (capsys.readouterr().out, *pages):
        view = view.replace("&#39;", "'")
        assert re.search(r"net: [^']*'net'[^']*prefix 'module\.'", view)
        assert re.search(r"no labels: 2 \D*folder\D* 5 classes", view)


@pytest.mark.parametrize(
    ("last", "is_refused"), [("check_quantizers", True), ("check_shared", False)]
)
def test_preprocessing_is_guessed_only_where_nothing_made_from_it_is_scored(last, is_refused):
    np.save("x.npy", np.ones((2, 1, 4, 6), "f4"))
    stages = {
        "net": {"kind": "load_model", "factory": BUILD},
        "photos": {"kind": "load_data", "path": "été"},
        "arrays": {"kind": "load_data", "path": "x.npy"},
        "fused": {"kind": "fuse", "model": "net", "data": "photos"},
        "last": {"kind": last, "models": ["fused"], "data": "arrays"},
    }
    stages = check({"name": "mine", "stages": stages}).stages
    context = Context("photos", [], Path(), 0, "cpu", {"net": build()}, stages)

    if is_refused:
        with pytest.raises(pipeline.InputError, match=r"data\.preprocess="):
            stages["photos"].run(context)
    else:
        outcome = stages["photos"].run(context)
        assert [finding.code for finding in outcome.result.findings] == ["guessed_preprocessing"]
        torch.testing.assert_close(all_inputs(outcome.value), torch.full((2, 1, 4, 6), 0.2))


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((1, 3, 8, 9), {"size": [8, 9], "channels": 3, "layout": "nchw"}),
        ((None, 8, 8, 1), {"size": 8, "channels": 1, "layout": "nhwc"}),
        ((None, 3, None, None), {"size": 224, "channels": 3, "layout": "nchw"}),
        ((None, 16, 8, 8), None),
        ((None, 64), None),
    ],
)
def test_a_guess_follows_an_exported_models_shape(shape, expected):
    Image.new("L", (5, 5)).save("été/other.png")
    facts = ModelFacts(specs=[InputSpec("x", torch.float32, shape)])

    assert guessed_numbers(facts, list(Path("été").rglob("*.png"))) == expected


def test_data_goes_by_the_model_that_its_reference_was_made_from():
    for name in ("a.onnx", "x.npy"):
        Path(name).touch()
    stages = {
        "photos": {"kind": "load_data", "path": "été"},
        "arrays": {"kind": "load_data", "path": "x.npy"},
        "file": {"kind": "load_model", "path": "a.onnx"},
        "other": {"kind": "load_model", "factory": BUILD},
        "net": {"kind": "load_model", "factory": BUILD},
        "calib": {"kind": "calibrate", "model": "net", "data": "arrays"},
        "timing": {"kind": "latency", "models": ["file"], "data": "photos"},
        "scores": {"kind": "evaluate", "models": ["calib", "other"], "data": "photos"},
    }

    needs = check({"name": "mine", "stages": stages}).needs

    assert (needs["photos"], needs["arrays"]) == (["net"], [])


@pytest.mark.parametrize(
    ("typed", "read"),
    [
        ("data.path=données (1).npz", "data.path='données (1).npz'"),
        ("data.path=l'été", r"data.path='l\'été'"),
        ("data.path=é.npz,b.npz", "data.path='é.npz',b.npz"),
        ("models=[模.onnx,{path:a (1).pt2,id:b}]", "models=['模.onnx',{path:'a (1).pt2',id:b}]"),
        ("data.path='é, b'", None),
        ("seed=range(1,3)", None),
        ("models=[é.onnx", None),
    ],
)
def test_file_names_need_no_inner_quotes(typed, read):
    assert with_quotes(typed) == (read or typed)


def test_a_path_for_a_built_in_entry_is_told_to_use_custom(capsys):
    assert main(["+experiment=check", "data.path=été"]) == 1
    assert "Add data=custom" in capsys.readouterr().err


def test_a_loader_of_inputs_and_labels_runs_without_counting_the_labels():
    pairs = TensorDataset(torch.ones(5, 1, 2, 2), torch.arange(5))
    data = pipeline.load_data(DataLoader(pairs, batch_size=2))

    (scores,) = pipeline.evaluate([build()], data).tables["scores"]

    assert (scores["samples"], scores["accuracy"]) == (5, None)
    assert "set data.label=1" in data.notes[0]
    assert len(to_graph(pipeline.load_model(build()), data).inputs) == 1


def test_labels_that_are_positions_go_with_named_classes():
    Path("a.csv").write_text("text,label\ngood film,1\nbad film,0\n")
    options = {"label": "label", "preprocess": lambda text: [1]}

    data = pipeline.load_data("a.csv", classes=["no", "yes"], **options)

    assert data.first().labels.tolist() == [1, 0]
    for classes in (["no"], [1, 2]):
        with pytest.raises(pipeline.InputError, match="is not a class"):
            pipeline.load_data("a.csv", classes=classes, **options)


def test_one_image_with_no_batch_axis_gets_the_hint():
    net = nn.Sequential(nn.Conv2d(3, 2, 1), nn.BatchNorm2d(2))

    with pytest.raises(pipeline.InputError, match=r"x\[None\]"):
        pipeline.evaluate([net], torch.ones(3, 4, 4))


def test_a_sweeps_notes_name_the_jobs_that_they_hold_for():
    def job(note):
        notes = {"a": ["shared"], "b": [note]}
        results = {
            k: pipeline.Result(kind="load_data", summary={"notes": v}) for k, v in notes.items()
        }
        return SimpleNamespace(results=results)

    sweep = SimpleNamespace(runs={0: job("one"), 1: job("two")})

    assert input_notes(sweep) == ["a: shared", "job 0, b: one", "job 1, b: two"]


def test_a_folder_needs_no_preprocessing_for_structure_but_does_for_a_score():
    assert pipeline.check_shared([build()], "été").findings == []
    with pytest.raises(pipeline.InputError, match=r"data\.preprocess="):
        pipeline.evaluate([build()], "été")
