"""Texts that come as lists of words. A word's tag goes to its first token."""

from __future__ import annotations

import itertools
import json
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pipeline.core.errors import InputError
from pipeline.data.batch import Sample
from pipeline.data.labels.classes import UNSCORED, class_names
from pipeline.data.labels.coding import Labels
from pipeline.data.reading import Reading
from pipeline.data.spool import Spool
from pipeline.data.tables.table import Row, Table, as_text, cell_of, folded
from pipeline.data.text.source import TextSource

_USUAL_WORDS = ("tokens", "words")


def column_of_words(table: Table, reading: Reading) -> str | None:
    """The column that holds the text as lists of words, or None."""
    listed = [it for it in table.columns if _holds_lists(table, it, str)]
    if reading.text is not None:
        named = table.find(reading.text[0]) if len(reading.text) == 1 else None
        return named if named in listed else None
    label = None if reading.label is None else table.column(reading.label)
    has_text = any(table.holds_words(it) for it in table.columns if folded(it) != "id")
    if has_text and not (label and _holds_lists(table, label, object)):
        return None
    listed = [it for it in listed if it != label]
    usual = [it for it in listed if folded(it) in _USUAL_WORDS]
    return next(iter(usual or (listed if len(listed) == 1 and not has_text else ())), None)


class WordSource(TextSource):
    def __init__(self, table: Table, column: str, reading: Reading) -> None:
        label = table.label if reading.label is None else table.column(reading.label)
        self._words, self._tags = Spool(), Labels(reading)
        rows = self._joined(table, column, label, reading)
        unlabelled = {"text": [column], "label": None, "classes": None, "ignore_label": None}
        super().__init__(
            Table(table.name, rows, table.notes), reading.model_copy(update=unlabelled)
        )
        # Read the tags past the limit too, since they affect how all tags are numbered.
        deque(rows, 0)
        self.notes = [*self.notes, *self._tags.settle()]
        self.label_coding = self._tags
        others = [it for it in table.columns if it != column and _holds_lists(table, it, object)]
        if label is None and others:
            self.notes += [f"no tags are used. For a score, set data.label={others[-1]}"]

    def __getitem__(self, index: int) -> Sample:
        sample, (lengths, codes) = super().__getitem__(index), json.loads(self._words[index])
        tags = [self._tags(code) for code in codes]
        if not tags or tags[0] is None:
            return sample
        labels = torch.tensor([*map(int, tags), UNSCORED])  # type: ignore[arg-type]
        return replace(sample, label=labels[self._first_tokens(index, lengths)])

    def word_count(self, index: int) -> int:
        return len(json.loads(self._words[index])[0])

    def word_starts(self, index: int) -> Tensor:
        return self._first_tokens(index, json.loads(self._words[index])[0]) >= 0

    def _first_tokens(self, index: int, lengths: Sequence[int]) -> Tensor:
        ends = [end - 1 for end in itertools.accumulate(length + 1 for length in lengths)]
        if (words := self._tokenizing.first_tokens(self._row(index)[0], ends)) is None:
            raise InputError(
                "to line tags up with tokens, the tokenizer must say where each token lies in the "
                "text. Set data.preprocess to a Hugging Face model with a fast tokenizer."
            )
        return words

    def _joined(
        self, table: Table, column: str, label: str | None, reading: Reading
    ) -> Iterator[Row]:
        # A data set's tag numbers seldom match the model's outputs, but the tags' names do.
        names = table.class_names.get(label or "", ())
        known = class_names(reading.classes, reading.facts, names)
        names = names if any(known.find(it) is not None for it in names) else ()
        for place, cells in table:
            where = f"{table.name}, {place}"
            words = list(map(as_text, _list(cells, column, where)))
            tags = [] if label is None else _list(cells, label, where)
            if label is not None and len(tags) != len(words):
                raise InputError(
                    f"{where} has {len(words)} words in '{column}' and {len(tags)} tags in "
                    f"'{label}'. Give one tag for each word."
                )
            tags = [names[it] if it in range(len(names)) else it for it in tags]
            codes = [
                self._tags.code(as_text(it), where)
                for it, word in zip(tags, words, strict=False)
                if word
            ]
            if words := list(filter(None, words)):
                self._words.append(json.dumps([list(map(len, words)), codes]).encode())
            yield place, {column: " ".join(words)}


def _holds_lists(table: Table, column: str, kind: type) -> bool:
    cell = next((it for _, row in table.head if (it := row.get(column))), None)
    return isinstance(cell, list) and isinstance(cell[0], kind)


def _list(cells: Any, column: str, where: str) -> list[Any]:
    if not isinstance(cell := cell_of(cells, column, where) or [], list):
        raise InputError(f"{where}: '{column}' must be a list, with an entry for each word")
    return cell
