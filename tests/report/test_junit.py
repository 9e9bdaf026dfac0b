"""A report as JUnit XML."""

from xml.etree import ElementTree

import pytest

from pipeline.cli.main import main as run_command
from pipeline.core.results import Gate
from pipeline.report.__main__ import main
from pipeline.report.store.manifest import StageRecord
from tests.report.made_up import HOSTILE, write, write_sweep

GATES = [
    Gate(name="min_sqnr_db", passed=False, message="too low"),
    Gate(name="min_speedup", passed=True, message="fast enough"),
]


@pytest.fixture
def xml(capsys):
    def xml(folder):
        assert main(["junit", str(folder)]) == 0
        return ElementTree.fromstring(capsys.readouterr().out.encode("ascii"))

    return xml


def faults(root):
    return {
        f"{case.get('classname')}.{case.get('name')}": (child.tag, child.get("message"))
        for case in root.iter("testcase")
        for child in case
        if child.tag != "system-out"
    }


def test_a_case_for_each_stage_and_gate(tmp_path, xml):
    stages = {
        "onnx": StageRecord(kind="export_onnx", status="cached", seconds=0.25),
        "blame": StageRecord(kind="sensitivity", status="failed", reason="broke", seconds=1.5),
        "gpu": StageRecord(kind="latency", status="skipped", reason="no cuda"),
    }

    root = xml(write(tmp_path, manifest={"status": "failed", "stages": stages, "gates": GATES}))

    totals = {"tests": "10", "failures": "1", "errors": "1", "skipped": "1", "time": "1.750"}
    assert totals.items() <= root.attrib.items() and totals.items() <= root[0].attrib.items()
    assert faults(root) == {
        "mine.stages.blame": ("error", "broke"),
        "mine.stages.gpu": ("skipped", "no cuda"),
        "mine.gates.min_sqnr_db": ("failure", "too low"),
    }


def test_an_interrupted_run_is_not_green(tmp_path, xml):
    root = xml(write(tmp_path, manifest={"status": "interrupted", "stages_left": {"a": "fuse"}}))

    assert (root.get("errors"), root.get("skipped")) == ("1", "1")


def test_the_failed_gate_of_an_earlier_release(tmp_path, xml):
    root = xml(write(tmp_path, manifest={"failed_gates": ["fail_on=warning: slower"]}))

    assert faults(root) == {"mine.gates.fail_on": ("failure", "fail_on=warning: slower")}


def test_a_sweep_has_a_suite_for_each_job(tmp_path, xml):
    jobs = {"seed=0": {}, "seed=1": {"manifest": {"gates": GATES}}}

    root = xml(write_sweep(tmp_path, jobs, failed_gates=["job 1: min_sqnr_db=40"]))

    assert [suite.get("tests") for suite in root] == ["2", "6", "8"]
    assert faults(root) == {"mine.job1.gates.min_sqnr_db": ("failure", "too low")}


def test_any_text_gives_valid_xml(tmp_path, xml):
    reason = f"{HOSTILE} ]]> & × \ud800 \uffff\nnext"
    stages = {"own": StageRecord.model_construct(kind="own", status="failed", reason=reason)}

    root = xml(write(tmp_path, manifest={"status": "failed", "stages": stages}))

    expected = '=1+1 <img src=x onerror="alert(1)"> | [red]*x* ?[2J? ]]> & × ? ?\nnext'
    assert faults(root) == {"mine.stages.own": ("error", expected)}


def test_it_can_be_written_to_a_file(tmp_path, capsys):
    folder, file = write(tmp_path / "v0001"), tmp_path / "new" / "junit.xml"

    assert main(["junit", str(folder), "-o", str(file)]) == 0
    assert ElementTree.parse(file).getroot().get("tests") == "6"
    assert main(["junit", str(folder), "-o", str(file.parent)]) == 1
    assert "is a folder" in capsys.readouterr().err


def test_a_refused_run_does_not_leave_the_last_green_file(tmp_path):
    file = tmp_path / "junit.xml"
    file.write_text('<testsuites errors="0"/>')

    assert run_command(["+experiment=nowhere", f"junit='{file}'"]) == 1

    root = ElementTree.parse(file).getroot()
    assert root.get("errors") == "1" and "nowhere" in root.find(".//error").get("message")
