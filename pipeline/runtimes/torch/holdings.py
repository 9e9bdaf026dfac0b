"""The bytes that tensors really occupy."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    **dict.fromkeys(
        (torch.sparse_csr, torch.sparse_bsr), ("crow_indices", "col_indices", "values")
    ),
    **dict.fromkeys(
        (torch.sparse_csc, torch.sparse_bsc), ("ccol_indices", "row_indices", "values")
    ),
}


class Tally:
    """Counts each byte once, however many tensors are tied to it or are views of it."""

    def __init__(self) -> None:
        self._views: dict[object, dict[object, int]] = defaultdict(dict)

    def add(self, tensors: Iterable[Tensor]) -> int:
        """The bytes of these tensors that were not counted before."""
        return sum(self._add(part) for tensor in tensors for part in _parts(tensor))

    def _add(self, tensor: Tensor) -> int:
        if tensor.is_mkldnn:  # it shows no storage
            storage, capacity, view = id(tensor), tensor.nbytes, None
        else:
            storage, capacity = (
                tensor.untyped_storage().data_ptr(),
                tensor.untyped_storage().nbytes(),
            )
            view = tensor.storage_offset(), tensor.numel()
        views = self._views[tensor.device, storage]
        before = min(capacity, sum(views.values()))
        views[view] = tensor.numel() * tensor.element_size()
        return min(capacity, sum(views.values())) - before


def bytes_of(value: Any) -> int:
    return Tally().add(tensors_in(value))


def tensors_in(value: Any) -> list[Tensor]:
    """Also those inside objects, such as a cache of keys and values. Modules are not entered."""
    found, seen, waiting = [], set(), [value]
    while waiting:
        item = waiting.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, Mapping):
            waiting += item.values()
        elif isinstance(item, list | tuple | set | frozenset):
            waiting += item
        elif hasattr(item, "__dict__") and not (callable(item) or inspect.ismodule(item)):
            waiting += vars(item).values()
    return found


def own_tensors(module: nn.Module) -> Iterator[Tensor]:
    """Parameters and buffers, saved or not, and tensors that are plain attributes."""
    for name, value in vars(module).items():
        if name != "meta":  # a graph's notes, with stand-ins for tensors
            held = value.values() if isinstance(value, dict) else value
            items = held if isinstance(value, dict | list | tuple) else [value]
            yield from (item for item in items if isinstance(item, Tensor))


def _parts(tensor: Tensor) -> Iterator[Tensor]:
    if hasattr(tensor, "__tensor_flatten__"):  # it reports the float type that it stands for
        for name in tensor.__tensor_flatten__()[0]:
            yield from _parts(getattr(tensor, name))
    elif tensor.layout in _SPARSE_PARTS:
        yield from (getattr(tensor, part)() for part in _SPARSE_PARTS[tensor.layout])
    elif not tensor.is_meta:
        yield tensor
