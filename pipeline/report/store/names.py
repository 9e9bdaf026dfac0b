"""Which names may become folders and files under an output root."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from pipeline.core.errors import InputError
from pipeline.report.store.atomic import partial_file

INDEX_FILE = "index.html"

_PLAIN_NAME = re.compile(r"\w[\w.-]*")
_MAX_BYTES = 255


def folder_name(name: str) -> str:
    """Checks an experiment name or stage id. A leading dot is kept for the root's own folders."""
    if not is_plain(name) or len(name) > 100 or name == INDEX_FILE:
        raise InputError(
            f"{name!r} cannot name a folder. Use up to 100 letters, digits, '_', '-' and '.', "
            "and start with a letter or digit."
        )
    return name


def require_table_names(names: Iterable[str]) -> None:
    for name in names:
        if not is_plain(f"{name}.csv"):
            raise InputError(
                f"the table name {name!r} cannot name a file. Use a few letters, digits, _, - and ."
            )


def is_plain(name: str) -> bool:
    """Whether it names one entry of a folder, and nothing else."""
    return bool(_PLAIN_NAME.fullmatch(name)) and len(name.encode()) <= _MAX_BYTES


def require_distinct(names: Iterable[str], folder: Path) -> None:
    """Refuses names that would be one file on the disk of `folder`, as on macOS by default."""
    seen: dict[str, str] = {}
    for name in names:
        twin = seen.setdefault(unicodedata.normalize("NFC", name).casefold(), name)
        if twin != name and _ignores_case(folder):
            raise InputError(
                f"{twin!r} and {name!r} would share a file, since the disk of {folder} "
                "ignores case. Rename one."
            )


def _ignores_case(folder: Path) -> bool:
    """Tests it with a file, since it depends on the volume and not on the operating system."""
    with partial_file(folder) as probe:
        probe.touch()
        return probe.with_name(probe.name.upper()).exists()
