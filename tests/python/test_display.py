"""How results and reports show, and what the package `quantscope` gives."""

import json
import re
import subprocess
import sys

import pytest

import pipeline.profiling
import pipeline.runtimes
import quantscope
from pipeline.report.decisions.commands import as_call
from tests.manual.pages import ROOT

STORED = ROOT / "tests/report/stored/tiny/v0001"
MARKUP = "<script>alert(1)</script>"


@pytest.mark.parametrize(
    ("ours", "home"),
    [
        (quantscope, pipeline),
        (quantscope.profiling, pipeline.profiling),
        (quantscope.runtimes, pipeline.runtimes),
    ],
)
def test_quantscope_gives_what_pipeline_gives(ours, home):
    assert ours.__all__ == home.__all__ and set(home.__all__) <= set(dir(ours))
    assert all(getattr(ours, name) is getattr(home, name) for name in home.__all__)


def test_a_module_that_hides_the_package_is_named_and_not_run(tmp_path):
    (tmp_path / "pipeline.py").write_text("print('it ran')")
    code = f"import sys; sys.path.append({str(ROOT)!r}); import quantscope"

    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )

    assert f"{tmp_path / 'pipeline.py'} hides it" in done.stderr and not done.stdout


def test_a_large_result_shows_briefly_and_escaped():
    findings = [
        quantscope.Finding(code=f"c{n}", severity="info", layer=MARKUP, message=MARKUP)
        for n in range(6)
    ]
    findings.append(quantscope.Finding(code="worst", severity="error", message="", advice=MARKUP))
    rows = [{MARKUP: MARKUP, "sqnr_db": 12.34, "accuracy": 0.5}] * 5000
    result = quantscope.Result(
        kind=MARKUP, summary={MARKUP: MARKUP}, tables={MARKUP: rows, "no": []}, findings=findings
    )

    html = result._repr_html_()

    assert len(html) < 6000 and len(repr(result)) < 200 and "5000 rows" in html
    assert "<td>12.3</td><td>50.0%</td>" in html and html.index("worst") < html.index("c0")
    assert not re.search(r"<(script|style)|[\";]color:", html)


@pytest.mark.parametrize(
    ("command", "code"),
    [
        (
            "python -m pipeline -m +experiment=tune 'a=[1, 2]'",
            "quantscope.run('tune', '-m', 'a=[1, 2]')",
        ),
        ("quantscope +experiment=llm", "quantscope.run('llm')"),
        ("quantscope report diff a b", "!quantscope report diff a b"),
    ],
)
def test_the_next_step_is_code_for_a_cell(command, code):
    assert as_call(command) == code


def test_a_stored_report_opens_and_shows():
    manifest = json.loads((STORED / "manifest.json").read_text(encoding="utf-8"))

    report = quantscope.Report(str(STORED))

    assert report.path == STORED and list(report.results) == list(manifest["stages"])
    assert report.candidates and "\n" not in repr(report)
    for row in report.candidates:
        assert list(row) == ["model", "decision", "reason", "file"]
        assert f">{row['decision']}</b>" in report._repr_html_()
    assert all("<script" not in it._repr_html_() for it in (report, *report.results.values()))
