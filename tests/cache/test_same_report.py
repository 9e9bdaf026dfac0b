"""A run gives the same report whichever of its models come from the cache."""

import shutil

import numpy as np
import pytest
import torch
from torch import nn

import pipeline
from pipeline.cache import saved_models
from pipeline.quantize.fusion import fuse

MY_NET = """
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.fc = nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4), nn.Linear(4, 3)

    def forward(self, x):
        features = self.norm(self.conv(x)).relu()
        return self.fc(features.flatten(1))
"""
MADE = ["float", "fused", "calib", "qat", "int8", "onnx", "ptq"]
# The made-up target has no multiplication, which this equalisation takes.
EQUALIZED = {
    "recipe": {"activations": {"equalize": 0.5, "arithmetic": "integer"}},
    "target": {"example": True},
}
STAGES = {
    "source": {"kind": "load_model", "factory": "my_net.Net", "train": {"epochs": 1}},
    "samples": {"kind": "load_data", "path": "x.npz", "label": "y", "batch_size": 8},
    "float": {"kind": "train", "model": "source", "data": "samples"},
    "fused": {"kind": "fuse", "model": "float", "data": "samples", "save": False},
    "calib": {"kind": "calibrate", "model": "fused", "data": "samples", **EQUALIZED},
    "qat": {
        "kind": "qat",
        "model": "calib",
        "data": "samples",
        "steps": 3,
        "lr": 0.01,
        "keep": "last",
    },
    "int8": {"kind": "convert", "model": "qat"},
    "ptq": {"kind": "convert", "model": "calib"},
    "onnx": {"kind": "export_onnx", "model": "int8", "data": "samples"},
    **{
        kind: {"kind": kind, "models": models, "data": "samples"}
        for kind, models in {
            "check_shared": ["float"],
            "evaluate": MADE,
            "featuremap_similarity": MADE,
            "featuremap_stats": ["int8", "onnx"],
            "compare_weights": MADE,
            "check_quantizers": ["calib", "onnx"],
            "sensitivity": ["float", "qat"],
            "deploy_device": ["onnx"],
        }.items()
    },
}


@pytest.mark.slow
def test_cold_warm_and_half_warm_runs_agree(project):
    project.write("my_net.py", MY_NET)
    x = np.random.default_rng(0).normal(size=(16, 2, 1, 1)).astype("float32")
    np.savez("x.npz", x=x, y=np.arange(16) % 3)

    def run_without(*evicted):
        for stage_id in evicted:
            shutil.rmtree(project.cache / f"{cold.key(stage_id)}.entry")
        run = project.run(stages=STAGES, calib={"save": False}, qat={"save": False})
        assert [run.reason(stage_id) for stage_id in MADE] == [None] * 7
        return run, [stage_id for stage_id in MADE if run.status(stage_id) == "ok"]

    cold, made = run_without()
    assert made == MADE
    # Between them, each kind of stage once starts from a cached model.
    for evicted in ([], ["fused", "qat", "onnx"], ["calib", "int8"]):
        run, made = run_without(*evicted)

        assert made == evicted
        assert [run.key(stage_id) for stage_id in MADE] == [cold.key(it) for it in MADE]
        for stage_id in STAGES:
            found, expected = run.result(stage_id), cold.result(stage_id)
            if stage_id in evicted and found["summary"]["file"] == "model.pt2":
                # Reading a graph renames its nodes, and the file holds the names.
                size = run.file(stage_id, "model.pt2").stat().st_size
                assert found["summary"].pop("file_bytes") == size
                del expected["summary"]["file_bytes"]
            assert found == expected, stage_id
        onnx_files = (it.file("onnx", "model.onnx").read_bytes() for it in (run, cold))
        assert len(set(onnx_files)) == 1
        assert {file.name for file in run.file("int8", "").glob("model.*")} == {
            "model.pt2",
            "model.float_weights",
        }

    # What the saved files leave out was among what was compared.
    overlaps = [f for f in cold.result("evaluate")["findings"] if f["code"] == "data_overlap"]
    assert [finding["model"] for finding in overlaps] == MADE
    rows = (row for table in cold.result("featuremap_stats")["tables"].values() for row in table)
    lines = {
        (row["model"], row["source"]) for row in rows if "source" in row and row["layer"] == "fc"
    }
    assert lines == {("int8", "my_net.py:11"), ("onnx", "my_net.py:11")}
    assert pipeline.load_model(cold.file("int8", "model.pt2")).provenance.rescalings


class Awkward(nn.Module):
    """With a graph inside the graph, a constant, tied weights and a length that stays open."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(2, 2), nn.Linear(2, 2)
        self.second.weight = self.first.weight
        self.table = torch.tensor([1.0, 2.0])

    def forward(self, x):
        y = self.second(self.first(x)) * self.table
        with torch.autocast("cpu", enabled=False):
            low, high = y.split(1, dim=-1)
        return {"low": low[:, 1:].reshape(x.shape[0], -1), "rest": (high, None)}


def test_a_graph_comes_back_whole(tmp_path):
    data = pipeline.load_data([torch.randn(2, 3, 2), torch.randn(2, 5, 2)])
    given = pipeline.load_model(Awkward())
    made = fuse(given, data)

    back = saved_models.read(tmp_path, saved_models.write(made, given, tmp_path), given)

    assert back.inputs == made.inputs and back.provenance == made.provenance
    assert back.inputs[0].shape == (None, None, 2)
    assert back.size_bytes() == made.size_bytes()
    for batch in data:
        torch.testing.assert_close(back.run(batch), given.run(batch))


def test_a_warm_run_stores_its_weights_once_too(project):
    project.write("my_net.py", "import torch\n\ndef net():\n    return torch.nn.Linear(4, 2**15)\n")
    stages = {
        "source": {"kind": "load_model", "factory": "my_net.net"},
        "samples": STAGES["samples"],
        "fused": {"kind": "fuse", "model": "source", "data": "samples"},
        "onnx": {"kind": "export_onnx", "model": "fused", "data": "samples"},
    }

    cold, warm = (project.run(stages=stages) for _ in range(2))

    file = warm.file("fused", "model.pt2")
    assert warm.status("fused") == warm.status("onnx") == "cached"
    assert file.stat().st_size == cold.file("fused", "model.pt2").stat().st_size < 4 * 4 * 2**15
    assert pipeline.load_model(file).parameter_count() == 5 * 2**15


@pytest.mark.slow
def test_qat_is_run_again_for_other_held_out_samples(project):
    project.write("my_net.py", MY_NET)
    x = np.random.default_rng(0).normal(size=(56, 2, 1, 1)).astype("float32")
    np.savez("x.npz", x=x[:8], y=np.arange(8) % 3)
    qat = {**STAGES["qat"], "model": "source", "keep": "best", "holdout": "others", "steps": 1}
    others = {"kind": "load_data", "path": "others.npy"}
    stages = {name: STAGES[name] for name in ("source", "samples")} | {"others": others}

    for end in (24, 56):
        np.save("others.npy", x[8:end])
        run = project.run(stages=stages | {"qat": qat | {"save": False}})

        assert run.reason("qat") is None
        assert run.result("qat")["summary"]["holdout_samples"] == end - 8
