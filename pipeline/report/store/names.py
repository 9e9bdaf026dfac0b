"""Which names may become folders and files under an output root."""

from __future__ import annotations

import re
import sys
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from pipeline.core.errors import InputError
from pipeline.report.store.atomic import partial_file

INDEX_FILE = "index.html"

_FOLDER_NAME, _TABLE_NAME = re.compile(r"\w[\w.-]{0,99}"), re.compile(r"\w[\w.-]*")
_MAX_BYTES = 255
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|(com|lpt)[1-9¹²³])(\..*)?", re.IGNORECASE)


def folder_name(name: str) -> str:
    """Experiment names and stage ids. None starts with a dot, as the root's own folders do."""
    if not _FOLDER_NAME.fullmatch(name) or name == INDEX_FILE:
        raise InputError(
            f"{name!r} cannot name a folder. Use up to 100 letters, digits, '_', '-' and '.', "
            "and start with a letter or digit."
        )
    if obstacle := _obstacle(name):
        raise InputError(f"{name!r} cannot name a folder: {obstacle}. Choose another name.")
    return name


def require_table_names(names: Iterable[str]) -> None:
    for name in names:
        if not is_plain(f"{name}.csv"):
            why = _obstacle(f"{name}.csv") if _TABLE_NAME.fullmatch(name) else None
            raise InputError(
                f"the table name {name!r} cannot name a file: "
                f"{why or 'it may hold only letters, digits, _, - and .'}"
            )


def is_plain(name: str) -> bool:
    """Whether it names one entry of a folder, and nothing else."""
    return bool(_TABLE_NAME.fullmatch(name)) and not _obstacle(name)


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


def _obstacle(name: str) -> str | None:
    """Windows' rules hold only there: elsewhere, `aux` is a good id."""
    if len(name.encode()) > _MAX_BYTES:
        return f"it takes more than {_MAX_BYTES} bytes"
    if sys.platform == "win32" and name.endswith("."):
        return "Windows drops a dot at the end"
    if sys.platform == "win32" and _WINDOWS_DEVICE.fullmatch(name):
        return "Windows keeps it for a device"
    return None


def _ignores_case(folder: Path) -> bool:
    """Tried, since it depends on the volume and not on the system."""
    with partial_file(folder) as probe:
        probe.touch()
        return probe.with_name(probe.name.upper()).exists()
