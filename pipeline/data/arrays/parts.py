"""Sorts what a file or a loader calls a batch into inputs, labels and the rest."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from pipeline.core.errors import InputError, did_you_mean
from pipeline.data.arrays.stored import Rows, StoredArray, from_numpy
from pipeline.data.batch import Batch, OrderedNames
from pipeline.data.limits import DEEPEST_BATCH, check_sample_size
from pipeline.data.reading import Reading

_USUAL_LABELS = ("label", "labels")


@dataclass(frozen=True)
class Parts:
    """Like a Batch, but its arrays may still be on disk."""

    inputs: tuple[Rows, ...]
    names: tuple[str, ...] | None
    labels: Rows | Sequence[str] | None  # as they were given
    notes: Sequence[str] = ()
    scalars: Collection[int] = ()

    def __len__(self) -> int:
        return len(self.inputs[0])

    def like(self, first: Parts, number: int) -> Parts:
        """This batch, with its inputs in the order of the first batch's."""
        if set(self.names or ()) != set(first.names or ()) or len(self.inputs) != len(first.inputs):
            raise InputError(
                f"batch {number} has the inputs {self.names or len(self.inputs)}, "
                f"but the first has {first.names or len(first.inputs)}"
            )
        if (self.labels is None) != (first.labels is None):
            raise InputError(f"only one of batch {number} and the first batch has labels")
        if self.names is None or first.names is None:
            return self
        inputs = tuple(self.inputs[self.names.index(name)] for name in first.names)
        return replace(self, inputs=inputs, names=first.names)


def to_parts(item: Any, reading: Reading, where: str) -> Parts:
    """`item` is a tensor, a tuple of positional inputs or a dict of named ones."""
    if isinstance(item, Batch):
        return Parts(item.inputs, item.names, item.labels, scalars=item.scalars)
    values, named = fields(item, where)
    keys = list(values)
    label = None if reading.label is None else _key(reading.label, keys, where, "labels")
    if reading.inputs is None:
        chosen = [key for key in keys if key != label]
    else:
        chosen = [_key(wanted, keys, where, "an input") for wanted in reading.inputs]
    left_out = [key for key in chosen if _is_no_input(values[key]) and reading.inputs is None]
    if not chosen:
        raise InputError(f"{where} holds no inputs")
    if len(left_out) < len(chosen):  # if none would be left, keep them so that `_rows` explains why
        chosen = [key for key in chosen if key not in left_out]
    scalars = [key for key in chosen if is_array(values[key]) and not values[key].shape]
    if counted := [key for key in chosen if key not in scalars]:
        count = len(_rows(values[counted[0]], f"{where}: '{counted[0]}'"))
        values |= {key: values[key][None][[0] * count] for key in scalars}
    arrays = {key: _rows(values[key], f"{where}: '{key}'") for key in chosen}
    lengths = {key: len(array) for key, array in arrays.items()}
    labels = None
    if label is not None:
        labels = _labels(values[label], f"{where}: '{label}'")
        lengths[label] = len(labels)
    if len(set(lengths.values())) > 1:
        raise InputError(
            f"{where}: the first axis counts samples, but the lengths are {lengths}. To read only "
            "some of them, set data.inputs=[NAME,...]."
            + ("" if named else " A tuple is one batch; several batches go in a list.")
        )
    if not any(arrays[key].shape[1:].numel() for key in chosen):
        raise InputError(
            f"{where}: its samples are empty, of shape {list(arrays[chosen[0]].shape)}"
        )
    notes = [f"left out {left_out}, which hold no numbers"] if left_out else []
    notes += [
        f"'{key}' is used as an input. If it holds the labels, set data.label={key}"
        for key in chosen
        if key in _USUAL_LABELS and reading.inputs is None
    ]
    last, is_positional = arrays[chosen[-1]], not named & set(chosen)
    is_unsorted = is_positional and len(chosen) > 1 and label is None and reading.inputs is None
    if is_unsorted and looks_like_labels(last):
        notes.append(
            f"part {chosen[-1]} goes only to a model that has an input for it. If it holds the "
            f"labels, set data.label={chosen[-1]}"
        )
    # np.savez names by position the arrays that it is given without names.
    is_numbered = chosen == [f"arr_{number}" for number in range(len(chosen))]
    names: tuple[str, ...] | None = None if is_positional else tuple(chosen)
    if reading.inputs is not None or (is_numbered and not looks_like_labels(last)):
        names = OrderedNames(chosen)
    inputs = tuple(arrays[key] for key in chosen)
    return Parts(inputs, names, labels, notes, [chosen.index(key) for key in scalars])


