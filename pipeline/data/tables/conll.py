"""Reads CoNLL text: a word and its tags on each line, and a blank line after each sentence."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from pipeline.core.errors import InputError
from pipeline.data.options import CONLL_SUFFIXES
from pipeline.data.tables.table import Row

_ENDS_IN_TAG = re.compile(r"\S[ \t]+(O|[BIESLU]-\S+)\s*$")
_LINES_SURVEYED = 2000
_MOST_WORDS = 2000
_TAGGED_SHARE = 0.9


def is_conll(lines: Sequence[str], path: Path) -> bool:
    """Whether the file is CoNLL, by its suffix or by lines that end in tags such as O and B-PER."""
    filled = [it for it in lines[:_LINES_SURVEYED] if it.strip() and not _is_comment(it)]
    tags = [found[1] for it in filled if (found := _ENDS_IN_TAG.search(it))]
    is_tagged = "O" in tags and len(tags) >= _TAGGED_SHARE * len(filled)
    return is_tagged or path.suffix.lower() in CONLL_SUFFIXES


def conll_rows(lines: Sequence[str], path: Path) -> Iterator[Row]:
    """A row for each sentence.

    The words are `tokens`, the last column is `ner_tags`, and the other columns are named by
    position.
    """
    width = 0
    names: list[str] = []
    for is_blank, group in itertools.groupby(enumerate(lines, 1), lambda it: not it[1].strip()):
        rows = [] if is_blank else [(n, _cells(it)) for n, it in group if not _is_comment(it)]
        for number, cells in rows:
            if len(cells) != (width := width or len(cells)):
                raise InputError(
                    f"{path}, line {number} has {len(cells)} column(s), and the first has {width}. "
                    "Each line must hold one word and its tags."
                )
        if len(rows) > _MOST_WORDS:
            raise InputError(
                f"{path}, line {rows[0][0]}: a sentence has {len(rows):,} words. Put a blank line "
                "after each sentence."
            )
        if rows and not names:
            names = [*map(str, range(max(width - 1, 1))), "ner_tags"]
            is_numbered = width > 2 and all(cells[0].isdecimal() for _, cells in rows)
            names[is_numbered] = "tokens"
        if rows:
            columns = map(list, zip(*(cells for _, cells in rows), strict=True))
            yield f"line {rows[0][0]}", dict(zip(names, columns, strict=False))


def _cells(line: str) -> list[str]:
    return re.split(r"\t+" if "\t" in line.strip() else " +", line.strip(" \t\n"))


def _is_comment(line: str) -> bool:
    """Whether a line is a comment. A plain # at the start is not enough, since it can be a word."""
    return line.startswith("-DOCSTART-") or bool(re.match(r"# ?[\w.]+ ?=|# id\b", line))
