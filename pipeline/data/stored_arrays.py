"""Arrays that stay in their file, and are read a sample at a time."""

from __future__ import annotations

import math
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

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

    def mapped(self, offset: int, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
        """An array in Fortran order, whose samples are spread over the whole file."""
        with reading_file(self.path):
            self._reach(offset + math.prod(shape) * dtype.itemsize)
            self._file.flush()
            return np.memmap(self._file, dtype, "r", offset, shape, "F")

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


class StoredArray:
    """Like a tensor, as far as its shape and the reading of one row go."""

    def __init__(
        self,
        content: FileBytes,
        offset: int,
        dtype: np.dtype | torch.dtype,
        shape: tuple[int, ...],
        fortran_order: bool = False,
    ) -> None:
        self.shape = torch.Size(shape)
        self.dtype = dtype
        self._content, self._offset, self._fortran_order = content, offset, fortran_order
        self._mapped: np.ndarray | None = None

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, row: int) -> Tensor:
        if self._fortran_order and isinstance(self.dtype, np.dtype):
            if self._mapped is None:
                self._mapped = self._content.mapped(self._offset, self.dtype, tuple(self.shape))
            return from_numpy(np.array(self._mapped[row]))
        size = self.shape[1:].numel() * self.dtype.itemsize
        content = self._content.read(self._offset + row * size, size)
        if isinstance(self.dtype, torch.dtype):
            return from_bytes(content, self.dtype, self.shape[1:])
        return from_numpy(np.frombuffer(content, self.dtype).reshape(self.shape[1:]))


Rows = Tensor | StoredArray


def from_numpy(array: np.ndarray) -> Tensor:
    is_wide = array.dtype.kind == "f" and array.dtype.itemsize > 8  # torch has no long double
    native = np.dtype(np.float64) if is_wide else array.dtype.newbyteorder("=")
    return torch.from_numpy(np.require(array, native, ["C", "W"]))


def from_bytes(content: bytearray | memoryview, dtype: torch.dtype, shape: torch.Size) -> Tensor:
    if not shape.numel():
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(content, dtype=torch.uint8).clone().view(dtype).reshape(shape)
