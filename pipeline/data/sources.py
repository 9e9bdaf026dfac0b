"""The two places samples live: arrays in memory, or a spool on disk filled from an iterable."""

from __future__ import annotations

import tempfile
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.data.batch import Batch, Sample, Source, raw_bytes
from pipeline.errors import InputError, did_you_mean

Label = str | int | None


class ArraySource(Source):
    def __init__(self, batch: Batch) -> None:
        self.names = batch.names
        self._batch = batch

    def __len__(self) -> int:
        return len(self._batch)

    def __getitem__(self, index: int) -> Sample:
        labels = self._batch.labels
        inputs = tuple(tensor[index] for tensor in self._batch.inputs)
        return Sample(inputs, None if labels is None else labels[index])

    def shapes(self, index: int) -> tuple[torch.Size, ...]:
        tensors = (*self._batch.inputs, self._batch.labels)
        return tuple(tensor.shape[1:] for tensor in tensors if tensor is not None)


class SpoolSource(Source):
    """Reads an iterable once into a temporary file.

    Every model then sees the same samples, even from a generator or a shuffling, augmenting
    loader, and memory does not grow with the data set.
    """

    def __init__(self, batches: Iterable[Any], label: Label, limit: int | None) -> None:
        self.names: tuple[str, ...] | None = None
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as this object
        weakref.finalize(self, self._file.close)
        self._entries: list[tuple[int, list[tuple[torch.dtype, torch.Size]]]] = []
        self._input_count = 0
        for number, item in enumerate(batches):
            self._append(to_batch(item, label, f"batch {number}"), number)
            if limit is not None and len(self) >= limit:
                break

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: int) -> Sample:
        offset, layout = self._entries[index]
        self._file.seek(offset)
        tensors = []
        for dtype, shape in layout:
            buffer = torch.empty(shape.numel() * dtype.itemsize, dtype=torch.uint8)
            self._file.readinto(buffer.numpy().data)
            tensors.append(buffer.view(dtype).reshape(shape))
        count = self._input_count
        return Sample(tuple(tensors[:count]), tensors[count] if len(tensors) > count else None)

    def shapes(self, index: int) -> tuple[torch.Size, ...]:
        return tuple(shape for _, shape in self._entries[index][1])

    def _append(self, batch: Batch, number: int) -> None:
        if not self._entries:
            self.names, self._input_count = batch.names, len(batch.inputs)
            self.natural_batch_size = len(batch)
        if (
            set(batch.names or ()) != set(self.names or ())
            or len(batch.inputs) != self._input_count
        ):
            raise InputError(
                f"batch {number} has the inputs {batch.names or len(batch.inputs)}, "
                f"but the first has {self.names or self._input_count}"
            )
        tensors = list(batch.inputs)
        if batch.names and self.names:
            tensors = [batch.inputs[batch.names.index(name)] for name in self.names]
        if batch.labels is not None:
            tensors.append(batch.labels)
        layout = [(tensor.dtype, tensor.shape[1:]) for tensor in tensors]
        for row in range(len(batch)):
            self._entries.append((self._file.tell(), layout))
            for tensor in tensors:
                self._file.write(raw_bytes(tensor[row]))


def to_batch(item: Any, label: Label, where: str) -> Batch:
    """A tensor, a tuple of positional inputs or a dict of named ones, with its labels split off."""
    if isinstance(item, Batch):
        return item
    parts: dict[str, Any]
    if isinstance(item, Mapping):
        parts = {str(key): value for key, value in item.items()}
    else:
        values = item if isinstance(item, tuple | list) else [item]
        parts = {str(position): value for position, value in enumerate(values)}
    tensors = {key: _to_tensor(value, f"{where}: '{key}'") for key, value in parts.items()}
    lengths = {key: len(tensor) for key, tensor in tensors.items()}
    if len(set(lengths.values())) > 1:
        raise InputError(f"{where}: the first axis counts samples, but the lengths are {lengths}")
    labels = None if label is None else tensors.pop(_label_key(label, list(tensors), where))
    if not tensors:
        raise InputError(f"{where} holds no inputs")
    names = tuple(tensors) if isinstance(item, Mapping) else None
    return Batch(tuple(tensors.values()), names, labels)


def _label_key(label: str | int, keys: list[str], where: str) -> str:
    if str(label) in keys:
        return str(label)
    if isinstance(label, int) and -len(keys) <= label < len(keys):
        return keys[label]
    raise InputError(f"{where} has no '{label}' to use as labels. {did_you_mean(str(label), keys)}")


def _to_tensor(value: Any, where: str) -> Tensor:
    if isinstance(value, np.ndarray):
        if value.dtype.kind not in "biuf":
            raise InputError(f"{where} holds {value.dtype} values; only numbers can be read")
        value = torch.from_numpy(np.require(value, value.dtype.newbyteorder("="), ["C", "W"]))
    if not isinstance(value, Tensor):
        raise InputError(
            f"{where} is a {type(value).__name__}, not a tensor or an array. Leave it out."
        )
    if value.ndim == 0:
        raise InputError(f"{where} is a scalar; its first axis must count samples")
    return value.detach().cpu()
