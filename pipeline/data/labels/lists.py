"""Labels that are a list for each text: a number for each output, or the tags that apply."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from pipeline.core.errors import InputError, clipped
from pipeline.data.labels.coding import Labels
from pipeline.data.reading import Reading
from pipeline.data.tables.table import as_text


class ListLabels(Labels):
    """Call `show` with every list and then `settle`. After that, `of` gives a sample's label."""

    def __init__(self, reading: Reading) -> None:
        super().__init__(reading)
        self._count = len(reading.classes or getattr(reading.facts.config, "id2label", ()))
        self._lists: dict[tuple[Any, ...], str] = {}  # where each first stands
        self._are_vectors = False

    def show(self, cell: Any, where: str) -> list[Any]:
        if not isinstance(cell, list) or any(isinstance(it, list | dict) for it in cell):
            raise InputError(f"{where}: the label must be a flat list, as those above it are")
        self._lists.setdefault(tuple(cell), where)
        return cell

    def settle(self) -> list[str]:
        lengths = set(map(len, self._lists))
        are_numbers = not any(isinstance(it, str) for cell in self._lists for it in cell)
        # A list of tag indices has no repeats, but a vector of 0s and 1s does.
        repeats = any(len(set(cell)) < len(cell) for cell in self._lists)
        has_fractions = are_numbers and any(it and it % 1 for cell in self._lists for it in cell)
        is_told = has_fractions or self._reading.label_columns is not None or not self._count
        self._are_vectors = are_numbers and (is_told or repeats or lengths == {self._count})
        for cell, where in self._lists.items():
            if not self._are_vectors:
                for tag in cell:
                    self.code(as_text(tag), where)
            elif len(cell) != (wanted := len(next(iter(self._lists)))):
                raise InputError(
                    f"{where} has {len(cell)} labels, and the first row {wanted}. For a tag on "
                    "each word, give the text as a list of words too."
                )
            else:
                self.add(_vector(cell)[None], where)
        notes = super().settle()
        for name, code in self._codes.items():
            if (index := self(code)) is not None and index not in range(self._count):
                raise InputError(
                    f"{self._places[name]}: the tag '{clipped(name)}' is none of the model's "
                    f"{self._count} tags. List them in the order of its outputs with data.classes."
                )
        return notes

    def of(self, cell: list[Any]) -> Tensor | None:
        if self._are_vectors or self._are_dropped:
            return self(_vector(cell))
        tags = torch.zeros(self._count, dtype=torch.long)
        tags[[int(self._of_code[self._codes[as_text(it)]]) for it in cell]] = 1
        return tags


def _vector(cell: Any) -> Tensor:
    return torch.tensor([it if isinstance(it, int | float) else torch.nan for it in cell]).float()