def fields(item: Any, where: str) -> tuple[dict[str, Any], set[str]]:
    """A batch's parts by name or else by position, and the set of the keys that are names."""
    values: dict[str, Any] = {}
    named: set[str] = set()

    def add(group: Any, prefix: str, depth: int) -> None:
        if depth > DEEPEST_BATCH:
            raise InputError(f"{where} is nested more than {DEEPEST_BATCH} levels deep")
        is_mapping = isinstance(group, Mapping)
        for key, value in group.items() if is_mapping else enumerate(group):
            path = f"{prefix}{key}"
            # A list of tensors under a name could have one per sample or per token, so it is not
            # unpacked.
            is_tuple = isinstance(value, tuple | list) and any(map(is_array, value))
            if isinstance(value, Mapping) or (is_tuple and not is_mapping):
                add(value, f"{path}.", depth + 1)
                continue
            name = str(key) if is_mapping and str(key) not in values else path
            values[name] = value
            named.update([name] if is_mapping else [])

    is_group = isinstance(item, Mapping | tuple | list) and not is_text(item)
    add(item if is_group else [item], "", 1)
    return values, named


def is_array(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray | StoredArray)


def looks_like_labels(rows: Rows) -> bool:
    """Whether the array has just one integer for each sample."""
    is_float = (
        rows.dtype.kind == "f" if isinstance(rows.dtype, np.dtype) else rows.dtype.is_floating_point
    )
    return len(rows.shape) <= 1 and not is_float


def is_text(value: Any) -> bool:
    """Whether it holds a string for each sample."""
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "US" and value.ndim == 1
    return (
        isinstance(value, tuple | list) and bool(value) and all(isinstance(v, str) for v in value)
    )


def _labels(value: Any, where: str) -> Rows | list[str]:
    if not is_text(value):
        return _rows(value, where)
    return [
        (name.decode(errors="replace") if isinstance(name, bytes) else str(name)).strip()
        for name in value
    ]


def _is_no_input(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "USO"
    if isinstance(value, tuple | list):
        return all(item is None or isinstance(item, str | Mapping) for item in value)
    return value is None or isinstance(value, str)


def _key(wanted: str | int, keys: list[str], where: str, use: str) -> str:
    if str(wanted) in keys:
        return str(wanted)
    if isinstance(wanted, int) and -len(keys) <= wanted < len(keys):
        return keys[wanted]
    hint = did_you_mean(str(wanted), keys)
    raise InputError(f"{where} has no '{wanted}' to use as {use}. {hint}")


def _rows(value: Any, where: str) -> Rows:
    if isinstance(value, tuple | list) and not any(map(is_array, value)):
        try:
            value = np.array(value)
        except ValueError:
            raise InputError(f"{where} holds lists of different lengths. Pad them.") from None
    if not is_array(value):
        raise InputError(
            f"{where} is a {type(value).__name__}, not a tensor or an array. Make it one, or "
            "leave it out with data.inputs=[NAME,...]."
        )
    if isinstance(value.dtype, np.dtype) and value.dtype.kind not in "biuf":
        held = "Python objects" if value.dtype.hasobject else f"{value.dtype} values"
        raise InputError(f"{where} holds {held}; only numbers can be read")
    if not value.shape:
        raise InputError(
            f"{where} is a scalar; its first axis must count samples. Leave it out with "
            "data.inputs=[NAME,...]."
        )
    check_sample_size(where, math.prod(value.shape[1:]) * value.dtype.itemsize)
    if isinstance(value, Tensor):
        value = value.dequantize() if value.is_quantized else value
        return value.detach().cpu().to_dense()
    return from_numpy(value) if isinstance(value, np.ndarray) else value
