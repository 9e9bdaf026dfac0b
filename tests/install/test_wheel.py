"""The built package, installed and used outside the checkout.

Its dependencies are this environment's. `make check-install` starts from nothing.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from contextlib import chdir
from pathlib import Path

import pytest

backend = pytest.importorskip("hatchling.build")
pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
WITHOUT_LINUX = Path(__file__).parent / "without_linux"

TIMED = """# @package _global_
stages:
  float:   {kind: load_model, factory: my_net.Net}
  samples: {kind: load_data, model: float, factory: my_net.batches}
  timing:  {kind: latency, models: [float], data: samples, runs: 5}
"""
BATCHES = "\ndef batches():\n    return [torch.ones(2, 3, 8, 8)]\n"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the sdist, so it holds nothing that the sdist lacks."""
    folder = tmp_path_factory.mktemp("dist")
    with chdir(ROOT), tarfile.open(folder / backend.build_sdist(str(folder))) as sdist:
        sdist.extractall(folder / "source", filter="data")
    with chdir(next((folder / "source").iterdir())):
        return folder / backend.build_wheel(str(folder))


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    pytest.importorskip("pip")
    folder = tmp_path_factory.mktemp("installed") / "site-packages"
    install = ["-m", "pip", "install", "--no-deps", "--no-index", "--target"]
    subprocess.run([sys.executable, *install, folder, wheel], check=True, capture_output=True)
    return folder


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(ROOT / "scripts" / "users_folder", tmp_path / "work"))


@pytest.fixture
def quantscope(installed, folder):
    def run(*arguments, expect=0, also_on_path=()):
        done = subprocess.run(
            [installed / "bin" / "quantscope", *arguments],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (installed, *also_on_path)))},
            capture_output=True,
            encoding="utf-8",
            check=False,
        )
        said = done.stdout + done.stderr
        assert done.returncode == expect and "Traceback" not in said, said
        return said

    return run


def files_in(folder):
    found = (path for path in (ROOT / folder).rglob("*") if path.is_file())
    names = (path.relative_to(ROOT) for path in found)
    return {name.as_posix() for name in names if "__pycache__" not in name.parts}


def test_the_wheel_holds_the_package_with_its_configs_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}

    configs = {f"pipeline/{name}" for name in files_in("conf")}
    assert held == files_in("pipeline") | files_in("quantscope") | configs
    assert held >= {
        "pipeline/conf/experiment/qat_vs_float.yaml",
        "pipeline/report/templates/page/page.js",
        "pipeline/report/schemas/result.schema.json",
        "pipeline/examples/sentences.tsv",
        "pipeline/py.typed",
    }


def test_a_conf_folder_of_the_users_does_not_replace_the_built_in_one(quantscope, folder):
    (folder / "conf").mkdir()
    (folder / "conf" / "config.yaml").write_text("theirs: 1\n")

    said = quantscope("--help")

    assert "quantscope +experiment=" in said and "ptq_vs_float" in said


def test_the_users_modules_are_found_in_the_current_directory(quantscope):
    """A refusal lists every fault, and costs no import of torch."""
    mine = ("--config-dir", "configs", "+experiment=mine")

    said = quantscope(*mine, "stages.samples.factory=absent.x", expect=1)

    assert "no module 'absent'" in said and "no such file: best.pt" in said
    assert "no module 'my_net'" not in said


def test_the_package_is_imported_by_the_projects_name(installed, folder):
    code = "import quantscope.profiling; print(quantscope.__file__, quantscope.run)"
    environment = os.environ | {"PYTHONPATH": str(installed)}

    said = subprocess.check_output(
        [sys.executable, "-c", code], cwd=folder, env=environment, text=True
    )

    assert said.startswith(str(installed)) and (installed / "quantscope/py.typed").is_file()


def test_the_report_and_cache_commands(quantscope):
    assert "No reports" in quantscope("report", "list")
    assert "usage: quantscope cache" in quantscope("cache", "--help")
    assert "error: " in quantscope("report", "show", "nowhere", expect=1)


def test_python_dash_m_has_those_commands_too(folder):
    command = [sys.executable, "-m", "pipeline", "cache", "--help"]

    said = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout

    assert said.startswith("usage: python -m pipeline cache")


def test_a_timed_sweep_beside_a_namesake_and_without_what_only_linux_has(quantscope, folder):
    """The launcher, the job, its watchdog and the measuring process each import `pipeline`."""
    (folder / "pipeline.py").write_text("raise SystemExit('Traceback: the namesake ran')\n")
    (folder / "configs" / "experiment" / "timed.yaml").write_text(TIMED)
    with (folder / "my_net.py").open("a") as code:
        code.write(BATCHES)

    said = quantscope(
        *("-m", "--config-dir", "configs", "+experiment=timed", "hydra/launcher=submitit_local"),
        also_on_path=[WITHOUT_LINUX],
    )

    job = folder / "outputs" / "timed" / "v0001" / "jobs" / "0"
    stages = json.loads((job / "manifest.json").read_text())["stages"]
    (row,) = json.loads((job / "stages/timing/result.json").read_text())["tables"]["timings"]
    assert "pipeline.py cannot be imported" in said
    assert {stage["status"] for stage in stages.values()} == {"ok"}
    assert row["median_ms"] > 0
    assert stages["float"]["peak_bytes"] > 0 and "sampled" in stages["timing"]["memory_reason"]
    assert "<script" in (job / "index.html").read_text()
