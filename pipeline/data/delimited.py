"""Reads the rows of a CSV file, whatever its delimiter, with or without a title and a header."""

from __future__ import annotations

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from pipeline.data.classes import NUMBER
from pipeline.data.limits import LONGEST_LINE
from pipeline.data.reading import Reading
from pipeline.data.text import USUAL_COLUMNS, Row, folded
from pipeline.errors import InputError

_DELIMITERS = "\t;,|"  # of two that fit equally well, prose is less likely to hold the earlier
_LINES_TO_JUDGE_BY = 200
_MOST_TITLE_ROWS = 10
_MOST_WORDS_IN_A_NAME = 3


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    quoted: bool = True
    spaced: bool = True  # a space after a delimiter is not part of the cell

    def records(self, lines: Iterable[str]) -> Iterator[tuple[int, list[str]]]:
        """Each record that is not blank, with the line that it starts on."""
        reader = csv.reader(
            lines,
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            skipinitialspace=self.spaced,
            strict=True,
        )
        start = 1
        try:
            for cells in reader:
                if any(cell.strip() for cell in cells):
                    yield start, cells
                start = reader.line_num + 1
        except csv.Error as error:
            raise _BadQuotesError(start, str(error)) from error


class _BadQuotesError(Exception):
    def __init__(self, line: int, cause: str) -> None:
        self.line, self.cause = line, cause


def delimited_rows(
    lines: Iterator[str], path: Path, reading: Reading, notes: list[str]
) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
    start = list(itertools.islice(lines, _LINES_TO_JUDGE_BY))
    stated = re.fullmatch(r'"?sep=(.)"?\s*', start[0]) if start else None
    if stated:  # Excel's own way to name the delimiter
        start[0] = "\n"
    names = _expected_names(reading)
    usual = "\t" if path.suffix.lower() == ".tsv" else ","
    layout = _Layout(stated[1]) if stated else _best_layout(start, names, usual)
    sample = _sample(layout, start)
    if not sample and not any(line.strip(f"{_DELIMITERS} \n") for line in start):
        return
    first_line, header = _header(sample, names)
    width = len(header) if header else _usual_width(sample)
    if sample and first_line > sample[0][0]:
        notes.append(f"left out what stands above line {first_line}")
    if header is None:
        notes.append("the first row does not look like a header, so it is a sample")
    layout = replace(layout, spaced=width > 1)
    columns = _column_names(header or [""] * width)
    try:
        for line, cells in layout.records(itertools.chain(start, lines)):
            is_header = header is not None and list(map(folded, cells)) == list(map(folded, header))
            if line >= first_line and not is_header:
                where = f"{path}, line {line}"
                fitted = _fitted(cells, width, layout.delimiter, where)
                yield f"line {line}", dict(zip(columns, fitted, strict=True))
    except _BadQuotesError as error:
        raise InputError(
            f"{path}, line {error.line}: the quotes do not pair up ({error.cause}). "
            'Inside a quoted cell, write a quote as "".'
        ) from None


def _expected_names(reading: Reading) -> set[str]:
    asked = [name for name in (*(reading.text or ()), reading.label) if isinstance(name, str)]
    return set(map(folded, [*asked, *itertools.chain(*USUAL_COLUMNS)]))


def _sample(layout: _Layout, lines: list[str]) -> list[tuple[int, list[str]]]:
    """The records up to the first fault. The lines may end in the middle of one."""
    records = []
    try:
        for record in layout.records(lines):
            records.append(record)
    except _BadQuotesError:
        pass
    return records


def _best_layout(lines: list[str], names: set[str], usual: str) -> _Layout:
    def fit(layout: _Layout) -> tuple[bool, bool, float]:
        sample = _sample(layout, lines)
        first_line, header = _header(sample, names)
        is_named = header is not None and bool(names & set(map(folded, header)))
        width = len(header) if header else _usual_width(sample)
        fitting = sum(len(cells) == width for line, cells in sample if line >= first_line)
        # Without a header to go by, only rows that nearly all agree show a delimiter.
        is_table = width > 1 and (header is not None or fitting > 0.9 * len(sample))
        return is_named, is_table, fitting if is_table else layout.delimiter == usual

    best = max(map(_Layout, _DELIMITERS), key=fit)
    # Tab-separated files often use no quoting, and a quote in them is part of the text.
    unquoted = _Layout("\t", quoted=False)
    return unquoted if fit(unquoted)[1] and fit(unquoted) > fit(best) else best


def _usual_width(sample: list[tuple[int, list[str]]]) -> int:
    return max(Counter(len(cells) for _, cells in sample).most_common(1), default=(1, 0))[0]


def _header(sample: list[tuple[int, list[str]]], names: set[str]) -> tuple[int, list[str] | None]:
    """The line where the table starts, and its column names if it has any."""
    top = sample[:_MOST_TITLE_ROWS]
    named = [record for record in top if names & set(map(folded, record[1]))]
    if named:  # a title may be one of the names too
        return max(named, key=lambda record: sum(bool(cell.strip()) for cell in record[1]))
    width = _usual_width(sample)
    for position, (line, cells) in enumerate(top):
        is_title = width > 1 and sum(bool(cell.strip()) for cell in cells) == 1 and cells[0].strip()
        if not is_title:
            below = [later for _, later in sample[position + 1 :]]
            return (line, cells) if _looks_like_names(cells, below) else (top[0][0], None)
    return (top[0][0] if top else 1), None


def _looks_like_names(cells: list[str], below: list[list[str]]) -> bool:
    for column, cell in enumerate(map(str.strip, cells)):
        is_prose = len(cell.split()) > _MOST_WORDS_IN_A_NAME or cell.endswith((".", "!", "?"))
        recurs = cell and any(row[column : column + 1] == [cell] for row in below if row != cells)
        if is_prose or recurs or NUMBER.fullmatch(cell):
            return False
    return True


def _column_names(header: list[str]) -> list[str]:
    """A column with no name, or with that of an earlier one, goes by its position."""
    names: list[str] = []
    for position, name in enumerate(map(str.strip, header)):
        names.append(name if name and name not in names else str(position))
    return names


def _fitted(cells: list[str], width: int, delimiter: str, where: str) -> list[str]:
    if width == 1:  # a list of texts, which nobody quoted
        return [delimiter.join(cells)]
    if any(cell.strip() for cell in cells[width:]):
        raise InputError(
            f"{where} has {len(cells)} cells, but the table has {width} columns. "
            f"Put text that holds {delimiter!r} in double quotes."
        )
    return [*cells, *[""] * width][:width]
