"""The batches that speed and memory are measured on."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from pipeline.analysis.lineup import common_batch_size
from pipeline.core.errors import InputError, did_you_mean
from pipeline.data.batch import Batch, Data
from pipeline.models.base import Model
from pipeline.models.onnx.model import has_kv_cache
from pipeline.profiling.timing.rounds import pool_size_for

Axes = tuple[tuple[int, ...], ...]  # the sequence axes of each input
AxisOption = int | Mapping[str | int, int | Sequence[int]] | None

_MOST_BATCHES_SEARCHED = 64
_MOST_AXES_OF_A_SEQUENCE = 3  # samples, positions, features


def batch_sizes(
    option: int | list[int] | None, named: Mapping[str, Model], data: Data
) -> list[int]:
    # A language model usually writes one text at a time.
    alone = any(map(has_kv_cache, named.values()))
    return listed(option or common_batch_size(named) or (1 if alone else len(data.first())))


def listed(option: int | list[int]) -> list[int]:
    return list(dict.fromkeys(option)) if isinstance(option, list) else [option]


def input_pool(data: Data, batch_size: int, wanted: int = 1) -> list[Batch]:
    """Batches with the first batch's shape. Samples are reused if there are too few."""
    batches = iter(data.with_batch_size(batch_size))
    found = [next(batches)]
    sample_bytes = sum(tensor[0].nbytes for tensor in found[0].inputs)
    count = pool_size_for(wanted, batch_size * sample_bytes)
    alike = (
        batch
        for batch in itertools.islice(batches, max(_MOST_BATCHES_SEARCHED, count))
        if _sample_shapes(batch) == _sample_shapes(found[0])
    )
    while sum(map(len, found)) < count * batch_size and (batch := next(alike, None)):
        found.append(batch)
    columns = [torch.cat(column) for column in zip(*(b.inputs for b in found), strict=True)]
    samples = len(columns[0])
    # With too few samples, each batch starts one sample later, so that no two are alike.
    step = batch_size if samples >= count * batch_size else 1
    rows = ((torch.arange(batch_size) + number * step) % samples for number in range(count))
    return [replace(found[0], inputs=tuple(c[own] for c in columns), labels=None) for own in rows]


def _sample_shapes(batch: Batch) -> list[torch.Size]:
    return [tensor.shape[1:] for tensor in batch.inputs]


def sequence_axes(data: Data, option: AxisOption) -> Axes:
    batch = data.first()
    if isinstance(option, Mapping):
        return _as_listed(batch, option)
    if option is None and any(data.varying_axes):
        return tuple(tuple(sorted(axes)) for axes in data.varying_axes)
    if option is None and batch.inputs[0].ndim > _MOST_AXES_OF_A_SEQUENCE:
        raise InputError(
            f"cannot tell which axis of a batch of shape {list(batch.inputs[0].shape)} is the "
            "sequence. Set `sequence_axis`."
        )
    axis = _checked(1 if option is None else option, batch, 0)
    length = batch.inputs[0].shape[axis]
    # A mask has the same length as its tokens. An input of another length is not a sequence.
    return tuple((axis,) if t.shape[axis : axis + 1] == (length,) else () for t in batch.inputs)


def at_length(batch: Batch, axes: Axes, length: int) -> Batch:
    """Sequences are cut short, or repeated to fill the length."""
    inputs = []
    for tensor, own in zip(batch.inputs, axes, strict=True):
        for axis in own:
            tensor = tensor.index_select(axis, torch.arange(length) % tensor.shape[axis])
        inputs.append(tensor)
    return replace(batch, inputs=tuple(inputs), labels=None)


def _as_listed(batch: Batch, listed: Mapping[str | int, int | Sequence[int]]) -> Axes:
    positions = {str(n): n for n in range(len(batch.inputs))}
    positions |= {name: n for n, name in enumerate(batch.names or ())}
    found: dict[int, tuple[int, ...]] = {}
    for key, axes in listed.items():
        if str(key) not in positions:
            raise InputError(
                f"sequence_axis: the data has no input '{key}'. {did_you_mean(str(key), positions)}"
            )
        position = positions[str(key)]
        given = [axes] if isinstance(axes, int) else axes
        found[position] = tuple(_checked(axis, batch, position) for axis in given)
    if not any(found.values()):
        raise InputError("sequence_axis: no axis is given. Map at least one input to its axis.")
    return tuple(found.get(position, ()) for position in range(len(batch.inputs)))


def _checked(axis: int, batch: Batch, position: int) -> int:
    shape = batch.inputs[position].shape
    if not 0 < abs(axis) < len(shape):
        raise InputError(
            f"sequence_axis: axis {axis} cannot be the sequence of an input of shape "
            f"{list(shape)}. Axis 0 is the batch."
        )
    return axis % len(shape)
