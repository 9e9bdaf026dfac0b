"""A batch of samples, and the stream of batches that analyses read."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from pipeline import progress


@dataclass(frozen=True)
class Batch:
    """Inputs whose first axis counts samples. `names` is None for positional inputs."""

    inputs: tuple[Tensor, ...]
    names: tuple[str, ...] | None = None
    labels: Tensor | None = None

    def __len__(self) -> int:
        return len(self.inputs[0])

    def resized(self, size: int) -> Batch:
        """The first `size` samples, repeated where there are too few."""
        rows = torch.arange(size) % len(self)
        labels = None if self.labels is None else self.labels[rows]
        return Batch(tuple(tensor[rows] for tensor in self.inputs), self.names, labels)


@dataclass(frozen=True)
class Sample:
    inputs: tuple[Tensor, ...]
    label: Tensor | None

    def digest(self) -> bytes:
        """Identifies a sample by its inputs, wherever it was read from."""
        digest = hashlib.blake2b(digest_size=12)
        for tensor in self.inputs:
            digest.update(raw_bytes(tensor.float() if tensor.is_floating_point() else tensor))
        return digest.digest()


class Source(Protocol):
    """Samples that can be read in any order, any number of times."""

    names: tuple[str, ...] | None

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Sample: ...

    def shapes(self, index: int) -> tuple[torch.Size, ...]:
        """Of a sample's inputs and then its label, without reading it."""


@dataclass(frozen=True)
class Data:
    """A re-iterable stream of batches. Every batch is a new copy of its samples."""

    source: Source
    indices: Sequence[int]
    batch_size: int

    @property
    def samples(self) -> int:
        return len(self.indices)

    @property
    def labelled(self) -> bool:
        return self.source[self.indices[0]].label is not None

    @cached_property
    def batches(self) -> list[list[int]]:
        """The samples of each batch. Only samples of one shape go together."""
        batches: list[list[int]] = []
        filling: dict[tuple[torch.Size, ...], list[int]] = {}
        for index in self.indices:
            shapes = self.source.shapes(index)
            if shapes not in filling or len(filling[shapes]) == self.batch_size:
                filling[shapes] = []
                batches.append(filling[shapes])
            filling[shapes].append(index)
        return batches

    def __iter__(self) -> Iterator[Batch]:
        return (self._stack([self.source[index] for index in batch]) for batch in self.batches)

    def tracked(self, activity: str) -> Iterator[Batch]:
        """The same batches, reporting progress."""
        done = 0
        progress.announce(activity, done, self.samples)
        for batch in self:
            yield batch
            done += len(batch)
            progress.announce(activity, done, self.samples)

    def first(self) -> Batch:
        return next(iter(self))

    def with_batch_size(self, batch_size: int) -> Data:
        return replace(self, batch_size=batch_size)

    def shuffled(self) -> Data:
        """Another order, drawn from torch's global generator."""
        order = torch.randperm(self.samples).tolist()
        return replace(self, indices=[self.indices[position] for position in order])

    @cached_property
    def digests(self) -> tuple[bytes, ...]:
        return tuple(self.source[index].digest() for index in self.indices)

    @cached_property
    def varying_axes(self) -> tuple[frozenset[int], ...]:
        """For each input, the axes whose length differs between batches, such as a sequence's."""
        first = self.source[self.indices[0]].inputs
        varying: list[set[int]] = [set() for _ in first]
        for shapes in {self.source.shapes(index) for index in self.indices}:
            for axes, tensor, shape in zip(varying, first, shapes, strict=False):
                lengths = zip(tensor.shape, shape, strict=False)
                axes.update(axis for axis, (a, b) in enumerate(lengths, start=1) if a != b)
        return tuple(map(frozenset, varying))

    def _stack(self, samples: list[Sample]) -> Batch:
        columns = zip(*(sample.inputs for sample in samples), strict=True)
        labels = [sample.label for sample in samples if sample.label is not None]
        return Batch(
            tuple(torch.stack(column) for column in columns),
            self.source.names,
            torch.stack(labels) if labels else None,
        )


def raw_bytes(tensor: Tensor) -> bytes:
    flat = tensor.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy().tobytes()
