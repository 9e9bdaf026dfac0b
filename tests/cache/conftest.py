"""A user's folder with code, weights and data, and runs in it within this process."""

import importlib
import itertools
import json
import sys

import numpy as np
import pytest
import torch

from pipeline.cache import software
from pipeline.dag.check import check
from pipeline.dag.runner import run_experiment
from pipeline.report.views import render as views

MY_NET = """
import torch
from torch import nn
import my_helpers

GAIN = 2.0

class Net(nn.Module):
    def __init__(self, slope=0.1):
        super().__init__()
        self.fc = nn.Linear(4, 3)
        self.slope = slope
        self.register_buffer("shift", torch.zeros(3), persistent=False)

    def forward(self, x):
        return my_helpers.bend(self.fc(x), self.slope) * GAIN + self.shift
"""
MY_HELPERS = """
import torch

def bend(x, slope):
    return torch.nn.functional.leaky_relu(x, slope) + 0.0
"""
STAGES = {
    "source": {"kind": "load_model", "factory": {"_target_": "my_net.Net"}, "path": "best.pt"},
    "samples": {"kind": "load_data", "path": "x.npz", "label": "y", "batch_size": 4},
    "float": {"kind": "train", "model": "source", "data": "samples", "epochs": 1},
}
# Reading the default target would take most of a tiny run's time.
TARGET = {"name": "tiny", "source": "made up", "accelerator": {"Conv": [], "Gemm": []}}


class Run:
    def __init__(self, folder, manifest):
        self.folder, self.inputs, self.records = folder, manifest.inputs, manifest.stages

    def status(self, stage_id="float"):
        return self.records[stage_id].status

    def reason(self, stage_id="float"):
        return self.records[stage_id].cache_reason

    def key(self, stage_id="float"):
        return self.records[stage_id].cache_key

    def file(self, stage_id, name):
        return self.folder / "stages" / stage_id / name

    def result(self, stage_id="float"):
        return json.loads(self.file(stage_id, "result.json").read_text())

    def weights(self):
        return torch.load(self.file("float", "model.pt"))["fc.weight"]


class Project:
    def __init__(self, folder):
        self.folder, self.cache = folder, folder / "outputs/.cache"
        self._numbers = itertools.count()
        self.write("my_net.py", MY_NET)
        self.write("my_helpers.py", MY_HELPERS)
        self.state = {"fc.weight": torch.arange(12.0).reshape(3, 4) / 12, "fc.bias": torch.zeros(3)}
        torch.save(self.state, folder / "best.pt")
        self.x = np.random.default_rng(0).normal(size=(8, 4)).astype("float32")
        self.y = np.arange(8) % 3
        np.savez(folder / "x.npz", x=self.x, y=self.y)

    def write(self, name, text):
        (self.folder / name).write_text(text)

    def edit(self, name, old, new):
        text = (self.folder / name).read_text()
        assert old in text
        self.write(name, text.replace(old, new))

    def forget_code(self):
        """As a new process would."""
        for name in [name for name in sys.modules if name.startswith("my_")]:
            del sys.modules[name]
        importlib.invalidate_caches()

    def run(self, root=None, stages=STAGES, **changes):
        """Each other argument is a stage's id, with options that merge over its own."""
        self.forget_code()
        merged = {key: stages.get(key, {}) | changes.get(key, {}) for key in stages | changes}
        folder = self.folder / f"run{next(self._numbers)}"
        config = {"name": "mine", "target": TARGET, "stages": merged, **(root or {})}
        manifest = run_experiment(check(config), folder, [])
        assert [record.reason for record in manifest.stages.values() if record.reason] == []
        return Run(folder, manifest)

    def entries(self):
        return sorted(self.cache.glob("*.entry"))


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(views, "write_pages", lambda report: None)  # these two only save time
    monkeypatch.setattr(software, "OWN_PACKAGE", software.OWN_PACKAGE / "cache")
    project = Project(tmp_path)
    yield project
    project.forget_code()
