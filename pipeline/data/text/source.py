"""Samples of text: rows of a table, tokenized as they are read."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pipeline.core.errors import InputError, clipped, did_you_mean
from pipeline.data.batch import Batch, OrderedNames, Sample, Source
from pipeline.data.embeddings.config import EmbeddingConfig
from pipeline.data.embeddings.outputs import gives_embeddings
from pipeline.data.embeddings.scores import PairScores
from pipeline.data.labels.coding import LOOK_AHEAD, Labels
from pipeline.data.labels.lists import ListLabels
from pipeline.data.reading import Reading
from pipeline.data.spool import Spool
from pipeline.data.tables.table import USUAL_COLUMNS, Table, as_text, cell_of, folded, label_of


class TextSource(Source):
    quickly_read = 10_000
    names: tuple[str, ...]

    def __init__(self, table: Table, reading: Reading) -> None:
        label = None if reading.label is None else table.column(reading.label)
        texts = list(map(table.column, reading.text or ()))
        self._tokenizing = reading.tokenizing
        embeds = reading.pairs == "apart" or self._embeds(reading)
        texts = texts or usual_text(table, label, takes_pair=embeds or bool(reading.pairs))
        if len(texts) > 2:
            raise InputError(f"`text` names one column, or two for pairs, not {len(texts)}")
        if reading.pairs and len(texts) == 1:
            raise InputError("`pairs` needs two columns. Name them: data.text=[FIRST,SECOND]")
        if len(texts) == 2 and reading.preprocess and reading.facts.model is None:
            # `preprocess` may name only the base model of a cross-encoder.
            embeds = reading.pairs == "apart"
        config = (embeds and reading.facts.embedding_config) or EmbeddingConfig()
        prompt = config.prompt if reading.prompt is None else reading.prompt
        self._tokenizing.follow(replace(config, prompt=prompt))
        is_apart = len(texts) == 2 and embeds and reading.pairs != "together"
        self.samples_per_row, self.joins_pairs = 1 + is_apart, len(texts) == 2 and not is_apart
        self.prompt_tokens = self._tokenizing.prompt_tokens
        self.largest_batch = self._tokenizing.largest_batch
        are_lists = label is not None and isinstance(table.head[0][1].get(label), list)
        kind = PairScores if is_apart else ListLabels if are_lists else Labels
        self._rows, self._labels = Spool(), kind(reading)
        self.label_coding = self._labels
        self._fill(table, texts, label, reading.enough)
        if not len(self):
            raise InputError(f"{table.name} holds no text in {texts}")
        label_notes = self._labels.settle()
        self._shapes: dict[int, tuple[torch.Size, ...]] = {}
        self.names = chosen_inputs(tuple(self._tokenizing(self._row(0)[0])), reading.inputs)
        if not self._tokenizing.fixed_length:
            self.sequences = [n for n, name in enumerate(self.names) if name != "decoder_input_ids"]
        named = " and ".join(repr(clipped(name)) for name in texts)
        what = "the text" if len(table.columns) == 1 else named
        read = f"read {what} with {self._tokenizing.origin}"
        self.notes = [*table.notes, *label_notes]
        self.notes += [f"{read}, up to {self._tokenizing.longest} tokens", *self._tokenizing.notes]
        others = [name for name in table.columns if name not in texts]
        if isinstance(self._labels, PairScores):
            self.has_annotated_labels = label is not None and self._labels.of(0) is not None
            self.notes.append("each text of a pair is a sample, and `limit` counts pairs")
            if label is None and len(others) == 1:
                self.notes.append(f"if '{others[0]}' holds scores, set data.label={others[0]}")
        elif label is None and "label" in map(folded, others):
            self.notes.append("the column 'label' is not used. For a score, set data.label=label")

    def __len__(self) -> int:
        return len(self._rows) * self.samples_per_row

    def __getitem__(self, index: int) -> Sample:
        texts, label = self._row(index)
        inputs = self._tokenizing(texts)
        tensors = tuple(inputs[name] for name in self.names)
        if isinstance(self._labels, PairScores):
            return Sample(tensors, None, self._labels.of(label))
        if isinstance(self._labels, ListLabels):
            return Sample(tensors, self._labels.of(label))
        return Sample(tensors, self._labels(label))

    def shapes(self, index: int) -> tuple[torch.Size, ...]:
        key = 0 if self._tokenizing.fixed_length else index
        if key not in self._shapes:
            self._shapes[key] = tuple(tensor.shape for tensor in self[key].inputs)
        return self._shapes[key]

    def digest(self, index: int, sample: Sample | None = None) -> bytes:
        texts = json.loads(self._rows[index // self.samples_per_row])[0]
        return hashlib.blake2b(json.dumps(texts).encode(), digest_size=12).digest()

    def texts_of(self, index: int) -> Sequence[str]:
        return self._row(index)[0]

    def tokens_of(self, index: int) -> Sequence[str]:
        return self._tokenizing.pieces(self._row(index)[0])

    def word_starts(self, index: int) -> Tensor | None:
        words = self._tokenizing.first_tokens(self._row(index)[0])
        return None if words is None else words >= 0

    def _row(self, index: int) -> tuple[list[str], Any]:
        row, side = divmod(index, self.samples_per_row)
        texts, label = json.loads(self._rows[row])
        return texts[side :: self.samples_per_row], label

    def _embeds(self, reading: Reading) -> bool:
        def trial() -> Batch:
            inputs = self._tokenizing(["a text"])
            names = chosen_inputs(tuple(inputs), reading.inputs)
            return Batch(tuple(inputs[name].unsqueeze(0) for name in names), names)

        return gives_embeddings(reading.facts, trial)

    def _fill(
        self, table: Table, texts: Sequence[str], label: str | None, limit: int | None
    ) -> None:
        """Stores the rows up to the limit.

        Later labels are read too, since they affect the numbering.
        """
        empty, count = [], 0
        last = limit if label is None else None if table.has_end else limit and limit + LOOK_AHEAD
        for place, cells in table:
            where = f"{table.name}, {place}"
            values = [text_cell(cell_of(cells, column, where), column, where) for column in texts]
            if sum(map(bool, values)) < self.samples_per_row:
                empty.append(place)
                continue
            code: Any = None
            if label is not None and isinstance(self._labels, ListLabels):
                code = self._labels.show(label_of(cells, label, where), where)
            elif label is not None:
                code = self._labels.code(
                    text_cell(label_of(cells, label, where), label, where), where
                )
            if len(self._rows) != limit:
                self._rows.append(json.dumps([values, code]).encode())
            if (count := count + 1) == last:
                break
        if empty:
            table.notes.append(f"left out {len(empty)} row(s) with no text, first at {empty[0]}")


def chosen_inputs(names: tuple[str, ...], inputs: Sequence[str | int] | None) -> tuple[str, ...]:
    for name in map(str, inputs or ()):
        if name not in names:
            raise InputError(
                f"`inputs`: the tokenizer gives no '{name}'. {did_you_mean(name, names)}"
            )
    return names if inputs is None else OrderedNames(map(str, inputs))


def usual_text(table: Table, label: str | None, takes_pair: bool) -> list[str]:
    columns = [name for name in table.columns if name != label]
    worded = {folded(name): name for name in columns if table.holds_words(name)}
    usual = [names for names in USUAL_COLUMNS if {*names} <= {*worded}]
    if usual and all({*names} <= {*usual[0]} for names in usual):
        return [worded[name] for name in usual[0]]
    phrased = [name for name in worded.values() if _holds_phrases(table.filled(name))]
    if takes_pair and len(phrased) == 2:
        return phrased
    lengths: Mapping[str, int] = {name: len(str(table.filled(name))) for name in worded.values()}
    if len(columns) == 1 and (worded or folded(columns[0]) != "label"):
        return columns
    if len(worded) == 1 and not _holds_categories(table.filled(*worded.values())):
        return list(worded.values())
    if not usual and phrased == [max(lengths, key=lengths.__getitem__, default=None)]:
        return phrased
    raise InputError(
        f"{table.name} has the columns {table.shown_columns}. Say which holds the text with "
        "data.text=NAME, or data.text=[FIRST,SECOND] for pairs."
    )


def _holds_phrases(cells: Sequence[Any]) -> bool:
    return any(" " in as_text(cell) for cell in cells) and not _holds_categories(cells)


def _holds_categories(cells: Sequence[Any]) -> bool:
    """Whether the cells are categories. Unlike texts, categories repeat."""
    return len(set(map(as_text, cells))) <= len(cells) / 2


def text_cell(cell: Any, column: str, where: str) -> str:
    if isinstance(cell, list | dict | bytes):
        raise InputError(f"{where}: '{column}' is a {type(cell).__name__}, not text or a number")
    return as_text(cell)
