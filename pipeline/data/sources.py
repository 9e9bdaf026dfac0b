"""Samples that are tensors already: in arrays, or in a spool on disk filled from an iterable."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from pipeline.data.batch import Sample, Source, raw_bytes
from pipeline.data.parts import Parts
from pipeline.data.spool import Spool
from pipeline.data.stored_arrays import from_bytes

Layout = tuple[tuple[torch.dtype, torch.Size], ...]


class ArraySource(Source):
    def __init__(self, batches: Sequence[Parts]) -> None:
        self._batches = [batch.like(batches[0], number) for number, batch in enumerate(batches)]
        self._starts = [0, *itertools.accumulate(map(len, batches))]
        self.names, self.notes = batches[0].names, batches[0].notes

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Sample:
        batch, row = self._find(index)
        label = None if batch.labels is None else batch.labels[row]
        return Sample(tuple(array[row] for array in batch.inputs), label)

    def shapes(self, index: int) -> tuple[torch.Size, ...]:
        return tuple(array.shape[1:] for array in self._find(index)[0].arrays)

    def _find(self, index: int) -> tuple[Parts, int]:
        number = bisect.bisect_right(self._starts, index) - 1
        return self._batches[number], index - self._starts[number]


class SpoolSource(Source):
    """Reads an iterable once into a temporary file.

    Every model then sees the same samples, even from a generator or a shuffling, augmenting
    loader, and memory does not grow with the data set.
    """

    def __init__(self, batches: Iterable[Parts], limit: int | None) -> None:
        self._spool = Spool()
        self._layouts: list[Layout] = []
        first: Parts | None = None
        for number, batch in enumerate(batches):
            if not first:  # an empty batch does not count
                first = batch
                self.names, self.notes = first.names, first.notes
                self.natural_batch_size, self._input_count = len(first), len(first.inputs)
            self._append(batch.like(first, number))
            if limit is not None and len(self) >= limit:
                break

    def __len__(self) -> int:
        return len(self._layouts)

    def __getitem__(self, index: int) -> Sample:
        content, tensors = memoryview(self._spool[index]), []
        for dtype, shape in self._layouts[index]:
            size = shape.numel() * dtype.itemsize
            tensors.append(from_bytes(content[:size], dtype, shape))
            content = content[size:]
        count = self._input_count
        return Sample(tuple(tensors[:count]), tensors[count] if len(tensors) > count else None)

    def shapes(self, index: int) -> tuple[torch.Size, ...]:
        return tuple(shape for _, shape in self._layouts[index])

    def _append(self, batch: Parts) -> None:
        layout: Layout = ()
        for row in range(len(batch)):
            tensors: list[Tensor] = [array[row] for array in batch.arrays]
            layout = layout or tuple((tensor.dtype, tensor.shape) for tensor in tensors)
            self._layouts.append(layout)
            self._spool.append(b"".join(map(raw_bytes, tensors)))
