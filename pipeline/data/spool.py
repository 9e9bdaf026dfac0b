"""Keeps what has been read in a temporary file, so that memory does not grow with it."""

from __future__ import annotations

import tempfile
import weakref
from array import array
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from pipeline.data.batch import raw_bytes

Layout = tuple[tuple[torch.dtype, torch.Size], ...]

_MOST_KEPT_BYTES = 2**30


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

    @property
    def size_bytes(self) -> int:
        return self._ends[-1]


class TensorSpool(Spool):
    """Each item is the tensors of one sample."""

    def __init__(self) -> None:
        super().__init__()
        self.layouts: list[Layout] = []
        self._distinct: dict[Layout, Layout] = {}

    def append_tensors(self, tensors: Sequence[Tensor]) -> None:
        layout = tuple((tensor.dtype, tensor.shape) for tensor in tensors)
        self.layouts.append(self._distinct.setdefault(layout, layout))
        self.append(b"".join(map(raw_bytes, tensors)))

    def tensors(self, index: int) -> list[Tensor]:
        content, tensors = memoryview(self[index]), []
        for dtype, shape in self.layouts[index]:
            tensors.append(torch.empty(shape, dtype=dtype))
            size = tensors[-1].nbytes
            tensors[-1].view(-1).view(torch.uint8).numpy().data[:] = content[:size]
            content = content[size:]
        return tensors


class KeptInputs:
    """Keeps up to 1 GiB of decoded inputs on disk, since a run reads each file many times."""

    def __init__(self) -> None:
        self._spool = TensorSpool()
        self._places: dict[int, tuple[int, tuple[str, ...]]] = {}  # in the spool, and the names

    def get(self, index: int, decode: Callable[[int], dict[str, Tensor]]) -> dict[str, Tensor]:
        if index in self._places:
            position, names = self._places[index]
            return dict(zip(names, self._spool.tensors(position), strict=True))
        inputs = decode(index)
        if self._spool.size_bytes < _MOST_KEPT_BYTES:
            self._places[index] = len(self._spool), tuple(inputs)
            self._spool.append_tensors(list(inputs.values()))
        return inputs
