"""Reads the manual: its pages, their code blocks, links and anchors."""

import re
from collections import Counter
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = {file.stem: file for file in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}


def page(name):
    return PAGES[name].read_text(encoding="utf-8")


@cache
def tokens(name):
    """All of a page's, in order, with those inside paragraphs and table cells."""
    parsed = MarkdownIt().enable("table").parse(page(name))
    return [token for outer in parsed for token in (outer, *(outer.children or ()))]


def blocks(name, language):
    return [it.content for it in tokens(name) if it.type == "fence" and it.info == language]


def example(name, language, number=0):
    return blocks(name, language)[number]


def links(name):
    found = (token.attrs.get("href") or token.attrs.get("src") for token in tokens(name))
    return [link for link in found if link]


def anchors(name):
    """As GitHub makes them from the headings."""
    seen = Counter()
    for token, text in zip(tokens(name), tokens(name)[1:], strict=False):
        if token.type == "heading_open":
            words = "".join(child.content for child in text.children).lower()
            seen[re.sub(r"[^\w -]", "", words).replace(" ", "-")] += 1
    return {f"{slug}-{n}" if n else slug for slug, count in seen.items() for n in range(count)}
