"""Markdown is held against a CommonMark parser, and CSV is read back."""

import csv

import pytest
from markdown_it import MarkdownIt

from pipeline import Finding, Result
from pipeline.report.views.render import write_pages, write_tables
from pipeline.report.views.templating import _keys_as_code, markdown_text, markdown_with_code
from tests.report.made_up import in_memory, scores

PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])


@pytest.mark.parametrize(
    "text",
    [
        "<img src=x onerror=alert(1)> <https://x.test> &amp;",
        "[a](b) ![c](d) *e* **f** _g_ __h__ ~~i~~ `j` $k$ \\",
        "a | b",
        "layer_1.__call__",
        *("# a", "- a", "+ a", "---", "> a", "1. a", "2) a", "```"),
    ],
)
@pytest.mark.parametrize("place", ["{}", "- {}", "| {} |\n|---|"])
def test_a_text_reads_as_itself(text, place):
    tokens = PARSER.parse(place.format(markdown_text(text)))

    (inline,) = (token for token in tokens if token.type == "inline")
    assert [(child.type, child.content) for child in inline.children] == [("text", text)]


def test_a_comment_calls_nobody_and_links_nowhere():
    text = markdown_text("@all #12 https://x.test www.x.test\nnext")

    assert [it for it in ("@all", "#12", "https://", "www.", "\n") if it in text] == []


@pytest.mark.slow
def test_any_number_of_findings_fits_into_a_comment(tmp_path):
    findings = [
        Finding(code=f"mine{n}", severity="warning", message="<" * 3000, advice="*" * 3000)
        for n in range(300)
    ]
    results = {"scores": scores(), "mine": Result(kind="mine", findings=findings)}

    write_pages(in_memory(results, tmp_path))

    text = (tmp_path / "report.md").read_text()
    assert len(text) < 65_536
    assert "300 warnings to look at" in text
    assert f"and {300 - text.count('**warning')} more findings" in text


def test_a_spreadsheet_finds_no_formula_and_numbers_keep_their_sign(tmp_path):
    texts = ["=1+1", "+1", "-1+1", "@SUM(A1)", "  =1", "\t1", "\r1"]
    rows = [{"=name": text, "db": -3.5} for text in (*texts, "a=1")]

    write_tables(tmp_path, Result(kind="mine", tables={"rows": rows}))

    with (tmp_path / "rows.csv").open(newline="") as file:
        header, *lines = csv.reader(file)
    assert header == ["'=name", "db"]
    assert lines == [[f"'{text}", "-3.5"] for text in texts] + [["a=1", "-3.5"]]


def test_an_option_is_set_in_code_type_and_the_rest_stays_text():
    assert _keys_as_code("<b> `limits`") == "&lt;b&gt; <code>limits</code>"


@pytest.mark.parametrize("place", ["- {}", "| {} |\n|---|"])
def test_markdown_keeps_code_as_code_and_the_rest_as_text(place):
    text = markdown_with_code("Set `{match: 'a_*'}`, not *`b|c` <i> ` d")

    (inline,) = (token for token in PARSER.parse(place.format(text)) if token.type == "inline")
    assert [(child.type, child.content) for child in inline.children] == [
        ("text", "Set "),
        ("code_inline", "{match: 'a_*'}"),
        ("text", ", not *`b|c` <i> ` d"),
    ]
