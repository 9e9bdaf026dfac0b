"""The store and its views, on results written by hand."""

import csv
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from omegaconf import OmegaConf

from pipeline import Finding, InputError, Result
from pipeline.report.__main__ import main
from pipeline.report.index.page import write_index
from pipeline.report.store import files as store
from pipeline.report.store import versions
from pipeline.report.store.manifest import StageRecord
from pipeline.report.writing.writer import RunWriter

HOSTILE = '=1+1 <img src=x onerror="alert(1)"></script> | [red]*x* \x1b[2J'


def score(model, accuracy, sqnr_db, size_bytes):
    shared = {"reference": "float", "device": "cpu", "samples": 200, "agreement": 1.0}
    state = "ok" if sqnr_db else "identical"
    return {
        "model": model,
        "accuracy": accuracy,
        "sqnr_db": sqnr_db,
        "size_bytes": size_bytes,
        "state": state,
        **shared,
    }


def timing(model, median_ms, speedup=None):
    shared = {"simulated": False, "batch_size": 8, "device": "cpu", "threads": 2}
    return {
        "model": model,
        "median_ms": median_ms,
        "speedup": speedup,
        "speedup_low": speedup and 0.95 * speedup,
        "speedup_high": speedup and 1.05 * speedup,
        "reference": "float_onnx",
        **shared,
    }


def results(layer="conv1", severity=None):
    row = {
        "model": "onnx",
        "reference": "float",
        "layer": layer,
        "covers": [layer],
        "call": 0,
        "output": "",
    }
    row |= {"sqnr_db": 31.25, "local_sqnr_db": float("inf"), "fine": True}
    finding = Finding(
        code="divergence",
        severity=severity or "info",
        model="onnx",
        layer=layer,
        message=f"{layer} departs",
    )
    return {
        "scores": Result(
            kind="evaluate",
            tables={"scores": [score("float", 0.985, None, 4e6), score("onnx", 0.97, 27.04, 1e6)]},
        ),
        "timing": Result(
            kind="latency",
            tables={"timings": [timing("float_onnx", 4.0), timing("onnx", 2.0, 2.0)]},
        ),
        "drift": Result(
            kind="featuremap_similarity",
            summary={"against": "first"},
            tables={"layers": [row]},
            findings=[finding],
        ),
    }


def write(folder, finish=True, config=None, overrides=(), **options):
    writer = RunWriter(folder, "mine", config or {}, list(overrides))
    for stage_id, result in results(**options).items():
        writer.add_result(stage_id, result, {})
        writer.add_stage(stage_id, StageRecord(kind=result.kind, status="ok"))
    if finish:
        writer.finish("never")
    return folder


@pytest.fixture
def folder(tmp_path):
    return versions.claim_version(tmp_path, "mine")


