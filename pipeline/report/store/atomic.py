"""Writes files so that readers see the old one or the new one, also after a power cut."""

from __future__ import annotations

import errno
import os
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

from pipeline.core.errors import CannotWriteError

_PARTIAL_FILES = ".*.partial"
_CANNOT_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS)  # some mounted stores have no fsync
_REPLACE_ATTEMPTS, _REPLACE_PAUSE_SECONDS = 20, 0.05


def write_text(path: Path, text: str) -> None:
    """Readers see the old file or the new one, never a part."""
    partial = partial_file(path.parent)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("x", encoding="utf-8", errors="backslashreplace", newline="") as file:
            file.write(text)
            file.flush()
            sync(file.fileno())  # NFS may admit to a full disk only here
        _replace(partial, path)
    except OSError as error:
        raise CannotWriteError(path, error) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def partial_file(folder: Path) -> Path:
    """Process ids repeat across the hosts of a shared disk, and the final name may be long."""
    return folder / _PARTIAL_FILES.replace("*", uuid.uuid4().hex)


def remove_partial_files(folder: Path, older_than_seconds: float | None = None) -> None:
    """Those of writers that were killed. Give an age where others may be writing now."""
    for path in folder.glob(_PARTIAL_FILES):
        with suppress(OSError):
            if not older_than_seconds or time.time() - path.stat().st_mtime > older_than_seconds:
                path.unlink()


def sync_folder(folder: Path) -> None:
    """Put on disk the files that libraries have written here, and their names."""
    files = [path for path in folder.glob("*") if path.is_file()]
    for path in [*files, folder] if files else []:
        try:
            descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
        except PermissionError:  # Windows opens no folder
            continue
        try:
            sync(descriptor)
        except OSError as error:
            raise CannotWriteError(path, error) from error
        finally:
            os.close(descriptor)


def sync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise


def _replace(partial: Path, path: Path) -> None:
    """Windows refuses for as long as a reader has the old file open."""
    for _ in range(_REPLACE_ATTEMPTS if sys.platform == "win32" else 0):
        with suppress(PermissionError):
            partial.replace(path)
            return
        time.sleep(_REPLACE_PAUSE_SECONDS)
    partial.replace(path)
