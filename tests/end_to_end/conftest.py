"""Runs the real command, in a folder that holds a user's own code and data."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.end_to_end.forked_runs import run_to_the_end

MY_NET = """
import warnings
from torch import nn

def build(width=8):
    warnings.warn("a library grumbles")
    layers = [nn.Conv2d(3, width, 3), nn.BatchNorm2d(width), nn.ReLU(), nn.AdaptiveAvgPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(4 * width, 4))
"""


class Workplace:
    def __init__(self, folder):
        self.folder = folder

    def run(self, *arguments, expect=0, python=()):
        """With `python`, the arguments of a new interpreter, which has to import torch."""
        if python:
            command = [sys.executable, *python, *arguments]
            done = subprocess.run(
                command, cwd=self.folder, capture_output=True, encoding="utf-8", check=False
            )
        else:
            done = run_to_the_end(self.folder, arguments)
        assert done.returncode == expect, done.stdout + done.stderr
        assert "Traceback" not in done.stdout + done.stderr
        return done

    def read(self, path):
        return json.loads((self.folder / "outputs" / path).read_text())

    def table(self, report, stage, name):
        """A table's rows by model. A model with several rows keeps its last."""
        rows = self.read(f"{report}/stages/{stage}/result.json")["tables"][name]
        return {row["model"]: row for row in rows}

    def alarms(self, report):
        """Warnings and errors, but for those on timing, which depend on the machine."""
        results = (self.folder / "outputs" / report).glob("stages/*/result.json")
        stored = (json.loads(path.read_text()) for path in results)
        found = (f for result in stored if result["kind"] != "latency" for f in result["findings"])
        return [finding for finding in found if finding["severity"] != "info"]


@pytest.fixture
def workplace(tmp_path):
    (tmp_path / "my_net.py").write_text(MY_NET)
    code = {}
    exec(MY_NET, code)
    with pytest.warns(UserWarning):
        module = code["build"]().eval()
    torch.save(module.state_dict(), tmp_path / "best.pt")
    images = torch.randn(120, 3, 8, 8) + torch.randn(120, 3, 1, 1)
    # The labels are the checkpoint's own predictions, so only it can score 100%.
    np.savez(tmp_path / "x.npz", x=images.numpy(), y=module(images).argmax(1).numpy())
    return Workplace(tmp_path)


@pytest.hookimpl(tryfirst=True)  # before `-m` chooses
def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.slow)
