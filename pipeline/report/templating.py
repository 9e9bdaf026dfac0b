"""Renders the templates, with every value escaped for HTML or for Markdown."""

from __future__ import annotations

import re
from functools import cache
from typing import Any

import jinja2

from pipeline.report import formats

# An underscore inside a word is no markup, and layer names are full of them.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|&~$@]|(?<![^\W_])_|_(?![^\W_])")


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
    templates.globals.update(cell=formats.cell, column_help=formats.COLUMN_HELP)
    templates.filters["md"] = markdown_text
    return templates


def markdown_text(value: Any) -> str:
    return _MARKDOWN_SYNTAX.sub(lambda match: "\\" + match[0], formats.printable(str(value)))
