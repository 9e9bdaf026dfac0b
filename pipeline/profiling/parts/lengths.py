"""Brings a batch to a sequence length."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from pipeline.core.errors import InputError, did_you_mean
from pipeline.data.batch import Batch, Data

Axes = tuple[tuple[int, ...], ...]  # the sequence axes of each input
AxisOption = int | Mapping[str | int, int | Sequence[int]] | None

_MOST_AXES_OF_A_SEQUENCE = 3  # samples, positions, features


def sequence_axes(data: Data, option: AxisOption) -> Axes:
    batch = data.first()
    if isinstance(option, Mapping):
        return _as_listed(batch, option)
    if option is None and any(data.varying_axes):
        return tuple(tuple(sorted(axes)) for axes in data.varying_axes)
    if option is None and batch.inputs[0].ndim > _MOST_AXES_OF_A_SEQUENCE:
        raise InputError(
            f"cannot tell which axis of a batch of shape {list(batch.inputs[0].shape)} is the "
            "sequence. Give it as sequence_axis."
        )
    axis = _checked(1 if option is None else option, batch, 0)
    length = batch.inputs[0].shape[axis]
    # A mask goes with its tokens. An input of another length there is something else.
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
        raise InputError("sequence_axis: names no axis. Map at least one input to its axis.")
    return tuple(found.get(position, ()) for position in range(len(batch.inputs)))


def _checked(axis: int, batch: Batch, position: int) -> int:
    shape = batch.inputs[position].shape
    if not 0 < abs(axis) < len(shape):
        raise InputError(
            f"sequence_axis: an input of shape {list(shape)} has no sequence on axis {axis}. "
            "Axis 0 counts samples."
        )
    return axis % len(shape)
