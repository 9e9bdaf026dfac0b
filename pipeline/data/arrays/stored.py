"""Arrays that stay in their file, and are read a sample at a time."""

from __future__ import annotations

import functools
import math
import os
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
    """Reads parts of a file. A memory map is avoided, since its pages count as process memory.

    A compressed `member` of an archive is unpacked to a temporary file as far as it is read.
    """

    def __init__(self, path: Path, member: IO[bytes] | None = None) -> None:
        self.path, self._member = path, member
        self._file = tempfile.TemporaryFile() if member else path.open("rb")  # noqa: SIM115
        for file in filter(None, (self._file, member)):
            weakref.finalize(self, file.close)

    def rows(self, offset: int, dtype: np.dtype, shape: tuple[int, ...], order: Any) -> StoredArray:
        """The array that starts at `offset`, to be read a row at a time."""
        size = math.prod(shape[1:]) * dtype.itemsize

        @functools.cache
        def mapped() -> np.ndarray:  # in Fortran order a sample is spread over the whole file
            self._reach(offset + shape[0] * size)
            return np.memmap(self._file, dtype, "r", offset, shape, "F")

        def row(index: int) -> Tensor:
            with reading_file(self.path):
                if order == "F":
                    return from_numpy(np.array(mapped()[index]))
                self._reach(offset + (index + 1) * size)
                self._file.seek(offset + index * size)
                return from_numpy(np.frombuffer(self._file.read(size), dtype).reshape(shape[1:]))

        return StoredArray(torch.Size(shape), dtype, row)

    def _reach(self, end: int) -> None:
        while self._file.seek(0, os.SEEK_END) < end:
            if not (self._member and self._file.write(self._member.read(_CHUNK_BYTES))):
                raise EOFError("it is cut short")


@dataclass(frozen=True)
class StoredArray:
    """An array on disk. Like a tensor, it has a shape and gives one row at a time."""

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
