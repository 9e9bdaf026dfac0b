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
    | (?<![^\W_])_ | _(?![^\W_])    # an underscore inside a word is not markup
    | :(?=//) | (?<=www)\.          # these would turn a URL into a link
    | ^[#+=-](?=[\s#=-]|$)          # these would start a heading, a list or a rule
    """,
    re.VERBOSE,
)
# An option or a command in backticks. A `|` would end a Markdown table's cell, even inside code.
_CODE = re.compile(r"(?<![^\s(])`([^`|\s](?:[^`|\n]*[^`|\s])?)`(?![\w`])")
_LIST_NUMBER = re.compile(r"^(\d+)([.)](?:\s|$))")
# GitHub links @names and #numbers even when escaped, so an invisible character splits them.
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
    templates.filters["md_code"] = markdown_with_code
    templates.filters["md_lines"] = _markdown_lines
    templates.filters["keys_as_code"] = _keys_as_code
    return templates


def split_at_code(text: str) -> list[str]:
    """Split a message into pieces that are alternately prose and code, starting with prose."""
    return _CODE.split(text)


def _keys_as_code(text: str) -> Markup:
    return Markup(_CODE.sub(r"<code>\1</code>", str(escape(text))))


def _markdown_lines(lines: list[list[Span]], longest: int) -> str:
    """Fill one table cell. Marked text is bold by HTML tags, which also work inside a word."""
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
    """Escape a value so that Markdown shows it as written, cut to `longest` characters."""
    return _escaped(_shortened(value, longest))


def markdown_with_code(value: Any, longest: int | None = None) -> str:
    """Escape a message like `markdown_text`, but keep what it has in backticks as code."""
    pieces = enumerate(split_at_code(_shortened(value, longest)))
    return "".join(f"`{text}`" if at % 2 else _escaped(text) for at, text in pieces)


def _shortened(value: Any, longest: int | None) -> str:
    text = formats.printable(str(value)).strip()
    return f"{text[: longest - 1]}…" if longest is not None and len(text) > longest else text


def _escaped(text: str) -> str:
    text = _LIST_NUMBER.sub(r"\1\\\2", _MARKDOWN_SYNTAX.sub(lambda match: "\\" + match[0], text))
    return _MENTION.sub(lambda match: match[0] + _WORD_JOINER, text)
