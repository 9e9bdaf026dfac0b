"""Renders the templates, with every value escaped for HTML or for Markdown."""

from __future__ import annotations

import re
from functools import cache
from itertools import groupby
from typing import Any

import jinja2
from markupsafe import Markup, escape

from pipeline.core.results import Span
from pipeline.report import formats
from pipeline.report.views import column_help

_MARKDOWN_SYNTAX = re.compile(
    r"""[\\`*\[\]<>|&~$]
    | (?<![^\W_])_ | _(?![^\W_])    # inside a word it is no markup, and names are full of them
    | :(?=//) | (?<=www)\.          # what makes a link of an address
    | ^[#+=-](?=[\s#=-]|$)          # what makes a heading, a list or a rule of a line
    """,
    re.VERBOSE,
)
_KEY = re.compile(r"(?<![^\s(])`([a-z_][\w.]*)`(?!\w)")  # an option or a table, in a finding
_LIST_NUMBER = re.compile(r"^(\d+)([.)](?:\s|$))")
# A forge looks for people and issues after it has undone the escapes.
_MENTION, _WORD_JOINER = re.compile(r"@(?=\w)|#(?=\d)"), "\u2060"


def render(template: str, fields: dict[str, Any]) -> str:
    return _templates().get_template(template).render(fields)


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("pipeline.report"),
        autoescape=jinja2.select_autoescape(["html"]),
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.globals.update(
        cell=formats.cell,
        column_meanings=column_help.column_meanings,
        heading_meanings=column_help.heading_meanings,
    )
    templates.filters["md"] = markdown_text
    templates.filters["md_lines"] = _markdown_lines
    templates.filters["keys_as_code"] = _keys_as_code
    return templates


def _keys_as_code(text: str) -> Markup:
    return Markup(_KEY.sub(r"<code>\1</code>", str(escape(text))))


def _markdown_lines(lines: list[list[Span]], longest: int) -> str:
    """For one cell of a table. Marked words are bold, by tags that hold inside a word too."""
    pieces: list[str] = []
    for line in lines:
        pieces += ["<br>"] * bool(pieces)
        for is_marked, spans in groupby(line, lambda it: it.marked):
            whole = "".join(it.text for it in spans)
            text, longest = markdown_text(whole, max(longest, 1)), longest - len(whole)
            text = f"<b>{text}</b>" if is_marked else text
            pieces.append(" " * whole[:1].isspace() + text + " " * whole[-1:].isspace())
            if longest < 0:
                return "".join(pieces)
    return "".join(pieces)


def markdown_text(value: Any, longest: int | None = None) -> str:
    text = formats.printable(str(value)).strip()
    if longest is not None and len(text) > longest:
        text = f"{text[: longest - 1]}…"
    text = _LIST_NUMBER.sub(r"\1\\\2", _MARKDOWN_SYNTAX.sub(lambda match: "\\" + match[0], text))
    return _MENTION.sub(lambda match: match[0] + _WORD_JOINER, text)
