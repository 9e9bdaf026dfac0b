"""A batch of samples, and the stream of batches that analyses read."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pipeline.core import progress
from pipeline.core.errors import InputError, did_you_mean

if TYPE_CHECKING:
    from PIL import Image

    from pipeline.data.images.placement import Placement
    from pipeline.data.labels.coding import Labels
    from pipeline.data.reading import Reading

DEFAULT_BATCH_SIZE = 32


@dataclass(frozen=True)
class InputSpec:
    """An input of an exported model. None stands for an axis of any length, or any shape."""

    name: str
    dtype: torch.dtype
    shape: tuple[int | None, ...] | None


class OrderedNames(tuple[str, ...]):
    """Names in an order that the user gave as that of the model's inputs."""

    def __repr__(self) -> str:
        return f"OrderedNames({list(self)})"


@dataclass(frozen=True)
class Batch:
    """Inputs whose first axis counts samples. `names` is None for positional inputs.

    Labels of classes are their indices, and a negative one is skipped.
    """

    inputs: tuple[Tensor, ...]
    names: tuple[str, ...] | None = None
    labels: Tensor | None = None
    scalars: Collection[int] = ()  # positions of scalar inputs, which are repeated for each sample
    annotations: tuple[Any, ...] = ()  # each sample's `annotation`, if the samples have one
    originals: tuple[tuple[Tensor, ...], ...] = ()  # each sample's `original`

    def __len__(self) -> int:
        return len(self.inputs[0])

    @property
    def named(self) -> dict[str, Tensor]:
        """The inputs by name. Positional ones give none."""
        return dict(zip(self.names or (), self.inputs, strict=False))

    @property
    def token_ids(self) -> Tensor:
        """The token ids of a batch of text."""
        return self.named.get("input_ids", self.inputs[0])

    def resized(self, size: int) -> Batch:
        """The first `size` samples, repeated where there are too few."""
        rows = torch.arange(size) % len(self)
        labels = None if self.labels is None else self.labels[rows]
        inputs = tuple(tensor[rows] for tensor in self.inputs)
        annotations = tuple(self.annotations[row] for row in rows.tolist() if self.annotations)
        originals = tuple(self.originals[row] for row in rows.tolist() if self.originals)
        return replace(
            self, inputs=inputs, labels=labels, annotations=annotations, originals=originals
        )


@dataclass(frozen=True)
class Sample:
    inputs: tuple[Tensor, ...]
    label: Tensor | None
    # Labels that cannot be stacked, such as boxes or a transcript, as a dataclass.
    annotation: Any = None
    original: tuple[Tensor, ...] = ()  # for a cut model, the inputs that the whole model takes

    def digest(self) -> bytes:
        """Identifies a sample by its inputs, wherever it was read from."""
        digest = hashlib.blake2b(digest_size=12)
        for tensor in self.inputs:
            digest.update(raw_bytes(tensor.float() if tensor.is_floating_point() else tensor))
        return digest.digest()


