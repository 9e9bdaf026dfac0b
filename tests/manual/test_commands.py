"""Every command of the manual is accepted, and those that need no experiment are run.

With QUANTSCOPE_RUN_MANUAL=1 the experiments are run too, each page's in order.
"""

import importlib
import os
import re
import shutil
import subprocess
import sys
import tomllib

import pytest

from pipeline.cli import main as cli
from pipeline.cli import run
from tests.manual import shell
from tests.manual.pages import PAGES, ROOT, page
from tests.manual.stand_ins import supply_reports

pytestmark = pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")

RUNS_EXPERIMENTS = os.environ.get("QUANTSCOPE_RUN_MANUAL") == "1"
GATE_FAILED = 3
TOOLS = {
    "pipeline.report": "pipeline.report.__main__",
    "pipeline.cache": "pipeline.cache.__main__",
    "pipeline.dag.reference": "pipeline.dag.reference",
}


@pytest.fixture
def accepted(readers_folder, monkeypatch):
    """Stops the command where its first stage would start. Slurm's is there to be found."""
    found, which = [], shutil.which
    monkeypatch.setattr(run, "run", lambda _, jobs, *__: found.extend(jobs) or 0)
    monkeypatch.setattr(shutil, "which", lambda name: name if name == "sbatch" else which(name))
    return found


def check(words):
    supply_reports(words)
    match words:
        case ["quantscope", "report" | "cache" as tool, *arguments]:
            check(["python", "-m", f"pipeline.{tool}", *arguments])
        case ["quantscope", *arguments] | [_, "-m", "pipeline", *arguments]:
            assert cli.main(arguments) == 0, words
            if RUNS_EXPERIMENTS and not re.search("launcher=cluster|slurm", " ".join(words)):
                run_experiment(arguments)
        case [_, "-m", tool, *arguments] if tool in TOOLS:
            status = importlib.import_module(TOOLS[tool]).main(arguments)
            may_regress = RUNS_EXPERIMENTS and arguments[0] == "diff"
            assert not status or (may_regress and status == GATE_FAILED), words
        case ["make", *arguments]:
            check_make(arguments)
        case ["pip", *arguments] | [_, "-m", "pip", *arguments]:
            check_extras(arguments)
        case ["python" | "python3", script, *_] if script.endswith(".py"):
            assert (ROOT / script).is_file(), words
        case ["source", script]:
            assert script.endswith("/bin/activate"), words
        case _:
            assert words[0] in ("git", "cd") or words[1:3] == ["-m", "venv"], words


def run_experiment(arguments):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-m", "pipeline", *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)

    has_gates = any(item.startswith(("limits", "fail_on")) for item in arguments)
    assert done.returncode in (0, GATE_FAILED * has_gates), (arguments, done.stdout, done.stderr)


def check_make(arguments):
    makefile = (ROOT / "Makefile").read_text(encoding="utf-8")
    settings = dict(item.split("=", 1) for item in arguments if "=" in item)
    for target in (item for item in arguments if "=" not in item):
        assert re.search(rf"^{target}:", makefile, re.M), f"make {target}"
    assert [name for name in settings if f"$({name})" not in makefile] == []
    if "EXPERIMENT" in settings:
        script = f"quantscope +experiment={settings['EXPERIMENT']} {settings.get('ARGS', '')}"
        check(*shell.commands(script))


def check_extras(arguments):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    asked = re.findall(r"(?:\.|quantscope|\.whl)\[(.*?)\]", " ".join(arguments))

    assert set(re.findall(r"[\w-]+", ",".join(asked))) <= set(project["optional-dependencies"])


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in PAGES if any(shell.scripts(name))])
def test_the_commands_of(name, accepted):
    found = [words for text in dict.fromkeys(shell.scripts(name)) for words in shell.commands(text)]

    assert found
    for words in found:
        check(words)
    wanted = [words for words in found if any(word.startswith("+experiment=") for word in words)]
    assert len(accepted) >= len(wanted)


def test_every_experiment_that_is_named_exists_and_each_is_in_the_manual():
    built_in = {file.stem for file in ROOT.glob("conf/experiment/*.yaml")}
    named = {name: set(re.findall(r"\+experiment=([a-z_]+)", page(name))) for name in PAGES}

    assert set().union(*named.values()) == built_in | {"mine"}


@pytest.mark.parametrize(
    "script",
    [
        "python -m pipeline +experiment=tune stages.tuned.min_sqnr=30",
        "python -m pipeline +experiment=compare models=[float.onnx, int8.onnx]",
        "python -m pipeline.report compare OLD NEW",
        "pyton -m pipeline +experiment=check",
        "make reports",
        "pip install '.[memory]'",
    ],
)
def test_a_wrong_command_is_noticed(script, accepted):
    with pytest.raises(AssertionError):
        check(*shell.commands(script))
