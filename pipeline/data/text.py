"""Samples of text: rows of a table, tokenized as they are read."""

from __future__ import annotations

import hashlib
import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from pipeline.data.batch import Sample, Source
from pipeline.data.classes import NO_LABEL, NUMBER, label_values
from pipeline.data.reading import Reading
from pipeline.data.spool import Spool
from pipeline.data.tokenizing import Tokenizing
from pipeline.errors import InputError, did_you_mean

# Columns that hold the text when `text` does not say, most specific first.
USUAL_COLUMNS = (
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("question", "context"),
    *((name,) for name in ("text", "sentence", "review", "content", "prompt")),
)

_ROWS_TO_JUDGE_BY = 20

Row = tuple[str, Mapping[str, Any]]  # where it stands, such as "line 3", and its cells


@dataclass
class TextTable:
    name: str
    rows: Iterator[Row]
    notes: list[str] = field(default_factory=list)  # may grow while the rows are read


class TextSource(Source):
    quickly_read = 10_000

    def __init__(self, table: TextTable, reading: Reading) -> None:
        first_rows = list(itertools.islice(table.rows, _ROWS_TO_JUDGE_BY))
        if not first_rows:
            raise InputError(f"{table.name} holds no samples")
        columns = list(dict.fromkeys(key for _, cells in first_rows for key in cells))
        label = None if reading.label is None else _column(reading.label, columns, table.name)
        texts = [_column(wanted, columns, table.name) for wanted in reading.text or ()]
        texts = texts or _usual_text(first_rows, [c for c in columns if c != label], table.name)
        if len(texts) > 2:
            raise InputError(f"`text` names one column, or two for pairs, not {len(texts)}")
        self._tokenizing = Tokenizing(reading.facts, reading.max_length)
        self._rows = Spool()
        labels = self._fill(itertools.chain(first_rows, table.rows), texts, label, table, reading)
        if not len(self):
            raise InputError(f"{table.name} holds no text in {texts}")
        self._labels = None if label is None else _label_values(labels, reading, table.notes)
        self._shapes: dict[int, tuple[torch.Size, ...]] = {}
        self.names = tuple(self._tokenizing(self._row(0)[0]))
        if not self._tokenizing.fixed_length:
            self.sequences = [n for n, name in enumerate(self.names) if name != "decoder_input_ids"]
        what = "the text" if len(columns) == 1 else " and ".join(map(repr, texts))
        read = f"read {what} with {self._tokenizing.origin}"
        self.notes = [*table.notes, f"{read}, up to {self._tokenizing.longest} tokens"]
        if label is None and "label" in map(folded, set(columns) - set(texts)):
            self.notes.append("the column 'label' is not used. For an accuracy, set label=label")

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Sample:
        texts, label = self._row(index)
        inputs = tuple(self._tokenizing(texts).values())
        return Sample(inputs, None if self._labels is None else self._labels[label])

    def shapes(self, index: int) -> tuple[torch.Size, ...]:
        key = 0 if self._tokenizing.fixed_length else index
        if key not in self._shapes:
            self._shapes[key] = tuple(tensor.shape for tensor in self[key].inputs)
        return self._shapes[key]

    def digest(self, index: int, sample: Sample | None = None) -> bytes:
        return hashlib.blake2b(json.dumps(self._row(index)[0]).encode(), digest_size=12).digest()

    def _row(self, index: int) -> tuple[list[str], str]:
        texts, label = json.loads(self._rows[index])
        return texts, label

    def _fill(
        self,
        rows: Iterator[Row],
        texts: Sequence[str],
        label: str | None,
        table: TextTable,
        reading: Reading,
    ) -> dict[str, str]:
        """Spools the rows, and returns each distinct label with where it first stands."""
        labels: dict[str, str] = {}
        empty = []
        for place, cells in rows:
            where = f"{table.name}, {place}"
            values = [_cell(cells, column, where) for column in texts]
            if not any(values):
                empty.append(place)
                continue
            name = _cell(cells, label, where) if label in cells else ""
            labels.setdefault(name, where)
            self._rows.append(json.dumps([values, name]).encode())
            if len(self) == reading.limit:
                break
        if empty:
            table.notes.append(f"left out {len(empty)} row(s) with no text, first at {empty[0]}")
        return labels


def _label_values(
    labels: Mapping[str, str], reading: Reading, notes: list[str]
) -> dict[str, Tensor] | None:
    try:
        values = label_values(labels, reading)
    except InputError as error:
        if reading.require_labels:
            raise
        notes.append(f"no labels: {error}")
        return None
    classes = {name: value for name, value in values.items() if not value.is_floating_point()}
    blank = [labels[name] for name, value in classes.items() if value == NO_LABEL]
    notes += [f"rows without a label do not count in accuracy, as at {blank[0]}"] if blank else []
    return values


def folded(name: object) -> str:
    """A column's name as it is compared."""
    return re.sub(r"[\s_-]+", "", str(name)).casefold()


def _column(wanted: str | int, columns: list[str], table: str) -> str:
    matches = [name for name in columns if name == str(wanted)]
    matches = matches or [name for name in columns if folded(name) == folded(wanted)]
    if matches:
        return matches[0]
    if isinstance(wanted, int) and -len(columns) <= wanted < len(columns):
        return columns[wanted]
    raise InputError(f"{table} has no column '{wanted}'. {did_you_mean(str(wanted), columns)}")


def _usual_text(rows: Sequence[Row], columns: list[str], table: str) -> list[str]:
    by_name = {folded(name): name for name in reversed(columns)}
    for usual in USUAL_COLUMNS:
        if all(name in by_name for name in usual):
            return [by_name[name] for name in usual]
    cells = {name: [row.get(name) for _, row in rows] for name in columns}
    texts = {
        name: [cell for cell in column if isinstance(cell, str) and not NUMBER.fullmatch(cell)]
        for name, column in cells.items()
    }
    worded = [name for name in columns if any(texts[name])]
    phrased = [name for name in worded if any(" " in cell.strip() for cell in texts[name])]
    for candidates in (worded, phrased):
        if len(candidates) == 1:
            return candidates
    raise InputError(
        f"{table} has the columns {columns}. Say which holds the text with text=NAME, or "
        "text=[FIRST,SECOND] for pairs."
    )


def _cell(cells: Mapping[str, Any], column: Any, where: str) -> str:
    if column not in cells:
        raise InputError(f"{where} has no '{column}'. {did_you_mean(column, cells)}")
    value = cells[column]
    if isinstance(value, list | dict):
        raise InputError(f"{where}: '{column}' is a {type(value).__name__}, not text or a number")
    is_missing = value is None or value != value
    return "" if is_missing else str(value).strip()
