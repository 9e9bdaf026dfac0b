"""Reads .txt, .csv and .jsonl files as tables, a line at a time."""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Iterator
from pathlib import Path

from pipeline.data.delimited import delimited_rows
from pipeline.data.limits import LONGEST_LINE
from pipeline.data.reading import Reading
from pipeline.data.text import Row, TextTable
from pipeline.errors import InputError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_SAMPLE_BYTES = 2**20
_UNDECODED = re.compile("[\udc80-\udcff]")


def read_table(path: Path, reading: Reading) -> TextTable:
    notes: list[str] = []
    lines = _lines(path, reading.encoding or _encoding(path, notes))
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv") or (suffix == ".txt" and _asks_for_columns(reading)):
        rows = delimited_rows(lines, path, reading, notes)
    elif suffix == ".txt":
        rows = ((f"line {n}", {"text": line}) for n, line in enumerate(lines, 1) if line.strip())
    else:
        rows = _json_rows(lines, path)
    return TextTable(str(path), rows, notes)


def _asks_for_columns(reading: Reading) -> bool:
    """Spreadsheets save tab-separated tables as .txt."""
    return reading.label is not None or reading.text is not None


def _encoding(path: Path, notes: list[str]) -> str:
    with path.open("rb") as file:
        start = file.read(_SAMPLE_BYTES)
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 8 and min(even, odd) < max(even, odd) / 8:
        return "utf-16-le" if odd > even else "utf-16-be"
    text = start.decode("utf-8", "ignore")
    # Western text has its accents one or two at a time; other alphabets fill whole words.
    if text.isascii() and len(text) < len(start) - 3 * (len(start) == _SAMPLE_BYTES):
        is_western = not re.search(rb"[\xc0-\xff]{4}|[\x80-\x84\x86-\x90\x9d][a-z]", start)
        if is_western:
            notes.append("it is not UTF-8, and was read as Windows-1252. `encoding` sets another")
            return "cp1252"
    return "utf-8"


def _lines(path: Path, encoding: str) -> Iterator[str]:
    """Every kind of line end becomes a newline."""
    remedy = "Save it as UTF-8, or set `encoding`."
    try:
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE), ""), 1):
                if len(line) == LONGEST_LINE:
                    raise InputError(f"{path}, line {number} is over {LONGEST_LINE:,} characters")
                if _UNDECODED.search(line):
                    raise InputError(f"{path}, line {number} is not {encoding} text. {remedy}")
                if "\0" in line.rstrip("\0\n"):
                    raise InputError(f"{path}, line {number} holds a NUL character. {remedy}")
                # Files that were joined have a mark at each joint, and DOS tools end with Ctrl-Z.
                yield line.lstrip("\ufeff").rstrip("\x1a").replace("\0", "")
    except UnicodeError as error:
        raise InputError(f"{path} is not {encoding} text. {remedy}") from error
    except LookupError as error:
        raise InputError(f"unknown encoding '{encoding}'. One is utf-8, another cp1252.") from error


def _json_rows(lines: Iterator[str], path: Path) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            value = json.loads(line, strict=False)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "it is nested too deeply")
            raise InputError(
                f"{path}, line {number} is not JSON: {cause}. Each line must hold one whole object."
            ) from error
        if not isinstance(value, dict | str):
            raise InputError(
                f"{path}, line {number} is a {type(value).__name__}. Each line must hold one "
                'object, such as {"text": "..."}.'
            )
        yield f"line {number}", value if isinstance(value, dict) else {"text": value}
