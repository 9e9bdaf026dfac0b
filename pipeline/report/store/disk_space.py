"""Tells whether a report's disk is full, and keeps enough space on it to record that."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from pipeline.core.errors import CannotWriteError, lack_of_room
from pipeline.report.store.atomic import partial_file

_RESERVE_FILE, _FULL_FILE = ".reserve", ".full"
_RESERVE_BYTES = 256 * 1024  # for a manifest and an index
_PROBE_BYTES = 4096


def reserve(folder: Path) -> None:
    with suppress(OSError):  # the next real write will report it
        (folder / _RESERVE_FILE).write_bytes(os.urandom(_RESERVE_BYTES))  # a disk may compress


def release(folder: Path) -> None:
    for name in (_RESERVE_FILE, _FULL_FILE):
        with suppress(OSError):
            (folder / name).unlink()


def mark_full(folder: Path) -> None:
    """Tells a sweep's other processes that the disk is full. A rename needs no free space."""
    with suppress(OSError):
        (folder / _RESERVE_FILE).rename(folder / _FULL_FILE)


def is_marked_full(folder: Path) -> bool:
    return (folder / _FULL_FILE).exists()


def obstacle(folder: Path) -> OSError | None:
    """Tries to write a small file in the folder, and returns the error if that fails."""
    with suppress(OSError), partial_file(folder) as probe:
        fault = _obstacle_to_growth(probe)
    return fault


def shortage(
    folder: Path, stage_folder: Path | None, error: BaseException | None = None
) -> CannotWriteError | None:
    """Finds out whether a full disk under `folder` is what stopped a stage.

    torch reports a full disk as a broken archive, or aborts, so this also tries to write. That
    damages the files in `stage_folder`, which are about to be discarded anyway.
    """
    files = [path for path in stage_folder.glob("*") if path.is_file()] if stage_folder else []
    for path in (path for path in files if not path.is_symlink() and path.stat().st_nlink == 1):
        if fault := lack_of_room(_obstacle_to_growth(path)):
            return CannotWriteError(path, fault)
    if fault := lack_of_room(obstacle(folder)):
        return CannotWriteError(folder, fault)
    if fault := lack_of_room(error):
        # A failed `write` names no file. If the stage had started a file here, name that.
        named = Path(str(fault.filename)) if fault.filename else next(iter(files), None)
        if named and named.absolute().is_relative_to(folder.absolute()):
            return CannotWriteError(named, fault)
    return None


def _obstacle_to_growth(path: Path) -> OSError | None:
    try:
        with path.open("ab") as file:
            file.write(os.urandom(_PROBE_BYTES))
    except OSError as error:
        return error
    return None
