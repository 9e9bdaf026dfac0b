"""Finds where a CSV file's table starts, and whether that row names its columns."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from pipeline.core.errors import InputError
from pipeline.data.numbers import MISSING, NUMBER
from pipeline.data.reading import Reading
from pipeline.data.tables.table import USUAL_COLUMNS, folded

Record = tuple[int, list[str]]  # the line that it starts on, and its cells

_MOST_WORDS_IN_A_NAME = 3


def find_header(
    records: Sequence[Record], path: Path, reading: Reading
) -> tuple[int, list[str] | None]:
    """The line where the table starts, and its column names if it has any."""
    first_line = records[0][0]
    if reading.header is False:
        return first_line, None
    if reading.header is not None:
        line = first_line if reading.header is True else reading.header
        if line not in dict(records):
            raise InputError(f"`header` is {line}, but no row of {path} starts on that line")
        return line, dict(records)[line]
    width = usual_width(records)
    top = next((n for n, (_, cells) in enumerate(records) if not _is_title(cells, width)), 0)
    if _named(reading):  # where no row holds them, the caller says which column is missing
        holding = [record for record in records if holds_names(record[1], reading)]
        full = [record for record in holding if not _is_title(record[1], width)]
        return next(iter(full or holding), records[top])
    line, cells = records[top]
    is_header = _is_header(cells, [row for _, row in records[top + 1 :] if row != cells], reading)
    if is_header:
        return line, cells
    is_repeated = width == 1 and [row for _, row in records].count(cells) > 1
    if (is_header is False and not top) or (is_repeated and not holds_names(cells, reading)):
        return first_line, None
    if is_header is False and _stands_apart(records, top):
        return line, None
    raise InputError(
        f"{path}: it is not clear whether line {first_line} is a sample. If the table has no "
        f"header and no title, set data.header=false. If line {line} holds the names of its "
        f"columns, set data.header={line}."
    )


def holds_names(cells: Sequence[str], reading: Reading) -> bool:
    """Whether the cells include the column names that the options give, or else usual ones."""
    found, named = set(map(folded, cells)), _named(reading)
    return any(set(names) <= found for names in ([named] if named else USUAL_COLUMNS))


def usual_width(records: Sequence[Record]) -> int:
    """The commonest number of cells in a row. Later rows win a tie, since a title comes first."""
    return Counter(len(cells) for _, cells in reversed(records)).most_common(1)[0][0]


def _named(reading: Reading) -> list[str]:
    # Beside text, `inputs` names what the tokenizer gives.
    is_text = reading.text or "input_ids" in (reading.inputs or ())
    asked = (*((reading.text if is_text else reading.inputs) or ()), reading.label)
    return [folded(name) for name in asked if isinstance(name, str)]


def _is_title(cells: Sequence[str], width: int) -> bool:
    is_lone = not any(cell.strip() for cell in cells[1:])
    return width > 1 and (is_lone or len(cells) < width)


def _stands_apart(records: Sequence[Record], top: int) -> bool:
    """Whether a blank line lies above the table's first row, and none below it."""
    lines = [line for line, _ in records[top - 1 : top + 2]]
    return len(lines) == 3 and lines[0] + 1 < lines[1] == lines[2] - 1


def _is_header(cells: list[str], below: list[list[str]], reading: Reading) -> bool | None:
    """Whether the row is a header, or None if it could also be a sample.

    A header has words above columns of numbers, or a usual name such as `text`. A sample has
    numbers there, a value that recurs below, or a sentence.
    """
    top = [cell.strip() for cell in cells]
    columns = [[row[n].strip() for row in below if n < len(row)] for n in range(len(top))]
    votes = {
        not NUMBER.fullmatch(cell)
        for cell, column in zip(top, columns, strict=True)
        if _are_numbers(column) and cell.casefold() not in MISSING
    }
    sentences = sum(
        len(cell.split()) > _MOST_WORDS_IN_A_NAME and not _are_numbers(column)
        for cell, column in zip(top, columns, strict=True)
    )
    if votes == {True} and sentences > 1:  # it may be a pair of texts with a mistyped score
        return None
    if votes:
        return votes.pop() if len(votes) == 1 and not _counts_up(top, columns) else None
    recurs = any(cell and cell in column for cell, column in zip(top, columns, strict=True))
    words = max(len(cell.split()) for cell in top)
    if holds_names(top, reading):
        return True if words == 1 and not recurs else None
    if any(holds_names(row, reading) for row in below[:1]):  # under a title
        return None
    return False if recurs or words > _MOST_WORDS_IN_A_NAME else None


def _are_numbers(cells: Sequence[str]) -> bool:
    filled = [cell for cell in cells if cell.casefold() not in MISSING]
    return bool(filled) and all(map(NUMBER.fullmatch, filled))


def _counts_up(top: Sequence[str], columns: Sequence[Sequence[str]]) -> bool:
    """Whether a row of integers could be a header, such as pandas' 0, 1, 2 or a series of years."""
    names = [cell for cell in top if cell]
    if len(names) < 2 or not all(map(str.isdecimal, names)):
        return False
    numbers = list(map(int, names))
    has_decimals = not all(map(str.isdecimal, columns[len(top) // 2]))
    is_rising = len(numbers) > 2 and numbers == sorted(set(numbers))
    return numbers == list(range(len(numbers))) or (is_rising and has_decimals)
