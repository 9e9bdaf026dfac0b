"""Samples that are tensors already: in arrays, or in a spool on disk filled from an iterable."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from pipeline.data.arrays.parts import Parts
from pipeline.data.arrays.stored import Rows
from pipeline.data.batch import Sample, Source
from pipeline.data.labels.coding import LOOK_AHEAD, Labels
from pipeline.data.reading import Reading
from pipeline.data.spool import TensorSpool


class ArraySource(Source):
    def __init__(self, batches: Sequence[Parts], labels: Labels, where: str) -> None:
        first, self._labels = batches[0], labels
        self.label_coding = labels
        self._batches = [
            _arrays(batch.like(first, number), labels, where)
            for number, batch in enumerate(batches)
        ]
        self._starts = [0, *itertools.accumulate(map(len, batches))]
        self._input_count = len(first.inputs)
        self.names, self.scalars = first.names, first.scalars
        self.notes = [*first.notes, *labels.settle()] if len(self) else []

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Sample:
        batch, row = self._find(index)
        return _sample([array[row] for array in batch], self._input_count, self._labels)

    def shapes(self, index: int) -> tuple[torch.Size, ...]:
        return tuple(array.shape[1:] for array in self._find(index)[0])

    def _find(self, index: int) -> tuple[tuple[Rows, ...], int]:
        number = bisect.bisect_right(self._starts, index) - 1
        return self._batches[number], index - self._starts[number]


class SpoolSource(Source):
    """Reads an iterable once into a temporary file.

    Every model then sees the same samples, even from a generator or a shuffling, augmenting
    loader, and memory does not grow with the data set.
    """

    def __init__(self, batches: Iterable[Parts], reading: Reading) -> None:
        self._labels, limit, count = Labels(reading), reading.enough, 0
        self._spool, self.label_coding = TensorSpool(), self._labels
        first: Parts | None = None
        for number, batch in enumerate(batches):
            if not first:  # an empty batch does not count
                first = batch
                self.names, self.notes, self.scalars = first.names, first.notes, first.scalars
                self.natural_batch_size, self._input_count = len(first), len(first.inputs)
            arrays = _arrays(batch.like(first, number), self._labels, f"batch {number}")
            for row in range(len(batch) if limit is None or count < limit else 0):
                self._spool.append_tensors([array[row] for array in arrays])
            count += len(batch)
            if limit is not None and count >= limit + LOOK_AHEAD * self._labels.in_doubt:
                break
        if count:
            self.notes = [*self.notes, *self._labels.settle()]

    def __len__(self) -> int:
        return len(self._spool)

    def __getitem__(self, index: int) -> Sample:
        return _sample(self._spool.tensors(index), self._input_count, self._labels)

    def shapes(self, index: int) -> tuple[torch.Size, ...]:
        return tuple(shape for _, shape in self._spool.layouts[index])


def _arrays(batch: Parts, labels: Labels, where: str) -> tuple[Rows, ...]:
    """The inputs, and then the labels if there are any."""
    if batch.labels is None:
        return batch.inputs
    return (*batch.inputs, labels.add(batch.labels, where))


def _sample(tensors: Sequence[Tensor], inputs: int, labels: Labels) -> Sample:
    return Sample(tuple(tensors[:inputs]), labels(tensors[-1]) if len(tensors) > inputs else None)
