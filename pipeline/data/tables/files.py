"""Reads .txt, .csv, .jsonl and .parquet files as tables."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from pipeline.core.decoding import decoded
from pipeline.core.errors import InputError
from pipeline.data.arrays.stored import reading_file
from pipeline.data.limits import LONGEST_LINE, check_unpacked_size
from pipeline.data.options import CONLL_SUFFIXES
from pipeline.data.reading import Reading
from pipeline.data.tables.conll import conll_rows, is_conll
from pipeline.data.tables.delimited import delimited_rows
from pipeline.data.tables.table import Row, Table

_REMEDY = "Save it as UTF-8, or name its encoding, as in data.encoding=cp1252."
_PARQUET_ROWS_AT_ONCE = 1024


def read_table(path: Path, reading: Reading, most_bytes: int = -1) -> Table:
    """Opens a table. In a JSONL file, only lines that start in the first `most_bytes` are read."""
    notes: list[str] = []
    names: dict[str, Sequence[str]] = {}
    suffix = path.suffix.lower()
    # Spreadsheets save tab-separated tables as .txt.
    has_columns = any(item is not None for item in (reading.label, reading.text, reading.header))
    may_be_conll = suffix in (".txt", ".tsv", *CONLL_SUFFIXES) and reading.header is None
    if may_be_conll and is_conll(text := read_lines(path, reading), path):
        table = Table(str(path), conll_rows(text, path), has_end=True)
        table.label = table.find("ner_tags")
        return table
    if suffix in (".csv", ".tsv") or (suffix == ".txt" and has_columns):
        rows = delimited_rows(read_lines(path, reading), path, reading, notes)
    elif reading.header is not None:
        raise InputError(
            f"`header` has no effect on {path}, which has no header row. Leave it out."
        )
    elif suffix == ".txt":
        lines = enumerate(read_lines(path, reading), 1)
        rows = ((f"line {number}", {"text": line}) for number, line in lines if line.strip())
    elif suffix == ".parquet":
        rows = _parquet_rows(path, names)
    else:
        rows = _json_rows(read_lines(path, reading, most_bytes), path)
    return Table(str(path), rows, notes, has_end=True, class_names=names)


def read_lines(path: Path, reading: Reading, most_bytes: int = -1) -> list[str]:
    with reading_file(path), path.open("rb") as file:
        content = file.read(most_bytes)
        is_wide = b"\0" in content  # in UTF-16 a line break is not a single byte
        content += file.read() if is_wide else file.readline(most_bytes)
        if file.read(1) and not content.endswith(b"\n"):  # a corpus may be one line
            content = content.rpartition(b" ")[0] or content
    # DOS tools end files with these
    text = decoded(content, path, _REMEDY, reading.encoding).rstrip("\0\x1a")
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    for number, line in enumerate(lines):
        if len(line) > LONGEST_LINE:
            raise InputError(f"{path}, line {number + 1} is over {LONGEST_LINE:,} characters")
        if "\0" in line:
            raise InputError(f"{path}, line {number + 1} holds a NUL character. {_REMEDY}")
        # Joined files have a byte order mark at each joint.
        lines[number] = line.lstrip("\ufeff") + "\n"
    return lines


def _parquet_rows(path: Path, class_names: dict[str, Sequence[str]]) -> Iterator[Row]:
    """The rows.

    It also fills `class_names` from the metadata of Hugging Face's datasets library.
    """
    import pyarrow
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            check_unpacked_size(path, sum(group.total_byte_size for group in groups))
            index = (file.schema_arrow.pandas_metadata or {}).get("index_columns", ())
            columns = [name for name in file.schema_arrow.names if name not in index]
            for name in columns:
                with suppress(LookupError, TypeError, ValueError):
                    about = json.loads(file.schema_arrow.metadata[b"huggingface"])
                    class_names[name] = about["info"]["features"][name]["feature"]["names"]
            batches = file.iter_batches(_PARQUET_ROWS_AT_ONCE, columns=columns, use_threads=False)
            rows = (cells for batch in batches for cells in batch.to_pylist())
            for number, cells in enumerate(rows, 1):
                yield f"row {number}", cells
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"cannot read {path} as Parquet: {error}") from error


def _json_rows(lines: Iterable[str], path: Path) -> Iterator[Row]:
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
