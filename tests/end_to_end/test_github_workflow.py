"""Runs the commands of the workflow file that users copy, for a good and a bad pull request."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
import yaml

from tests.end_to_end.forked_runs import run_to_the_end

ROOT = Path(__file__).parents[2]
WORKFLOW = yaml.safe_load((ROOT / "docs/github-workflow.yml").read_text(encoding="utf-8"))
STEPS = WORKFLOW["jobs"]["gate"]["steps"]
MEASURE_BASE = "Measure the base branch"
# An experiment is handed back, to run in a process that has torch imported already.
QUANTSCOPE = """quantscope() {
  if [ "$1" = report ]; then "$PYTHON" -m pipeline "$@"; else printf '%s\\0' "$@"; fi
}
"""

pytestmark = pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")


def checkout(folder, offset):
    """The class is the largest input. An offset changes no float answer, but ruins int8's."""
    folder.mkdir()
    labels = np.arange(256) % 4
    x = np.eye(4)[labels] + np.random.default_rng(0).uniform(0, 0.2, (256, 4))
    np.savez(folder / "x.npz", x=x.astype("float32"), y=labels)
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 18]>
        net (float[n, 4] x) => (float[n, 4] logits) {
            hidden = Gemm(x, w1, b1)
            active = Relu(hidden)
            logits = Gemm(active, w2, b2)
        }""")
    weights = {"w1": np.eye(4), "b1": np.full(4, offset), "w2": np.eye(4), "b2": np.zeros(4)}
    for name, value in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(value.astype("float32"), name))
    onnx.save(model, folder / "float.onnx")
    return folder


def run_step(step, folder, temp):
    variables = {"RUNNER_TEMP": temp, "GITHUB_STEP_SUMMARY": temp / "summary.md"}
    variables |= {"PYTHON": sys.executable, "PYTHONPATH": ROOT}
    command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", QUANTSCOPE + step["run"]]
    environment = os.environ | WORKFLOW["env"] | variables
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, check=False)
    if b"\0" in done.stdout:
        return run_to_the_end(folder, done.stdout.decode().split("\0")[:-1]).returncode
    return done.returncode


@pytest.fixture(scope="module")
def base_report(tmp_path_factory):
    """Both pull requests have the same base branch, so that step runs once."""
    temp = tmp_path_factory.mktemp("base")
    (step,) = (it for it in STEPS if it.get("name") == MEASURE_BASE)
    assert run_step(step, checkout(temp / "repository", 0), temp) == 0
    return temp / "reports/base"


@pytest.mark.parametrize(
    ("offset", "statuses", "failed_gates"),
    [(0.01, [0, 0, 0], []), (10_000, [3, 3, 0], ["max_accuracy_drop"])],
    ids=["good", "bad"],
)
def test_a_pull_request(offset, statuses, failed_gates, base_report, tmp_path):
    folder = checkout(tmp_path / "repository", offset)
    shutil.copytree(base_report, tmp_path / "reports/base")
    steps = [it for it in STEPS if "run" in it and it["name"] not in ("Install", MEASURE_BASE)]

    assert [run_step(step, folder, tmp_path) for step in steps] == statuses

    cases = ElementTree.parse(tmp_path / "reports/junit.xml").findall(".//testcase[failure]")
    assert [case.get("name") for case in cases] == failed_gates
    summary = (tmp_path / "summary.md").read_text(encoding="utf-8")
    assert "## base v0001" in summary and "## new v0001" in summary
    assert ("REGRESSION" in summary) == bool(failed_gates)
    assert all("!cancelled()" in step["if"] for step in steps[1:])  # they follow a failed gate