class Source(ABC):
    """Samples that can be read in any order, any number of times."""

    names: tuple[str, ...] | None
    natural_batch_size = DEFAULT_BATCH_SIZE
    largest_batch: int | None = None  # where the model cannot take more at once
    # If this is 2, samples 2n and 2n + 1 are the texts of one pair. They share a digest, so that
    # they stay in one split, and a limit counts them as one.
    samples_per_row = 1
    scalars: Collection[int] = ()  # as in a Batch
    notes: Sequence[str] = ()  # what was assumed or left out in reading it
    is_random = False
    reading: Reading | None = None  # the options and the model that it was read with
    has_annotated_labels = False  # its labels are in the samples' annotations
    label_coding: Labels | None = None  # what turned its labels into class indices
    quickly_read = 100_000  # about how many samples can be read in a few seconds
    guessed_preprocessing: str | None = None  # describes the preprocessing, if it had to be guessed
    # Set if the labels are only positions in a sorted list of names. They are then valid only for a
    # model with this many classes.
    assumed_classes: int | None = None
    # Positions of the inputs whose axis 1 may differ in other samples, even if it does not here.
    sequences: Collection[int] = ()

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> Sample: ...

    @abstractmethod
    def shapes(self, index: int) -> tuple[torch.Size, ...]:
        """The shapes of a sample's inputs and label, reading as little as possible."""

    def other_shapes(self) -> Collection[tuple[torch.Size, ...]]:
        """Further input shapes that an export must take, even if no sample here has them."""
        return ()

    def digest(self, index: int, sample: Sample | None = None) -> bytes:
        """A hash of a sample. Pass `sample` if it has been read already."""
        return (sample or self[index]).digest()

    def file_of(self, index: int) -> Path | None:
        """The file that a sample is read from, where each has its own."""
        return None

    def name_of(self, index: int) -> str | None:
        """The name of the sample's file, as reports and the option `samples` give it."""
        return None

    def picture_of(self, index: int) -> Image.Image | None:
        """For `show_samples`: the sample's image file, upright."""
        return None

    def texts_of(self, index: int) -> Sequence[str]:
        """For `show_samples`: the sample's text, or its pair of them."""
        return ()

    def tokens_of(self, index: int) -> Sequence[str]:
        """For `show_samples`: the piece of the text at each position of the input."""
        return ()

    @property
    def class_folders(self) -> Mapping[str, int]:
        """The class that each folder stands for."""
        return {}

    def placement(self, index: int) -> Placement | None:
        """Where an image file lies in the sample's input.

        Raises InputError if that is not known.
        """
        return None

    def word_starts(self, index: int) -> Tensor | None:
        """Which of a text's positions hold the first token of a word, where that is known."""
        return None

    def split_key(self, index: int) -> bytes:
        """A key that is equal for copies of a sample.

        Splitting reads every key, so it must be cheap.
        """
        return self.digest(index)

    def head(self, limit: int | None) -> Sequence[int]:
        """The samples that a limit keeps."""
        return range(len(self))[:limit]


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
        return self.source.has_annotated_labels or self.source[self.indices[0]].label is not None

    @property
    def notes(self) -> list[str]:
        """What was assumed or left out in reading the samples."""
        return list(self.source.notes)

    @cached_property
    def batches(self) -> list[list[int]]:
        """The samples of each batch. Only samples of one shape go together."""
        return list(self._grouped())

    def __iter__(self) -> Iterator[Batch]:
        return (self._stack([self.source[index] for index in batch]) for batch in self._grouped())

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

    def only(self, wanted: Sequence[int | str]) -> Data:
        """The samples with these file names, or these positions in the whole source."""
        known: dict[int | str | None, int] = {index: index for index in self.indices}
        known |= {self.source.name_of(index): index for index in self.indices}
        for item in (item for item in wanted if item not in known):
            names = [name for name in known if isinstance(name, str)]
            hint = did_you_mean(item, names) if isinstance(item, str) and names else ""
            raise InputError(
                f"samples: {item!r} is not among these {self.samples} samples. "
                + (hint or "Give an index of the `samples` table, with the same split and limit.")
            )
        return replace(self, indices=list(dict.fromkeys(known[item] for item in wanted)))

    def shuffled(self) -> Data:
        """Another order, drawn from torch's global generator."""
        order = torch.randperm(self.samples).tolist()
        return replace(self, indices=[self.indices[position] for position in order])

    @cached_property
    def digests(self) -> tuple[bytes, ...]:
        return tuple(self.source.digest(index) for index in self.indices)

    def keep_digests(self, digests: Sequence[bytes]) -> None:
        """Stores digests that another pass computed, so that `digests` need not read the data."""
        vars(self)["digests"] = tuple(digests)

    @cached_property
    def files(self) -> list[Path]:
        """The samples' files, if each sample has its own."""
        if self.source.file_of(self.indices[0]) is None:
            return []
        return list(filter(None, map(self.source.file_of, self.indices)))

    @cached_property
    def varying_axes(self) -> tuple[frozenset[int], ...]:
        """For each input, the axes whose length differs between batches, such as a sequence's."""
        first = self.source[self.indices[0]].inputs
        varying = [{1} if n in self.source.sequences else set() for n in range(len(first))]
        for shapes in {*map(self.source.shapes, self.indices), *self.source.other_shapes()}:
            for axes, tensor, shape in zip(varying, first, shapes, strict=False):
                lengths = zip(tensor.shape, shape, strict=False)
                axes.update(axis for axis, (a, b) in enumerate(lengths, start=1) if a != b)
        return tuple(map(frozenset, varying))

    def _grouped(self) -> Iterator[list[int]]:
        """Groups samples of one shape into batches, in order, with the least look-ahead."""
        waiting: deque[list[int]] = deque()
        filling: dict[tuple[torch.Size, ...], list[int]] = {}
        for index in self.indices:
            shapes = self.source.shapes(index)
            if shapes not in filling or len(filling[shapes]) == self.batch_size:
                filling[shapes] = []
                waiting.append(filling[shapes])
            filling[shapes].append(index)
            while waiting and len(waiting[0]) == self.batch_size:
                yield waiting.popleft()
        yield from waiting

    def _stack(self, samples: list[Sample]) -> Batch:
        columns = zip(*(sample.inputs for sample in samples), strict=True)
        labels = [sample.label for sample in samples if sample.label is not None]
        return Batch(
            tuple(torch.stack(column) for column in columns),
            self.source.names,
            torch.stack(labels) if labels else None,
            self.source.scalars,
            tuple(sample.annotation for sample in samples if sample.annotation is not None),
            tuple(sample.original for sample in samples if sample.original),
        )


def raw_bytes(tensor: Tensor) -> bytes:
    flat = tensor.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy().tobytes()
