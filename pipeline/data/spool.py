"""Keeps what has been read in a temporary file, so that memory does not grow with it."""

from __future__ import annotations

import tempfile
import weakref
from array import array


class Spool:
    """A list of byte strings on disk."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as this object
        weakref.finalize(self, self._file.close)
        self._ends = array("q", [0])

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> bytearray:
        content = bytearray(self._ends[index + 1] - self._ends[index])
        self._file.seek(self._ends[index])
        self._file.readinto(content)
        return content

    def append(self, content: bytes) -> None:
        if self._file.tell() != self._ends[-1]:
            self._file.seek(self._ends[-1])
        self._ends.append(self._ends[-1] + self._file.write(content))
