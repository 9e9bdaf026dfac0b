"""Arrays that stay in their file, and are read a sample at a time."""

from __future__ import annotations

import functools
import math
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from pipeline.core.errors import InputError

_CHUNK_BYTES = 2**22


@contextmanager
def reading_file(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (ValueError, OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot read {path}: {error}") from error


class FileBytes:
    """Plain reads and no memory map, whose pages would all count as this process's memory."""

    def __init__(self, path: Path, file: IO[bytes] | None = None) -> None:
        self.path = path
        self._file = file or path.open("rb", buffering=0)
        weakref.finalize(self, self._file.close)

    def read(self, offset: int, size: int) -> bytearray:
        with reading_file(self.path):
            self._reach(offset + size)
            self._file.seek(offset)
            content = bytearray(self._file.read(size))
        if len(content) < size:
            raise InputError(f"cannot read {self.path}: it is cut short")
        return content

    def rows(self, offset: int, dtype: np.dtype, shape: tuple[int, ...], order: Any) -> StoredArray:
        """Of the array that starts at `offset`."""
        size = math.prod(shape[1:]) * dtype.itemsize

        def row(index: int) -> np.ndarray:
            return np.frombuffer(self.read(offset + index * size, size), dtype).reshape(shape[1:])

        @functools.cache
        def mapped() -> np.ndarray:  # in Fortran order a sample is spread over the whole file
            with reading_file(self.path):
                self._reach(offset + shape[0] * size)
                self._file.flush()
                return np.memmap(self._file, dtype, "r", offset, shape, "F")

        read = row if order == "C" else lambda index: np.array(mapped()[index])
        return StoredArray(torch.Size(shape), dtype, lambda index: from_numpy(read(index)))

    def _reach(self, end: int) -> None:
        pass


class UnpackedBytes(FileBytes):
    """A compressed member of an archive, unpacked to a temporary file as far as it is read."""

    def __init__(self, path: Path, member: IO[bytes]) -> None:
        super().__init__(path, tempfile.TemporaryFile())  # noqa: SIM115 - closed with this object
        weakref.finalize(self, member.close)
        self._member = member
        self._unpacked = 0

    def _reach(self, end: int) -> None:
        while self._unpacked < end and (chunk := self._member.read(_CHUNK_BYTES)):
            self._file.seek(self._unpacked)
            self._unpacked += self._file.write(chunk)


@dataclass(frozen=True)
class StoredArray:
    """Like a tensor, as far as its shape and the reading of one row go."""

    shape: torch.Size
    dtype: np.dtype | torch.dtype
    read: Callable[[int], Tensor]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, row: int) -> Tensor:
        return self.read(row)


Rows = Tensor | StoredArray


def from_numpy(array: np.ndarray) -> Tensor:
    is_wide = array.dtype.kind == "f" and array.dtype.itemsize > 8  # torch has no long double
    native = np.dtype(np.float64) if is_wide else array.dtype.newbyteorder("=")
    return torch.from_numpy(np.require(array, native, ["C", "W"]))
