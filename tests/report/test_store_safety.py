"""Names, links, version numbers and files that cannot be written."""

import errno
import json
import shutil
from pathlib import Path

import pytest
import torch

from pipeline import InputError, Result
from pipeline.core.native_writes import unfailing_file
from pipeline.report.__main__ import main
from pipeline.report.store import files as store
from pipeline.report.store import names, versions
from pipeline.report.store.manifest import StageRecord
from pipeline.report.writing.writer import RunWriter


@pytest.fixture
def report(tmp_path):
    writer = RunWriter(versions.claim_version(tmp_path / "outputs", "mine"), "mine", {}, [])
    writer.add_result("work", Result(kind="work", tables={"rows": [{"x": 1}]}), {})
    writer.add_stage("work", StageRecord(kind="work", status="cached"))
    writer.finish("never")
    return writer.folder


def test_a_cached_stage_counts_as_finished(report):
    stored = store.read_report(report)
    assert (stored.manifest.status, list(stored.results)) == ("ok", ["work"])

    (report / "stages/work/result.json").unlink()
    with pytest.raises(InputError, match="cannot read"):
        store.read_report(report)


def test_the_number_of_a_deleted_version_is_not_given_again(report):
    shutil.rmtree(report.parent)

    assert versions.claim_version(report.parents[1], "mine").name == "v0002"


@pytest.mark.parametrize("name", ["../up", "a/b", "..", ".versions", "index.html", "語" * 100])
def test_a_bad_name_claims_nothing(name, tmp_path):
    with pytest.raises(InputError, match="cannot name a folder"):
        versions.claim_version(tmp_path / "outputs", name)
    assert [*tmp_path.iterdir()] == []


def test_ids_that_differ_in_case_are_refused_where_the_disk_ignores_it(tmp_path, monkeypatch):
    monkeypatch.setattr(names, "_ignores_case", lambda folder: True)

    with pytest.raises(InputError, match="would share a file"):
        versions.claim_version(tmp_path, "mine", [["net", "Net"]])


@pytest.mark.parametrize("way", ["stage", "table", "link"])
def test_render_writes_nothing_outside_the_report(way, report, tmp_path, capsys):
    outside = tmp_path / "outside"
    outside.mkdir()
    shutil.copy(report / "stages/work/result.json", outside)
    if way == "link":
        shutil.rmtree(report / "stages/work")
        (report / "stages/work").symlink_to(outside)
    else:
        file, key, old, new = {
            "stage": ("manifest.json", "stages", "work", "../../../../outside"),
            "table": ("stages/work/result.json", "tables", "rows", str(outside / "rows")),
        }[way]
        stored = json.loads((report / file).read_text())
        stored[key] = {new: stored[key][old]}
        (report / file).write_text(json.dumps(stored))

    assert main(["render", str(report)]) == 1
    assert ("a link" if way == "link" else "cannot name a file") in capsys.readouterr().err
    assert [path.name for path in outside.iterdir()] == ["result.json"]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_saving_a_graph_on_a_full_disk_raises(tmp_path):
    program = torch.export.export(torch.nn.Linear(2, 2), (torch.ones(1, 2),))
    with unfailing_file(tmp_path / "model.pt2") as file:
        torch.export.save(program, file)
    assert list(torch.export.load(tmp_path / "model.pt2").state_dict) == ["weight", "bias"]

    with pytest.raises(OSError) as caught, unfailing_file(Path("/dev/full")) as file:
        torch.export.save(program, file)
    assert caught.value.errno == errno.ENOSPC
