"""Reads the rows of a CSV file, whatever its delimiter.

Quotes enclose cells, as spreadsheets write them. In a tab-separated file whose quotes do not pair
up within rows, they are part of the text. A row of totals at the end is refused.
"""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from pipeline.core.errors import InputError
from pipeline.data.limits import LONGEST_LINE
from pipeline.data.numbers import NUMBER
from pipeline.data.reading import Reading
from pipeline.data.tables.header import Record, find_header, holds_names, usual_width
from pipeline.data.tables.table import Row, folded

_DELIMITERS = "\t;,|"  # on a tie the earlier one wins, since prose is less likely to hold it
_ROWS_TO_JUDGE_BY = 200
_SUMS = ("total", "totals", "total:", "grandtotal", "sum")
_MOST_ROWS = 0.8  # a few rows may be ragged, or hold a delimiter
_LINES_OF_A_CELL = 20


class _QuotesError(InputError):
    """The quotes do not pair up."""


def delimited_rows(
    lines: list[str], path: Path, reading: Reading, notes: list[str]
) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
    filled = [number for number, line in enumerate(lines) if line.strip()]
    if filled and lines[filled[0]].startswith("```") and lines[filled[-1]].strip() == "```":
        lines[filled[0]] = lines[filled[-1]] = "\n"  # it was copied out of Markdown
    if stated := re.fullmatch(r'"?sep=(.)"?\s*', lines[0]):  # Excel's way to state the delimiter
        lines[0] = "\n"
    delimiter = stated[1] if stated else _delimiter(lines, path, reading)
    quoted = _uses_quotes(lines, path, delimiter)
    top = list(itertools.islice(_records(lines, path, delimiter, quoted), _ROWS_TO_JUDGE_BY))
    if not top:
        return
    first_line, header = find_header(top, path, reading)
    if first_line > top[0][0]:
        notes.append(f"left out what stands above line {first_line}")
    if header is None:
        notes.append("the table has no header, so its first row is a sample")
    if header:
        columns = _column_names(header)
    else:  # a delimiter at the end of each line starts no column
        used = max(n for _, cells in top for n, cell in enumerate(cells, 1) if cell.strip())
        columns = list(map(str, range(min(usual_width(top), used))))
    names = list(map(folded, header)) if header and len(header) > 1 else None
    line, cells = first_line, [""]
    for line, cells in _records(lines, path, delimiter, quoted, spaced=len(columns) > 1):
        # Files that were joined repeat their header.
        is_header = names and folded(cells[0]) == names[0] and list(map(folded, cells)) == names
        if line < first_line + bool(header) or is_header:
            continue
        if len(columns) == 1:  # a list of texts, which nobody quoted
            cells = [delimiter.join(cells)]
        # If quotes are read as text, a short row may be the rest of a quoted cell.
        if any(map(str.strip, cells[len(columns) :])) or (not quoted and len(cells) < len(columns)):
            raise InputError(
                f"{path}, line {line} has {len(cells)} cells, but the table has {len(columns)} "
                f"columns. Put text that holds {delimiter!r} or a line break in double quotes."
            )
        yield f"line {line}", dict(zip(columns, [*cells, *[""] * len(columns)], strict=False))
    if folded(cells[0]) in _SUMS and any(NUMBER.fullmatch(cell.strip()) for cell in cells[1:]):
        raise InputError(
            f"{path}, line {line} looks like a row of totals, which would count as a sample. "
            "Remove it, or move it up if it is a real sample."
        )


def _records(
    lines: Sequence[str], path: Path, delimiter: str, quoted: bool = True, spaced: bool = True
) -> Iterator[Record]:
    """The rows that are not blank. With `spaced`, a space after a delimiter is dropped."""
    reader = csv.reader(
        lines,
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=spaced,
        strict=True,
    )
    start = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise _unpaired(path, start, error) from None


def _unpaired(path: Path, line: int, cause: object) -> _QuotesError:
    return _QuotesError(
        f"{path}, line {line}: the quotes do not pair up ({cause}). Put a cell that holds a quote "
        'in quotes, and write each quote inside it as "".'
    )


def _uses_quotes(lines: Sequence[str], path: Path, delimiter: str) -> bool:
    """Whether quotes enclose cells. In many tab-separated files they are plain text."""
    if not any('"' in line for line in lines):
        return True
    try:
        for line, cells in _records(lines, path, delimiter):
            breaks = sum(cell.count("\n") for cell in cells)
            own = [row for row in lines[line - 1 : line + breaks] if row.strip()]
            fitting = sum(row.count(delimiter) == len(cells) - 1 for row in own)
            are_rows = fitting >= _MOST_ROWS * len(own)
            # Prose has commas, so a cell of two lines can look like two rows by chance.
            is_clear = len(own) > 1 if delimiter == "\t" else len(own) > 2 and len(cells) > 1
            is_most_of_the_file = len(own) > max(_LINES_OF_A_CELL, len(lines) / 2)
            if (are_rows and is_clear) or is_most_of_the_file:
                raise _unpaired(path, line, f"one opens here and takes in {len(own)} rows")
    except _QuotesError:
        if delimiter == "\t":
            return False
        raise
    return True


def _delimiter(lines: Sequence[str], path: Path, reading: Reading) -> str:
    """The delimiter that separates the named columns, or else gives most rows the same width."""
    usual = "\t" if path.suffix.lower() == ".tsv" else ","

    def fit(delimiter: str) -> tuple[bool, float, bool]:
        top: list[Record] = []
        with suppress(_QuotesError):
            records = _records(lines, path, delimiter, quoted=delimiter != "\t")
            top.extend(itertools.islice(records, _ROWS_TO_JUDGE_BY))
        top = [(line, [cell.strip('"') for cell in cells]) for line, cells in top]
        is_named = any(len(cells) > 1 and holds_names(cells, reading) for _, cells in top)
        widths = [len(cells) for _, cells in top if len(cells) > 1]
        share = widths.count(max(set(widths), key=widths.count)) / len(top) if widths else 0
        is_table = is_named or share > 0.5
        return is_named, share * is_table, not is_table and delimiter == usual

    return max(_DELIMITERS, key=fit)


def _column_names(header: list[str]) -> list[str]:
    """The column names. Empty and repeated names are replaced much as pandas replaces them."""
    names: dict[str, None] = {}
    for position, name in enumerate(map(str.strip, header)):
        name = name or f"Unnamed: {position}"
        names[f"{name}.{position}" if name in names else name] = None
    return list(names)
