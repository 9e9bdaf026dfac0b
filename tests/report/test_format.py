"""The published format, and the stored report that every release must open.

`stored/tiny/v0001` was written by quantscope 0.1.0, and is never edited or made again.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from importlib import resources
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import pytest
import yaml

from pipeline.core.results import Finding, Measurement, Result
from pipeline.dag.check import check
from pipeline.dag.runner import run_experiment
from pipeline.dag.settings import Settings
from pipeline.report.__main__ import main
from pipeline.report.store import files as store
from pipeline.report.store import schema, versions
from pipeline.report.store.manifest import Manifest, StageRecord
from tests.report.made_up import FORMAT_1, STORED, edit, write_sweep

ROOT = Path(__file__).parents[2]


def published(name):
    file = resources.files("pipeline.report") / "schemas" / f"{name}.schema.json"
    return file.read_text(encoding="utf-8")


def faults(name, content):
    validator = jsonschema.Draft202012Validator(json.loads(published(name)))
    return [error.json_path for error in validator.iter_errors(content)]


def faults_under(folder):
    files = [file for name in schema.FILES for file in folder.rglob(f"{name}.json")]
    return len(files), [
        it for file in files for it in faults(file.stem, json.loads(file.read_text()))
    ]


@pytest.fixture
def root(tmp_path):
    return Path(shutil.copytree(STORED, tmp_path / "outputs"))


@pytest.fixture
def said(capsys):
    def said(*arguments, status=0):
        assert main([str(argument) for argument in arguments]) == status
        captured = capsys.readouterr()
        return " ".join((captured.err if status == 1 else captured.out).split())

    return said


@pytest.mark.parametrize("name", schema.FILES)
def test_the_published_schema_is_current(name):
    remedy = f"python -m pipeline.report schema {name} > pipeline/report/schemas/{name}.schema.json"

    assert json.loads(published(name)) == json.loads(schema.schema_text(name)), remedy
    jsonschema.Draft202012Validator.check_schema(json.loads(published(name)))


def test_the_stored_report_validates():
    assert faults_under(FORMAT_1) == (26, [])


def test_a_report_of_this_release_validates(tmp_path):
    stages = {
        "net": {"kind": "load_model", "factory": "torch.nn.ReLU"},
        "x": {
            "kind": "load_data",
            "factory": "pipeline.data.random_input.random_input",
            "shape": [3],
        },
        "scores": {"kind": "evaluate", "models": ["net"], "data": "x"},
    }
    config = {"name": "mine", "stages": stages, "limits": {"min_speedup": 1}, "cache": False}

    manifest = run_experiment(check(config), versions.claim_version(tmp_path, "mine"), [])
    write_sweep(tmp_path / "sweep", {"seed=0": {}})

    assert (manifest.status, len(manifest.failed_gates)) == ("ok", 1)
    assert faults_under(tmp_path) == (4 + 8, [])
    described = json.loads(published("manifest"))["properties"]["environment"]["properties"]
    assert {*manifest.environment, "variables"} == set(described)


@pytest.mark.parametrize(
    ("file", "change", "place"),
    [
        ("manifest.json", {"schema": 2}, "$.schema"),
        ("manifest.json", {"status": "done"}, "$.status"),
        ("manifest.json", {"stages": {"a": {"status": "ok"}}}, "$.stages.a"),
        ("manifest.json", {"environment": {"cpus": "two"}}, "$.environment.cpus"),
        ("stages/scores/result.json", {"tables": {"scores": [1]}}, "$.tables.scores[0]"),
        (
            "stages/scores/result.json",
            {"findings": [{"code": "a", "message": "b"}]},
            "$.findings[0]",
        ),
    ],
)
def test_the_schema_refuses_what_is_wrong(file, change, place):
    content = json.loads((FORMAT_1 / file).read_text())

    assert faults(Path(file).stem, content | change) == [place]


def test_the_stored_report_is_read_whole():
    report = store.read_report(FORMAT_1)

    assert len(report.results) == 25
    assert len({result.kind for result in report.results.values()}) == 22
    for stage, result in report.results.items():
        stored = json.loads((FORMAT_1 / "stages" / stage / "result.json").read_text())
        read = result.model_dump()
        for old, new in zip(stored.pop("findings"), read["findings"], strict=True):
            assert old.items() <= new.items()
        assert stored.items() <= (read | {"schema": 1}).items()
    assert (
        Settings.model_validate(yaml.safe_load((FORMAT_1 / "config.yaml").read_text())).threads == 1
    )


def test_list_show_and_junit_open_it(said):
    listed, shown = said("list", STORED), said("show", FORMAT_1)

    assert re.search(r"tiny/v0001 \S+ \S+ ok onnx 95.5% 44.7 dB 0.52×\* 1.13 kB 2 ", listed)
    assert all(figure in shown for figure in ("95.5%", "44.7", "0.52×", "1.13 kB", "cpu_fallback"))
    assert ElementTree.fromstring(said("junit", FORMAT_1)).get("tests") == "25"
    assert sorted(path.name for path in STORED.iterdir()) == ["tiny"]  # reading writes nothing


def test_render_and_the_index_open_it(root, said):
    folder = root / "tiny/v0001"

    said("render", folder), said("render", root)

    for page in (folder / "index.html", folder / "report.md", root / "index.html"):
        text = page.read_text(encoding="utf-8")
        assert all(figure in text for figure in ("95.5%", "44.7", "0.52×", "1.13 kB")), page
    assert "44.67742072950409" in (folder / "stages/scores/scores.csv").read_text()
    assert 'href="tiny/v0001/index.html"' in (root / "index.html").read_text(encoding="utf-8")


def test_diff_opens_it(root, said):
    new = root / "tiny/v0001"
    assert "tiny v0001: No regression onnx now has 95.5% accuracy" in said("diff", FORMAT_1, new)
    assert "tuned speed-up" in said("diff", FORMAT_1, new, "--all")

    edit(new / "stages/scores/result.json", lambda it: it["tables"]["scores"][3].update(sqnr_db=40))

    assert "onnx SQNR 44.7 dB 40.0 dB -4.7 dB REGRESSION" in said("diff", FORMAT_1, new, status=3)


@pytest.mark.parametrize("file", ["manifest.json", "stages/scores/result.json"])
def test_every_command_refuses_a_newer_format(file, root, said):
    newer = root / "tiny/v0001"
    edit(newer / file, lambda it: it.update(schema=2, status=["unheard of"]))
    words = f"{Path(file).name} has format 2, and this quantscope reads up to 1. Upgrade it."

    for arguments in (["show"], ["render"], ["junit"], ["diff", FORMAT_1]):
        assert words in said(*arguments, newer, status=1)
    assert words in said("diff", newer, FORMAT_1, status=1)
    assert words in said("list", root)
    said("render", root)
    assert words in (root / "index.html").read_text(encoding="utf-8")
    assert not (newer / "index.html").exists()


def test_diff_loads_no_torch():
    code = (
        "import sys; from pipeline.report.__main__ import main; "
        "sys.exit(main(sys.argv[1:]) or 9 * bool({'torch', 'onnxruntime'} & {*sys.modules}))"
    )
    command = [sys.executable, "-c", code, "diff", FORMAT_1, FORMAT_1, "--markdown", "--all"]
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}

    done = subprocess.run(command, cwd=ROOT, env=ascii_only, capture_output=True, check=False)

    assert (done.returncode, done.stderr) == (0, b"")


def test_every_field_is_documented():
    manual = (
        (ROOT / "docs/reference.md").read_text(encoding="utf-8").partition("## Report format")[2]
    )
    described = json.loads(published("manifest"))["properties"]
    fields = [*Manifest.model_fields, *StageRecord.model_fields, *Result.model_fields]
    fields += [*Measurement.model_fields, *Finding.model_fields]
    fields += described["environment"]["properties"]
    fields += described["inputs"]["additionalProperties"]["properties"]

    assert [name for name in fields if f"`{name}`" not in manual] == []
