"""`quantscope.run`, from a script and from a real kernel."""

import json
import os
import random
import signal
import sys
import threading

import numpy as np
import psutil
import pytest
import torch
from hydra.core.global_hydra import GlobalHydra

import quantscope
from pipeline.cache.software import Software
from pipeline.core import caller_code
from tests.manual.pages import ROOT

MINE = """
stages:
  net:     {kind: load_model, factory: torch.nn.Identity}
  samples: {kind: load_data, path: x.npy}
  own:     {kind: __main__.analysis, models: [net], data: samples}
"""


@pytest.fixture
def run_mine(tmp_path, monkeypatch):
    """Runs an experiment whose last stage is a function that the caller's `__main__` defines."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "configs/experiment").mkdir(parents=True)
    (tmp_path / "configs/experiment/mine.yaml").write_text(MINE)
    np.save(tmp_path / "x.npy", np.ones((2, 3), np.float32))

    monkeypatch.setattr(sys.modules["__main__"], "net", torch.nn.Identity(), raising=False)

    def run(analysis, *overrides):
        monkeypatch.setattr(sys.modules["__main__"], "analysis", analysis, raising=False)
        return quantscope.run("mine", *overrides, config_dir="configs")

    return run


def state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    generators = random.getstate(), torch.get_rng_state().tolist()
    hydra = GlobalHydra.instance().is_initialized()
    children = {it.pid for it in psutil.Process().children()}
    return handlers, generators, hydra, children, dict(os.environ), sys.argv[:], sys.stdout


@pytest.mark.slow
def test_a_failed_stage_raises_with_its_report_and_the_caller_is_left_as_it_was(run_mine):
    def analysis(models, data):
        sys.exit("enough")

    before = state()
    with pytest.raises(quantscope.InputError, match="own failed: SystemExit: enough") as caught:
        run_mine(
            analysis, "fail_on=warning", "limits.min_sqnr_db=20", "stages.net.factory=__main__.net"
        )

    assert state() == before
    folder = caught.value.report.path
    assert "\nquantscope.run('mine', " in (folder / "report.md").read_text(encoding="utf-8")
    assert json.loads((folder / "manifest.json").read_bytes())["inputs"]["net"]["sha256"] is None
    assert list(caught.value.report.results) == ["net", "samples"]
    assert [it.partition("=")[0] for it in caught.value.report.failed_gates] == ["min_sqnr_db"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="sends a signal")
def test_an_interrupt_closes_the_report_and_reaches_the_caller(run_mine, tmp_path):
    caller = os.getpid()

    def analysis(models, data):
        os.kill(caller, signal.SIGINT)
        threading.Event().wait(60)

    before = state()
    with pytest.raises(KeyboardInterrupt):
        run_mine(analysis)

    manifest = json.loads((tmp_path / "outputs/mine/v0001/manifest.json").read_text())
    assert manifest["status"] == "interrupted" and state() == before


def test_a_refusal_lists_every_fault_and_writes_nothing(run_mine, tmp_path):
    with pytest.raises(quantscope.InputError) as caught:
        run_mine(threading.Lock(), "sed=1", "stages.net.factory=__main__.analysi")

    for cause in ("Did you mean 'seed'", "Did you mean 'analysis'", "cannot be copied"):
        assert cause in str(caught.value)
    assert not (tmp_path / "outputs").exists()
    with pytest.raises(quantscope.InputError, match="not a Linear"):
        quantscope.run("quantize", torch.nn.Linear(1, 1))


def test_the_cache_key_follows_the_code_of_a_notebook(tmp_path, monkeypatch):
    monkeypatch.setenv(caller_code.FOLDER_VARIABLE, str(tmp_path))
    software, keys = Software(), []
    for source in ("lambda x: x + 1", "lambda x: x + 1", "lambda x: x + 2"):
        monkeypatch.setattr(sys.modules["__main__"], "f", eval(source, {}), raising=False)
        caller_code.store("f", tmp_path)
        keys.append(software.facts())

    assert keys[0] == keys[1] != keys[2]


@pytest.mark.slow
def test_the_example_notebook_runs_in_a_kernel(tmp_path, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    for variable in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(variable, str(tmp_path / "jupyter"))
    notebook = nbformat.read(ROOT / "docs/example.ipynb", as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    timed = "quantscope.latency({'cell': net}, test_data, runs=5).tables['timings'][0]['median_ms']"
    notebook.cells.append(nbformat.v4.new_code_cell(timed))

    nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()

    report = quantscope.Report(tmp_path / "outputs/quantize/v0001")
    metrics = {row["metric"]: row["value"] for row in report.results["scores"].tables["metrics"]}
    assert 0.8 < metrics["accuracy"] < metrics["top2"] <= 1
    assert [(report.path / row["file"]).is_file() for row in report.candidates] == [True]
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert [it.text for it in outputs if it.get("name") == "stderr"] == []
    shown = [it.data.get("text/html", "") for it in outputs if "data" in it]
    (stages,) = (html for html in shown if "eval_data" in html and "<pre>" in html)
    assert stages.count("eval_data") == 1 and "<progress" not in "".join(shown)
    assert float(outputs[-1].data["text/plain"]) > 0  # a class from a cell, timed in a child
