"""Arrays from a file. A list in a .pt file may hold inputs, samples or batches."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pipeline.core.errors import InputError
from pipeline.data.arrays.files import read_arrays
from pipeline.data.arrays.parts import fields, to_parts
from pipeline.data.arrays.sources import ArraySource
from pipeline.data.labels.coding import Labels
from pipeline.data.limits import check_unpacked_size
from pipeline.data.options import Items
from pipeline.data.reading import Reading

_MOST_INPUTS = 4
_MOST_CHANNELS = 4
_BATCH_OF_IMAGES = 4  # axes


def array_source(path: Path, reading: Reading) -> ArraySource:
    content, where = read_arrays(path), str(path)
    items = reading.items
    if isinstance(content, Mapping) and any(map(_is_list_of_tensors, content.values())):
        content = _by_entry(content, where)
    if not isinstance(content, list | tuple):
        items = "inputs"
    elif not content:
        raise InputError(f"{path} holds no samples")
    guessed = items is None
    items = items or _likely_items(content, reading, where)
    if items == "inputs":
        batches = [to_parts(content, reading, where)]
    else:
        # Labels are interpreted together, so all are read.
        is_cut = items == "samples" and reading.label is None
        entries = content[: reading.enough] if is_cut else content
        batches = [
            to_parts(
                _as_batch(entry, where) if items == "samples" else entry,
                reading,
                f"{where}, entry {number}",
            )
            for number, entry in enumerate(entries)
        ]
    # A tensor saved after `expand` is far larger than its file.
    arrays = (array for batch in batches for array in (*batch.inputs, batch.labels))
    check_unpacked_size(path, sum(array.nbytes for array in arrays if isinstance(array, Tensor)))
    source = ArraySource(batches, Labels(reading), where)
    if guessed:
        note = (
            f"the list's {len(content)} entries were taken for {items}. If that is wrong, set "
            "data.items"
        )
        source.notes = [*source.notes, note]
    return source


def _is_list_of_tensors(value: Any) -> bool:
    return isinstance(value, list | tuple) and any(isinstance(item, Tensor) for item in value)


def _by_entry(columns: Mapping[str, Any], where: str) -> list[dict[str, Any]]:
    lists = {
        key: value for key, value in columns.items() if isinstance(value, list | tuple | Tensor)
    }
    lengths = {key: len(value) if getattr(value, "ndim", 1) else 1 for key, value in lists.items()}
    if len(set(lengths.values())) > 1:
        raise InputError(
            f"{where}: each list must be as long as the others, but they are {lengths}"
        )
    return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]


def _likely_items(content: Sequence[Any], reading: Reading, where: str) -> Items:
    if isinstance(content[0], Tensor) and _are_inputs(content, reading):
        return "inputs"
    parts = list(fields(content[0], where)[0].values())
    tensors = [part for part in parts if isinstance(part, Tensor)]
    has_scalar = any(isinstance(part, int | float | str) for part in parts)
    if has_scalar or any(tensor.ndim == 0 for tensor in tensors) or not tensors:
        return "samples"
    if len({len(tensor) for tensor in tensors}) > 1:
        return "samples"
    widest = max(tensors, key=lambda tensor: tensor.ndim)
    *lengths, last = (_length(entry, where) for entry in content)
    if widest.ndim == 1 or (len(set(lengths)) > 1 and widest.ndim < _BATCH_OF_IMAGES):
        return "samples"  # vectors, or sequences of several lengths
    has_labels = any(tensor.ndim == 1 for tensor in tensors)
    is_image = widest.ndim == 3 and {*lengths, last} in ({1}, {3}) and not has_labels
    if is_image:
        return "samples"
    are_images = widest.ndim == _BATCH_OF_IMAGES and min(widest.shape[1::2]) <= _MOST_CHANNELS
    are_tokens = widest.ndim == 2 and widest.dtype in (torch.int32, torch.int64)
    has_leftover = len(lengths) > 1 and last < min(lengths)
    if are_images or are_tokens or has_leftover:
        return "batches"
    raise InputError(
        f"{where} holds a list whose entries have the shape {list(widest.shape)}. Each could be "
        "one sample or a batch. Set data.items=samples or data.items=batches."
    )


def _length(entry: Any, where: str) -> int:
    parts = fields(entry, where)[0].values()
    return next((len(part) for part in parts if isinstance(part, Tensor) and part.ndim), 0)


def _are_inputs(content: Sequence[Any], reading: Reading) -> bool:
    if reading.label is not None or reading.inputs is not None:
        return True
    if not all(isinstance(entry, Tensor) for entry in content):
        return True
    if len({(entry.ndim, entry.is_floating_point()) for entry in content}) > 1:
        return True
    # If a few similar tensors could be either, assume inputs: that guess fails with an error if
    # wrong.
    lengths = {len(entry) if entry.ndim else 0 for entry in content}
    is_few = len(content) <= _MOST_INPUTS and len(lengths) == 1
    return is_few and (
        isinstance(content, tuple) or (content[0].ndim > 1 and max(lengths) > _MOST_CHANNELS)
    )


def _as_batch(sample: Any, where: str) -> Any:
    values, named = fields(sample, where)
    batch = {key: _with_first_axis(value) for key, value in values.items()}
    return batch if named else tuple(batch.values())


def _with_first_axis(value: Any) -> Any:
    if isinstance(value, int | float):
        value = torch.tensor(value)
    return value.unsqueeze(0) if isinstance(value, Tensor) else [value]
