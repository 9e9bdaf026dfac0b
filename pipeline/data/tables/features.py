"""Samples from a table of numbers: a row is one vector of features."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pipeline.core.errors import InputError, clipped
from pipeline.data.arrays.parts import to_parts
from pipeline.data.arrays.sources import ArraySource
from pipeline.data.labels.coding import Labels
from pipeline.data.numbers import read_numbers
from pipeline.data.reading import Reading
from pipeline.data.tables.table import USUAL_COLUMNS, Row, Table, as_text, cell_of, folded, label_of

_ROW_NUMBERS = re.compile(r"Unnamed: \d+|__index_level_\d+__")  # as pandas saves its index
_MOST_SHOWN = 8


def holds_features(table: Table, reading: Reading) -> bool:
    """Whether the table holds numeric features, and not text."""
    if reading.text is not None or reading.preprocess is not None:
        return False
    if reading.inputs is not None and all(table.find(name) for name in reading.inputs):
        return True
    numeric, worded = _columns(table, reading)
    if not worded:
        return True
    is_usual = any({*names} <= set(map(folded, worded)) for names in USUAL_COLUMNS)
    return len(numeric) > len(worded) and not is_usual and reading.facts.hub_name is None


class FeatureSource(ArraySource):
    """All columns of numbers make one input together. A column of lists is a separate input."""

    def __init__(self, table: Table, reading: Reading) -> None:
        label = None if reading.label is None else table.column(reading.label)
        chosen = list(map(table.column, reading.inputs or ()))
        columns, worded = (chosen, []) if chosen else _columns(table, reading)
        # Cells such as 12% or 5 kg are meant as features. Reading them gives an error that names
        # the cell.
        columns += [name for name in worded if re.match(r"\W*\d", as_text(table.filled(name)[0]))]
        if worded:
            table.notes.append(
                f"left out {worded}, which hold words. If one holds the labels, name it in `label`"
            )
        if not columns:
            raise InputError(f"{table.name} holds no inputs")
        labels, targets = Labels(reading), []

        def rows() -> Iterable[Row]:
            for place, cells in table:
                where = f"{table.name}, {place}"
                if label is not None:
                    target = label_of(cells, label, where)
                    if not isinstance(target, list):
                        labels.code(target := as_text(target), where)
                    targets.append(target)
                yield where, {name: cell_of(cells, name, where) for name in columns}

        arrays: dict[str, Any]
        if any(isinstance(table.head[0][1].get(name), list) for name in columns):
            kept = [cells for _, cells in rows()]
            arrays = {name: [cells[name] for cells in kept] for name in columns}
        else:
            arrays, chosen = {"features": _matrix(rows(), columns)}, []
            shown = ", ".join(columns[:_MOST_SHOWN]) + ", ..." * (len(columns) > _MOST_SHOWN)
            table.notes.append(f"each sample is {len(columns)} features: {shown}")
        arrays |= {} if label is None else {label: targets}
        found = reading.model_copy(update={"label": label, "inputs": chosen or None})
        parts = to_parts(arrays, found, table.name)
        super().__init__([replace(parts, notes=[*table.notes, *parts.notes])], labels, table.name)


def _columns(table: Table, reading: Reading) -> tuple[list[str], list[str]]:
    """The columns of numbers and the columns of words, without the labels."""
    label = None if reading.label is None else table.column(reading.label)
    used = [
        name
        for name in table.columns
        if name != label
        and not _ROW_NUMBERS.fullmatch(name)
        and any(as_text(cells.get(name)) for _, cells in table.head)
    ]
    worded = list(filter(table.holds_words, used))
    return [name for name in used if name not in worded], worded


def _matrix(rows: Iterable[Row], columns: Sequence[str]) -> np.ndarray:
    vectors: list[Any] = []
    places: dict[str, str] = {}  # where the cells are that numpy cannot parse
    dotted: dict[str, str] = {}  # one row with decimal points, to check decimal commas against
    for where, row in rows:
        try:
            vector = np.array(list(row.values()), np.float32)
        except (ValueError, TypeError):
            vector = None
        if vector is not None and vector.ndim == 1 and np.isfinite(vector).all():
            vectors.append(vector)
            if not dotted and (vector % 1).any():
                dotted = {cell.strip(): where for cell in row.values() if isinstance(cell, str)}
            continue
        vectors.append(list(map(as_text, row.values())))
        for column, cell in zip(columns, vectors[-1], strict=True):
            places.setdefault(cell, f"{where}, column '{clipped(column)}'")
    numbers = read_numbers(dotted | places)
    for cell, where in places.items():
        if numbers[cell] is None:
            raise InputError(
                f"{where}: {clipped(cell)!r} is not a number. Correct the cell, or list the "
                "model's features in data.inputs=[NAME,...]."
            )
    return np.array(
        [[numbers[cell] for cell in row] if isinstance(row, list) else row for row in vectors],
        np.float32,
    )
