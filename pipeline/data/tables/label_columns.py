"""Labels in several columns, such as a 0 or a 1 for each tag, become one column of lists."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from pipeline.core.errors import InputError, clipped
from pipeline.data.labels.classes import class_names
from pipeline.data.numbers import MISSING, read_numbers
from pipeline.data.reading import Reading
from pipeline.data.tables.table import Row, Table, as_text, label_of


def with_joined_labels(table: Table, reading: Reading) -> tuple[Table, Reading]:
    columns = list(map(table.column, reading.label_columns or ()))
    if len(set(columns)) < len(columns):
        raise InputError(f"`label` lists a column twice: {columns}")
    positions = list(map(class_names(None, reading.facts, columns).find, columns))
    if set(positions) == set(range(len(columns))):  # the model has the same names, so use its order
        columns = [columns[positions.index(n)] for n in range(len(columns))]
    table.notes.append(f"the labels are the columns {', '.join(columns)}, in this order")

    rows, places = list(table), dict[str, str]()
    for place, cells in rows:
        for column in columns:
            where = f"{table.name}, {place}"
            places.setdefault(as_text(label_of(cells, column, where)), f"{where}, '{column}'")
    numbers = read_numbers(places)
    for cell in (cell for cell, number in numbers.items() if number is None):
        if cell.casefold() not in MISSING:
            raise InputError(f"{places[cell]}: {clipped(cell)!r} is not a number, such as 0 or 1")
        numbers[cell] = math.nan

    def joined() -> Iterator[Row]:
        for place, cells in rows:
            labels = [numbers[as_text(cells.get(column))] for column in columns]
            others = {name: cell for name, cell in cells.items() if name not in columns}
            yield place, {**others, columns[0]: labels}

    # Columns are removed here, so positions in the options must become names first.
    named = {
        option: [table.find(it) or it for it in chosen]
        for option, chosen in (("text", reading.text), ("inputs", reading.inputs))
        if chosen
    }
    return replace(table, rows=joined()), reading.model_copy(update={"label": columns[0], **named})
