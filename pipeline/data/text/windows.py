"""A language model's samples: running text, documents or conversations, in windows of tokens."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from pipeline.core.errors import InputError, clipped
from pipeline.data.batch import Sample, Source
from pipeline.data.reading import Reading
from pipeline.data.tables.files import read_lines, read_table
from pipeline.data.tables.table import Table, as_text, cell_of
from pipeline.data.text.chats import chat_columns, rendered_chat
from pipeline.data.text.source import chosen_inputs, text_cell, usual_text

RUNNING_TEXT = (".txt", ".md", ".raw")
_USUAL_LENGTH, _SHORTEST = 512, 32  # tokens
# Windows are shortened until there are this many, so that each split has a few.
_WANTED_WINDOWS = 16
_MOST_BYTES = 2**21  # of text: about a thousand windows, which take a second or two to tokenize
_BYTES_OF_A_TOKEN = 8  # few texts have more
_FILE_BYTES = 8  # file bytes to read for each byte of text, since a file holds more than the text


def token_inputs(ids: Tensor, names: Sequence[str]) -> tuple[Tensor, ...]:
    """A model's inputs for one text without padding."""
    others = {"attention_mask": torch.ones_like(ids), "token_type_ids": torch.zeros_like(ids)}
    others["position_ids"] = torch.arange(len(ids))
    return tuple(others.get(name, ids) for name in names)


class WindowSource(Source):
    """Consecutive windows from the start of the text. A remainder that fills none is left out.

    Documents are joined with the end-of-text token. The windows of a `.txt` file are the same as
    those of `llama-perplexity`, and `split: all` keeps their order.
    """

    natural_batch_size = 1  # the logits of one window can be 100 MB
    names: tuple[str, ...]

    def __init__(self, content: Table | Path, reading: Reading) -> None:
        self._tokenizing = own = reading.tokenizing
        given = reading.max_length or own.fixed_length
        usual = given or min(own.longest, _USUAL_LENGTH)
        self._room = max(_MOST_BYTES, (reading.enough or 0) * usual * _BYTES_OF_A_TOKEN)
        self.notes, name = [], content.name if isinstance(content, Table) else str(content)
        tokens = torch.tensor(self._read(content, reading), dtype=torch.long)
        length = usual
        while not given and length > _SHORTEST and len(tokens) < _WANTED_WINDOWS * length:
            length = max(length // 2, _SHORTEST)
        is_fixed = any(it.shape and it.shape[1:] == (usual,) for it in reading.facts.specs)
        least = 1 if reading.split == "all" or reading.whole else 3
        if least == 1 and not is_fixed:
            length = max(min(length, len(tokens)), 2)
        if len(tokens) < least * length:
            raise InputError(
                f"{name} gives {len(tokens):,} tokens, but at least {least * length} are needed. "
                "Give a longer text: about 75 KB is enough."
            )
        if (known := getattr(reading.facts.config, "vocab_size", None)) and tokens.max() >= known:
            raise InputError(
                f"{own.origin} gives the token {int(tokens.max())}, and the model knows only "
                f"{known}. Set data.preprocess to the model's own tokenizer."
            )
        self._windows = tokens[: len(tokens) // length * length].reshape(-1, length)
        if own.start:  # the start token replaces each window's first token, as in llama.cpp
            self._windows[:, 0] = own.start[0]
        self.names = chosen_inputs(tuple(own(["a"])), reading.inputs)
        self.sequences = () if given else range(len(self.names))
        self.notes += [f"{own.origin} made {len(self):,} window(s) of {length} tokens"]
        if length < usual:
            self.notes += [f"the text is too short for windows of {usual}, so perplexity is higher"]

    def __len__(self) -> int:
        return len(self._windows)

    def __getitem__(self, index: int) -> Sample:
        return Sample(token_inputs(self._windows[index].clone(), self.names), None)

    def shapes(self, index: int) -> tuple[torch.Size, ...]:
        return (self._windows.shape[1:],) * len(self.names)

    def digest(self, index: int, sample: Sample | None = None) -> bytes:
        return Sample((self._windows[index],), None).digest()

    def texts_of(self, index: int) -> Sequence[str]:
        return [self._tokenizing.decoded(self._windows[index].tolist())]

    def _read(self, content: Table | Path, reading: Reading) -> list[int]:
        own, most = self._tokenizing, self._room * _FILE_BYTES
        is_plain = reading.text is None and reading.header is None
        if isinstance(content, Path) and content.suffix.lower() in RUNNING_TEXT and is_plain:
            # `read_lines` adds a final line break.
            text = "".join(read_lines(content, reading, most))[:-1]
            return own.start + self._joined([text], [])
        table = content if isinstance(content, Table) else read_table(content, reading, most)
        rows = ((f"{table.name}, {place}", cells) for place, cells in table)
        if columns := chat_columns(table, reading.text):
            self.notes = [f"read {' and '.join(map(repr, columns))} through the chat template"]
            chats = (rendered_chat(own, cells, columns, where) for where, cells in rows)
            tokens = self._joined(chats, [])
        else:
            named = list(map(table.column, reading.text or ())) or usual_text(table, None, False)
            self.notes = [f"read {' and '.join(repr(clipped(it)) for it in named)} as documents"]
            texts = (
                "\n".join(text_cell(cell_of(cells, it, where), it, where) for it in named)
                for where, cells in rows
            )
            tokens = self._joined(map(as_text, texts), own.end, own.start)
        self.notes = [*table.notes, *self.notes]
        return tokens

    def _joined(self, texts: Iterable[str], end: list[int], start: Sequence[int] = ()) -> list[int]:
        """Tokenizes and joins the texts.

        Duplicates are left out, since they could land in two splits.
        """
        kept: dict[str, None] = {}
        room = self._room
        for text in (it for it in texts if it and it not in kept):
            content = text[:room].encode(errors="replace")
            kept[content[:room].decode(errors="ignore")] = None
            if (room := room - len(content)) <= 0:
                self.notes = [*self.notes, f"read the first {self._room / 1e6:.1f} MB of the text"]
                break
        return [it for text in kept for it in (*start, *self._tokenizing.plain(text), *end)]
