"""The cache's folder. It only ever removes files whose names it chose itself."""

from __future__ import annotations

import os
import re
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pipeline.cache.claims import Claim, partial_path, sweep
from pipeline.cache.entry import Entry, Record, seal

DEFAULT_FOLDER = ".cache"  # within the output root

_ENTRY = re.compile(r"([0-9a-f]{64})\.entry")


@dataclass(frozen=True)
class Listed:
    key: str
    size_bytes: int
    used_ns: int


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def has(self, key: str) -> bool:
        return os.path.isdir(self._path(key))  # noqa: PTH112 - Path.is_dir can raise

    def entry(self, key: str) -> Entry:
        return Entry(self._path(key), key)

    def claim(self, key: str) -> Claim:
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        self.folder.mkdir(mode=0o700, exist_ok=True)
        sweep(self.folder)
        _unlink_stray(self._path(key))
        return Claim(self.folder, key)

    def commit(self, draft: Path, record: Record, limit_bytes: float) -> bool:
        """Turn a folder of files into an entry. False if it alone is over the limit."""
        seal(draft, record)
        if _size(draft) > limit_bytes:
            return False
        try:
            draft.rename(self._path(record.key))
        except OSError:
            if not self.has(record.key):  # else another run was first
                raise
        self.mark_used(record.key)
        self.trim(limit_bytes)
        return True

    def mark_used(self, key: str) -> None:
        now = time.time_ns()  # the file system's own clock is too coarse to give an order
        with suppress(OSError):
            os.utime(self._path(key), ns=(now, now))

    def listing(self) -> list[Listed]:
        """The entries, the most recently used first."""
        found = []
        for path in self.folder.iterdir() if self.folder.is_dir() else ():
            if (name := _ENTRY.fullmatch(path.name)) and not path.is_symlink() and path.is_dir():
                with suppress(OSError):  # removed since it was listed
                    found.append(Listed(name[1], _size(path), path.stat().st_mtime_ns))
        return sorted(found, key=lambda item: item.used_ns, reverse=True)

    def trim(self, limit_bytes: float) -> None:
        """Remove the least recently used entries until the rest fit."""
        total = 0
        for item in self.listing():
            total += item.size_bytes
            if total > limit_bytes:
                with suppress(OSError):
                    self.remove(item.key)

    def remove(self, key: str) -> None:
        """Removes an entry. It is renamed first, so that no reader sees only part of it."""
        leaving = partial_path(self.folder, key)
        with suppress(FileNotFoundError):
            self._path(key).rename(leaving)
        shutil.rmtree(leaving, ignore_errors=True)

    def clear(self) -> list[Listed]:
        """Removes and returns every entry, except those that a live run is still writing."""
        removed = self.listing()
        for item in removed:
            self.remove(item.key)
        if self.folder.is_dir():
            for path in self.folder.iterdir():
                if _ENTRY.fullmatch(path.name):
                    _unlink_stray(path)
            sweep(self.folder)
        return removed

    def _path(self, key: str) -> Path:
        return self.folder / f"{key}.entry"


def _unlink_stray(path: Path) -> None:
    """Removes a file or link in an entry's place, which would block that entry for ever."""
    if path.is_symlink() or not path.is_dir():
        with suppress(FileNotFoundError, IsADirectoryError, PermissionError):
            path.unlink()


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
