"""Hashes of files, and a cheap way to tell that one has been written to."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

_WORTH_REMEMBERING_BYTES = 2**26


class NoFingerprintError(Exception):
    """Something cannot be identified by its content. The message says what, and why."""


class FileState(NamedTuple):
    """Shows whether a file changed during one run. It is never part of a cache key."""

    size: int
    inode: int
    written_ns: int
    changed_ns: int  # unlike the modification time, this cannot be set back


def state_of(path: Path) -> FileState | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return FileState(status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def known_sha256(file: Path) -> str | None:
    """A file's hash, or None if it cannot be read. A large file's hash is remembered."""
    state = state_of(file)
    with suppress(OSError):
        is_large = state is not None and state.size > _WORTH_REMEMBERING_BYTES
        return _remembered(file.absolute(), state) if is_large else file_sha256(file)
    return None


@lru_cache(maxsize=64)
def _remembered(file: Path, state: FileState) -> str:
    return file_sha256(file)


def folder_sha256(root: Path, files: Iterable[Path]) -> str:
    """One hash of these files' contents and of their paths relative to `root`."""
    lines = sorted(f"{file_sha256(file)}  {file.relative_to(root).as_posix()}\n" for file in files)
    return text_sha256("".join(lines))


def text_sha256(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()


def shown_path(path: Path) -> str:
    """The path, relative if possible, so that two checkouts of a project give the same name."""
    path, here = path.absolute(), Path.cwd()
    return (path.relative_to(here) if path.is_relative_to(here) else path).as_posix()