def test_runs_that_start_at_once_get_versions_of_their_own(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        folders = list(pool.map(lambda _: versions.claim_version(tmp_path, "mine"), range(8)))

    assert sorted(folder.name for folder in folders) == [f"v000{number}" for number in range(1, 9)]


def test_a_gap_in_the_versions_is_not_filled(tmp_path):
    (tmp_path / "mine" / "v0007").mkdir(parents=True)

    assert versions.claim_version(tmp_path, "mine").name == "v0008"


def test_an_output_root_that_cannot_be_written_is_refused(tmp_path):
    (tmp_path / "file").touch()

    with pytest.raises(InputError, match="cannot write reports"):
        versions.claim_version(tmp_path / "file", "mine")


def test_the_stored_files(folder):
    write(folder)

    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    result = json.loads((folder / "stages/drift/result.json").read_text(), parse_constant=refuse)
    manifest = json.loads((folder / "manifest.json").read_text())
    with (folder / "stages/drift/layers.csv").open(newline="") as file:
        (line,) = csv.DictReader(file)
    assert {"schema", "kind", "summary", "tables", "findings"} <= set(result)
    assert result["tables"]["layers"][0]["local_sqnr_db"] is None
    assert {"schema", "name", "status", "stages", "environment", "inputs"} <= set(manifest)
    released = {"kind": "featuremap_similarity", "status": "ok", "reason": None, "seconds": 0}
    unknown = ("started", "ended", "alone", "peak_bytes", "rise_bytes", "memory_reason", "profiler")
    unknown += ("cache_key", "cache_reason")
    assert manifest["stages"]["drift"] == {
        **released,
        **dict.fromkeys(unknown),
        "waited_seconds": 0,
    }
    assert [line[key] for key in ("sqnr_db", "local_sqnr_db", "covers", "fine")] == [
        "31.25",
        "",
        '["conv1"]',
        "true",
    ]


@pytest.mark.parametrize(
    ("severity", "title"),
    [
        ("info", "No quantized model was found"),
        ("warning", "1 warning to look at"),
        ("error", "1 error to look at"),
    ],
)
def test_every_view_leads_with_the_same_verdict(severity, title, folder, capsys):
    write(folder, severity=severity)
    main(["show", str(folder)])

    figures = ("97.0%", "-1.5 points", "27.0 dB", "1 MB", "4 MB", "2.00×")
    for text in (
        (folder / "index.html").read_text(),
        (folder / "report.md").read_text(),
        capsys.readouterr().out,
    ):
        top = " ".join(text.partition("Models")[0].split())
        assert title in top
        assert [figure for figure in figures if figure not in top] == []


def test_a_layers_name_stays_text_in_every_view(folder, capsys):
    write(folder, layer=HOSTILE, severity="warning")
    main(["show", str(folder)])

    screen = capsys.readouterr().out
    assert "<img src=x" not in (folder / "index.html").read_text()
    assert r"\<img src=x" in (folder / "report.md").read_text()
    assert r"\| \[red\]\*x\*" in (folder / "report.md").read_text()
    assert "'=1+1" in (folder / "stages/drift/layers.csv").read_text()
    assert "[red]" in screen
    assert "\x1b" not in screen


def test_a_literal_dollar_brace_survives_the_saved_config(folder):
    config = {"path": "a${b}", "list": ["c\\${d}"], "number": "1e3"}

    saved = OmegaConf.load(write(folder, config=config) / "config.yaml")

    assert OmegaConf.to_container(saved, resolve=True) == config


def test_a_run_whose_process_is_gone_shows_as_interrupted(folder, capsys):
    write(folder, finish=False)
    assert store.read_manifest(folder).status == "running"
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["process"].update(pid=os.getpid(), started=1.0)  # its id has gone to another process
    (folder / "manifest.json").write_text(json.dumps(manifest))

    main(["show", str(folder)])

    assert "the run is interrupted" in capsys.readouterr().out


def test_render_rebuilds_the_views_from_the_json(folder):
    files = [
        write(folder) / name for name in ("index.html", "report.md", "stages/drift/layers.csv")
    ]
    before = [file.read_bytes() for file in files]
    for file in files:
        file.unlink()

    assert main(["render", str(folder)]) == 0
    assert [file.read_bytes() for file in files] == before


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "is not a report"),
        ("{", "cannot read"),
        ('{"schema": 99}', "Upgrade"),
        ('{"schema": 1}', "damaged"),
    ],
)
def test_a_report_that_cannot_be_read_is_refused_and_still_listed(
    content, cause, folder, tmp_path, capsys
):
    if content:
        (folder / "manifest.json").write_text(content)
    write(versions.claim_version(tmp_path, "mine"))

    assert main(["show", str(folder)]) == 1
    assert cause in capsys.readouterr().err
    assert main(["list", str(tmp_path)]) == 0
    assert re.search(
        r"mine/v0001 +unreadable.*mine/v0002 .* ok", capsys.readouterr().out, re.DOTALL
    )
    write_index(tmp_path)
    assert 'href="mine/v0002/index.html"' in (tmp_path / "index.html").read_text()


def test_the_last_screen_gives_up_details_to_keep_to_thirty_lines(folder, capsys):
    writer = RunWriter(folder, "mine", {}, [])
    findings = [
        Finding(code=f"own{n}", severity="warning", message="long " * 80, advice="Mend it.")
        for n in range(6)
    ]
    for stage, result in (results() | {"own": Result(kind="own", findings=findings)}).items():
        writer.add_result(stage, result, {})
        writer.add_stage(stage, StageRecord(kind=result.kind, status="ok"))
    writer.finish("never")

    main(["show", str(folder)])

    screen = capsys.readouterr().out
    assert len(screen.splitlines()) <= 30
    assert all(finding.code in screen for finding in findings)
