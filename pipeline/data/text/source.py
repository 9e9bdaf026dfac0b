"""Samples of text: rows of a table, tokenized as they are read."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from pipeline.core.errors import InputError, did_you_mean
from pipeline.data.batch import OrderedNames, Sample, Source
from pipeline.data.labels.coding import LOOK_AHEAD, Labels
from pipeline.data.reading import Reading
from pipeline.data.spool import Spool
from pipeline.data.tables.table import USUAL_COLUMNS, Table, as_text, cell_of, folded, label_of
from pipeline.data.text.tokenizing import Tokenizing


class TextSource(Source):
    quickly_read = 10_000
    names: tuple[str, ...]

    def __init__(self, table: Table, reading: Reading) -> None:
        label = None if reading.label is None else table.column(reading.label)
        texts = list(map(table.column, reading.text or ())) or _usual_text(table, label)
        if len(texts) > 2:
            raise InputError(f"`text` names one column, or two for pairs, not {len(texts)}")
        self._tokenizing = Tokenizing(reading.facts, reading.max_length)
        self.largest_batch = self._tokenizing.largest_batch
        self._rows, self._labels = Spool(), Labels(reading)
        self.label_coding = self._labels
        self._fill(table, texts, label, reading.enough)
        if not len(self):
            raise InputError(f"{table.name} holds no text in {texts}")
        label_notes = self._labels.settle()
        self._shapes: dict[int, tuple[torch.Size, ...]] = {}
        self.names = _chosen(tuple(self._tokenizing(self._row(0)[0])), reading.inputs)
        if not self._tokenizing.fixed_length:
            self.sequences = [n for n, name in enumerate(self.names) if name != "decoder_input_ids"]
        what = "the text" if len(table.columns) == 1 else " and ".join(map(repr, texts))
        read = f"read {what} with {self._tokenizing.origin}"
        self.notes = [*table.notes, *label_notes]
        self.notes += [f"{read}, up to {self._tokenizing.longest} tokens", *self._tokenizing.notes]
        if label is None and "label" in map(folded, set(table.columns) - set(texts)):
            self.notes.append("the column 'label' is not used. For an accuracy, set label=label")

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Sample:
        texts, label = self._row(index)
        inputs = self._tokenizing(texts)
        return Sample(tuple(inputs[name] for name in self.names), self._labels(label))

    def shapes(self, index: int) -> tuple[torch.Size, ...]:
        key = 0 if self._tokenizing.fixed_length else index
        if key not in self._shapes:
            self._shapes[key] = tuple(tensor.shape for tensor in self[key].inputs)
        return self._shapes[key]

    def digest(self, index: int, sample: Sample | None = None) -> bytes:
        return hashlib.blake2b(json.dumps(self._row(index)[0]).encode(), digest_size=12).digest()

    def _row(self, index: int) -> tuple[list[str], int | None]:
        texts, label = json.loads(self._rows[index])
        return texts, label

    def _fill(
        self, table: Table, texts: Sequence[str], label: str | None, limit: int | None
    ) -> None:
        """Spools the rows up to the limit. Labels beyond it still show what all of them mean."""
        empty, count = [], 0
        last = limit if label is None else None if table.has_end else limit and limit + LOOK_AHEAD
        for place, cells in table:
            where = f"{table.name}, {place}"
            values = [_text(cell_of(cells, column, where), column, where) for column in texts]
            if not any(values):
                empty.append(place)
                continue
            code = None
            if label is not None:
                code = self._labels.code(_text(label_of(cells, label, where), label, where), where)
            if len(self) != limit:
                self._rows.append(json.dumps([values, code]).encode())
            if (count := count + 1) == last:
                break
        if empty:
            table.notes.append(f"left out {len(empty)} row(s) with no text, first at {empty[0]}")


def _chosen(names: tuple[str, ...], inputs: Sequence[str | int] | None) -> tuple[str, ...]:
    for name in map(str, inputs or ()):
        if name not in names:
            raise InputError(
                f"`inputs`: the tokenizer gives no '{name}'. {did_you_mean(name, names)}"
            )
    return names if inputs is None else OrderedNames(map(str, inputs))


def _usual_text(table: Table, label: str | None) -> list[str]:
    columns = [name for name in table.columns if name != label]
    worded = {folded(name): name for name in columns if table.holds_words(name)}
    usual = [names for names in USUAL_COLUMNS if {*names} <= {*worded}]
    if usual and all({*names} <= {*usual[0]} for names in usual):
        return [worded[name] for name in usual[0]]
    phrased = [name for name in worded.values() if _holds_phrases(table.filled(name))]
    lengths: Mapping[str, int] = {name: len(str(table.filled(name))) for name in worded.values()}
    if len(columns) == 1 and (worded or folded(columns[0]) != "label"):
        return columns
    if len(worded) == 1 and not _holds_categories(table.filled(*worded.values())):
        return list(worded.values())
    if not usual and phrased == [max(lengths, key=lengths.__getitem__, default=None)]:
        return phrased
    raise InputError(
        f"{table.name} has the columns {table.columns}. Say which holds the text with "
        "data.text=NAME, or data.text=[FIRST,SECOND] for pairs."
    )


def _holds_phrases(cells: Sequence[Any]) -> bool:
    return any(" " in as_text(cell) for cell in cells) and not _holds_categories(cells)


def _holds_categories(cells: Sequence[Any]) -> bool:
    """They may have several words too, but they recur."""
    return len(set(map(as_text, cells))) <= len(cells) / 2


def _text(cell: Any, column: str, where: str) -> str:
    if isinstance(cell, list | dict | bytes):
        raise InputError(f"{where}: '{column}' is a {type(cell).__name__}, not text or a number")
    return as_text(cell)
