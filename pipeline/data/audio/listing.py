"""Finds the audio files that a path stands for, and their labels in a table.

A table names a file by its path from the table's folder, or by its name with or without the suffix.
A row with no file is refused, and so is a file in the folder with no row.
"""

from __future__ import annotations

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from pipeline.core.errors import InputError, clipped, did_you_mean, with_home
from pipeline.data.audio.features import takes_audio
from pipeline.data.audio.files import is_audio
from pipeline.data.images.files import find_files
from pipeline.data.options import AUDIO_SUFFIXES, TABLE_SUFFIXES
from pipeline.data.reading import Reading
from pipeline.data.tables.features import holds_features
from pipeline.data.tables.files import read_lines, read_table
from pipeline.data.tables.table import Table, as_text, cell_of, folded, label_of

_USUAL_LABELS = ("text", "transcript", "transcription", "sentence", "label")
_LIBRISPEECH = ".trans.txt"

Entry = tuple[str, str, str]  # where it stands, a file's name, and its label


@dataclass
class Listing:
    root: Path
    files: list[Path]
    labels: dict[Path, tuple[str, str]] | None = None  # each file's label, and where it was read
    notes: list[str] = field(default_factory=list)
    has_folders: bool = False  # whether subfolders may be classes


def audio_under(folder: Path) -> tuple[list[Path], list[Path]]:
    """The audio files under a folder, and its other files."""
    images, others = find_files(folder)
    return list(filter(is_audio, others)), [*(it for it in others if not is_audio(it)), *images]


def is_audio_folder(folder: Path, reading: Reading) -> bool:
    """Whether to read a folder as audio. If it also has images, the model's input decides."""
    images, others = find_files(folder)
    has_audio = any(map(is_audio, others))
    return takes_audio(reading.facts) if has_audio == bool(images) else has_audio


def lists_audio(path: Path, reading: Reading) -> bool:
    """Whether a table lists audio to read. A table of texts or features may name its files too."""
    facts = reading.facts
    if "input_ids" in (facts.main_input, *(it.name for it in facts.specs)):
        return False
    try:
        table = read_table(path, reading)
        cells = [it for _, row in table.head for it in row.values()]
        has_numbers = holds_features(table, reading)
    except InputError:  # its header may be clear once its cells are known to be files
        return takes_audio(facts)
    names_files = any(is_audio(as_text(it)) for it in cells)
    if takes_audio(facts):
        return names_files or not has_numbers or any(isinstance(it, Mapping) for it in cells)
    return names_files and not has_numbers and reading.text is None


def list_clips(path: Path, reading: Reading) -> Listing:
    if not path.is_dir() and not is_audio(path):
        return _of_table(path, reading)
    root = path if path.is_dir() else path.parent
    files, others = audio_under(root) if path.is_dir() else ([path], [])
    if not files:
        raise InputError(f"{path} holds no audio files ({', '.join(AUDIO_SUFFIXES)})")
    listing = Listing(root, files, has_folders=not reading.unlabelled)
    tables = [it for it in others if it.suffix.lower() in TABLE_SUFFIXES]
    sources = [it for it in tables if it.name.endswith(_LIBRISPEECH)]
    finder = _Finder(root)
    if reading.label is not None:
        source, column = _label_table(root, tables, reading)
        sources = [source]
        listing.labels = finder.labels(_entries(source, column, reading, finder, listing), source)
    elif sources and not reading.unlabelled:
        listing.labels = {}
        for source in sources:
            listing.labels |= finder.labels(_plain_entries(source, reading), source)
    elif tables:
        name = tables[0].relative_to(root)
        listing.notes.append(f"{name} is not used. If it holds the labels, set data.label={name}")
    if listing.labels is not None:
        labelled = {file.resolve(): label for file, label in listing.labels.items()}
        if unlisted := [file for file in files if file.resolve() not in labelled]:
            raise InputError(
                f"{len(unlisted)} audio file(s) have no row in {sources[0].name}, such as "
                f"{unlisted[0]}. Add the rows, or read only the files that it lists, with "
                f"data.path={sources[0]}."
            )
        listing.labels = {file: labelled[file.resolve()] for file in files}
    if rest := sorted({*others} - {*tables, *sources}):
        listing.notes.append(f"left out {len(rest)} file(s) that are not audio, such as {rest[0]}")
    return listing


def _of_table(path: Path, reading: Reading) -> Listing:
    listing, finder = Listing(path.parent, []), _Finder(path.parent)
    is_labelled = reading.label is not None or path.name.endswith(_LIBRISPEECH)
    labels = finder.labels(
        _entries(path, reading.label, reading, finder, listing, is_labelled), path
    )
    listing.files, listing.labels = list(labels), labels if is_labelled else None
    return listing


def _label_table(
    root: Path, tables: Sequence[Path], reading: Reading
) -> tuple[Path, str | int | None]:
    """`label` names a table, or a column of the only one."""
    label = str(reading.label)
    if named := next(filter(Path.is_file, (root / label, with_home(label))), None):
        return named, reading.text[0] if reading.text else None
    tables = [it for it in tables if it.suffix.lower() != ".txt"] or tables
    if len(tables) != 1 or label.lower().endswith(TABLE_SUFFIXES):
        names = [it.relative_to(root).as_posix() for it in tables]
        raise InputError(
            f"`label` is '{label}', which is not a file in {root}. It can name a column only if "
            f"the folder has exactly one table, and it has {len(tables)}. "
            f"{did_you_mean(label, names)}".strip()
        )
    return tables[0], reading.label


