"""Rows with named cells, from a file of any format or from Python."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pipeline.core.errors import InputError, clipped, did_you_mean
from pipeline.data.numbers import MISSING, NUMBER

# Columns that hold the text when `text` does not say.
USUAL_COLUMNS = (
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("question", "context"),
    ("sentencea", "sentenceb"),
    ("text1", "text2"),
    ("texta", "textb"),
    ("query", "passage"),
    ("query", "document"),
    *((name,) for name in ("text", "sentence", "review", "content", "prompt")),
)

_ROWS_THAT_SHOW_THE_COLUMNS = 20

Row = tuple[str, Mapping[str, Any]]  # where it stands, such as "line 3", and its cells


@dataclass
class Table:
    name: str
    rows: Iterator[Row]
    notes: list[str] = field(default_factory=list)  # may grow while the rows are read
    has_end: bool = False  # false for a stream, which may be endless
    label: str | None = None  # the column of labels, where the format says
    # The class names that the numbers in a column stand for, if the file gives them.
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def __iter__(self) -> Iterator[Row]:
        return itertools.chain(self.head, self.rows)

    @cached_property
    def head(self) -> list[Row]:
        rows = list(itertools.islice(self.rows, _ROWS_THAT_SHOW_THE_COLUMNS))
        if not rows:
            raise InputError(f"{self.name} holds no samples")
        return rows

    @cached_property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(key for _, cells in self.head for key in cells))

    @property
    def shown_columns(self) -> list[str]:
        """The column names for messages. They are shortened, since they may really be a sample."""
        return list(map(clipped, self.columns))

    def find(self, wanted: str | int) -> str | None:
        """A column by its name, or else by its position."""
        matches = [name for name in self.columns if name == str(wanted)]
        if not matches and isinstance(wanted, int):
            return (
                self.columns[wanted] if -len(self.columns) <= wanted < len(self.columns) else None
            )
        matches = matches or [name for name in self.columns if folded(name) == folded(wanted)]
        return matches[0] if len(matches) == 1 else None

    def column(self, wanted: str | int) -> str:
        if (name := self.find(wanted)) is None:
            hint = did_you_mean(str(wanted), self.shown_columns)
            raise InputError(f"{self.name} has no column '{wanted}'. {hint}")
        return name

    def filled(self, column: str) -> list[Any]:
        """The cells of the column's first rows that are not empty."""
        cells = (row.get(column) for _, row in self.head)
        return [cell for cell in cells if as_text(cell).casefold() not in MISSING]

    def holds_words(self, column: str) -> bool:
        cells = self.filled(column)
        words = sum(isinstance(cell, str) and not NUMBER.fullmatch(cell.strip()) for cell in cells)
        return words > 0 and 2 * words >= len(cells)


def folded(name: object) -> str:
    """A column's name in the form that is compared: lower case, without spaces or separators."""
    return re.sub(r"[\s_\-\u200b]+", "", str(name)).casefold()


def cell_of(cells: Mapping[str, Any], column: str, where: str) -> Any:
    if column not in cells:
        raise InputError(f"{where} has no '{column}'. {did_you_mean(column, map(clipped, cells))}")
    return cells[column]


def as_text(cell: Any) -> str:
    is_missing = cell is None or cell != cell
    return "" if is_missing else str(cell).strip()


def label_of(cells: Mapping[str, Any], column: str, where: str) -> Any:
    """A row's label. It may be absent, but a differently spelt key is refused as a typo."""
    if column not in cells and folded(column) in map(folded, cells):
        cell_of(cells, column, where)
    return cells.get(column)