def _entries(
    path: Path,
    column: str | int | None,
    reading: Reading,
    finder: _Finder,
    listing: Listing,
    is_labelled: bool = True,
) -> Iterator[Entry]:
    if column is None and _is_plain(path, reading):
        yield from _plain_entries(path, reading, is_labelled)
        return
    table, label = _with_header(path, column, reading, finder)
    files = _column_of_files(table, None if column is None else label, reading, finder)
    others = [name for name in table.columns if name != files]
    if is_labelled and label is None:
        if len(others) != 1:
            raise InputError(
                f"{path} has the columns {table.shown_columns}. Say which holds the labels "
                "with data.text=NAME."
            )
        label = others[0]
        listing.notes.append(f"the labels are the only other column of {path.name}")
    if label is not None and not is_labelled:
        listing.notes.append(
            f"the column '{label}' is not used. For labels, set data.label={label}"
        )
    for place, cells in table:
        where = f"{path}, {place}"
        if as_text(cells.get("offset")).strip("0.,"):  # as NeMo's manifests mark a segment
            raise InputError(
                f"{where} has an offset, but files are read whole. Save each segment as a file."
            )
        text = label_of(cells, label, where) if label and is_labelled else ""
        yield where, as_text(cell_of(cells, files, where)), as_text(text)
    listing.notes += table.notes


def _column_of_files(table: Table, label: str | None, reading: Reading, finder: _Finder) -> str:
    """The column that names the files. A tie is refused, since ids can look like numbered clips."""
    if reading.inputs:
        return table.column(reading.inputs[0])
    path = Path(table.name)
    cells = {it: list(map(as_text, table.filled(it))) for it in table.columns if it != label}
    named = [name for name, own in cells.items() if any(map(is_audio, own))]
    if len(named) == 1:
        return named[0]
    found = {
        name: [file for it in cells[name] for file in finder.find(it, path)[:1]]
        for name in named or cells
    }
    most = max(map(len, map(set, found.values())), default=0)
    if not (named or most):
        raise InputError(
            f"no column of {path} names audio files. It has {table.shown_columns}. If it holds the "
            "sound itself, save each clip as a file."
        )
    first, *others = (name for name, own in found.items() if len(set(own)) == most)
    if other := next((it for it in others if found[it] != found[first]), None):
        raise InputError(
            f"in {path}, both '{clipped(first)}' and '{clipped(other)}' could name the clips. Say "
            "which with data.inputs=NAME."
        )
    return first


def _with_header(
    path: Path, column: str | int | None, reading: Reading, finder: _Finder
) -> tuple[Table, str | None]:
    """The table, and its column of labels if that is named or has a usual name."""

    def read(label: str | int | None, **more: bool) -> Table:
        return read_table(path, reading.model_copy(update={"label": label, "text": None, **more}))

    for name in _USUAL_LABELS if column is None else [column]:
        table = read(name if isinstance(name, str) else _USUAL_LABELS[0])
        if found := table.find(name):
            break
    is_named = reading.header is not None or (found and isinstance(name, str))
    if not is_named and any(is_audio(it) or finder.find(it, path) for it in table.columns):
        table, found = read(None, header=False), None
    return table, found if column is None else table.column(column)


def _is_plain(path: Path, reading: Reading) -> bool:
    """Whether the file has a name and a transcript on each line, with no spreadsheet header."""
    if path.suffix.lower() != ".txt":
        return not path.suffix
    first = next((line for line in read_lines(path, reading) if line.strip()), "")
    return not any(folded(cell) in _USUAL_LABELS for cell in first.split("\t")[1:])


def _plain_entries(path: Path, reading: Reading, is_labelled: bool = True) -> Iterator[Entry]:
    """A name and its transcript on each line, as LibriSpeech and Kaldi write them."""
    for number, line in enumerate(map(str.strip, read_lines(path, reading)), 1):
        if line:
            name, *text = line.split("\t" if "\t" in line else None, 1) if is_labelled else [line]
            yield f"{path}, line {number}", name.strip(), "".join(text).strip()


class _Finder:
    """Finds a file by its path from the table's folder, or by its name with or without suffix."""

    def __init__(self, root: Path) -> None:
        self._root = root

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        """The files by name.

        This is lazy, since a table of full paths needs no search of the folder.
        """
        files = defaultdict(list)
        for file in audio_under(self._root)[0]:
            for name in (file.name, file.stem):
                files[_composed(name)].append(file)
        return files

    def find(self, name: str, table: Path) -> list[Path]:
        name = name.replace("\\", "/")
        direct = table.parent / name
        if is_audio(name) and os.path.isfile(direct):  # noqa: PTH113 - a cell may be no valid path
            return [direct]
        *folders, last = _composed(name).split("/")
        # A folder that is given must be the file's: `train/1.wav` is not `test/1.wav`.
        found = self._by_name.get(last, [])
        return [it for it in found if folders[-1:] in ([], [_composed(it.parent.name)])]

    def labels(self, entries: Iterator[Entry], table: Path) -> dict[Path, tuple[str, str]]:
        labels: dict[Path, tuple[str, str]] = {}
        absent = []
        for where, name, label in entries:
            if len(found := self.find(name, table)) > 1:
                raise InputError(
                    f"{where}: '{name}' could be {found[0]} or {found[1]}. Give its path from "
                    "the table's folder."
                )
            if not found:
                shown = name if is_audio(name) else clipped(name)
                absent.append(f"{where}: there is no audio file '{shown}'")
            elif (first := labels.setdefault(found[0], (label, where)))[0] != label:
                raise InputError(f"{where}: '{name}' has another label in {first[1]}")
        if absent:
            more = f", nor one for {len(absent) - 1} more row(s)" * (len(absent) > 1)
            raise InputError(f"{absent[0]}{more}. Correct the name, or remove the row.")
        return labels


def _composed(name: str) -> str:
    """Normalises accents, which macOS stores apart from their letters in file names."""
    return unicodedata.normalize("NFC", name)
