"""A fingerprint of a live object: its data, and the code that it can reach.

What is not understood is refused, never skipped.
"""

from __future__ import annotations

import copyreg
import hashlib
import itertools
import logging
import os
import types
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx import Graph, Node
from torch.utils.hooks import RemovableHandle

from pipeline.cache import code, modules
from pipeline.cache.files import NoFingerprintError, file_sha256
from pipeline.cache.user_code import with_imports
from pipeline.core.errors import describe

_PLAIN = (type(None), bool, int, float, complex, bytes, range, type(...))
_NAMED = (torch.dtype, torch.device, torch.layout, torch.memory_format, torch.qscheme)
# They change nothing that is computed. `code` reads the variables that a function names.
_INERT = (logging.Logger, RemovableHandle, type(os.environ))
# Export leaves a copy in the place of each, so it must not count whether two are one object.
_COPIED_BY_EXPORT = (list, dict, tuple, deque)
_MOST_OBJECTS = 2_000_000


class Fingerprint:
    """`content` is equal in any folder and under any Python. `exact` also covers what is not."""

    def __init__(self, *values: Any) -> None:
        self.user_files: set[Path] = set()
        self.installed_files: set[Path] = set()
        self.texts: set[str] = set()  # any of which may name a file
        self._content, self._local = hashlib.sha256(), hashlib.sha256()
        self._seen: dict[int, tuple[int, Any]] = {}  # holding an object keeps its id its own
        self._count = itertools.count()
        self._place: list[str] = []
        self._here = f"{Path.cwd()}{os.sep}"
        try:
            self.add(values)
            self.sources = {file: file_sha256(file) for file in with_imports(self.user_files)}
            self.add(sorted(self.sources.values()))
            self.add_local(sorted(map(file_sha256, self.installed_files)))
        except Exception as error:
            cause = str(error) if isinstance(error, NoFingerprintError) else describe(error)
            place = f"'{'.'.join(self._place[-8:])}'" if self._place else "it"
            raise NoFingerprintError(f"{place} has no fingerprint: {cause}") from error
        finally:
            self._seen.clear()
        self.content = self._content.hexdigest()
        self.exact = hashlib.sha256(self._content.digest() + self._local.digest()).hexdigest()

    def add(self, value: Any) -> None:
        kind = type(value)
        if kind is str:
            self._add_text(value)
        elif kind in _PLAIN or isinstance(value, _NAMED):
            self._write(kind.__name__, repr(value))
        elif kind in (tuple, torch.Size):
            self._write("tuple", str(len(value)))
            for item in value:
                self.add(item)
        elif kind in (set, frozenset):
            self._add_set(value)
        elif id(value) in self._seen:  # tied weights are not two equal ones
            self._write("again", str(self._seen[id(value)][0]))
        elif (number := next(self._count)) > _MOST_OBJECTS:
            raise NoFingerprintError(f"it holds over {_MOST_OBJECTS:,} objects")
        else:
            self._seen[id(value)] = number, value
            self._add_object(value)
            if isinstance(value, _COPIED_BY_EXPORT) or _is_frozen(value):
                del self._seen[id(value)]

    def add_named(self, values: Mapping[Any, Any]) -> None:
        self._write("mapping", str(len(values)))
        for name, value in list(values.items()):
            self.add(name)
            is_shown = isinstance(name, str) and name not in modules.CONTAINERS
            self._place += [name] * is_shown
            self.add(value)
            del self._place[len(self._place) - is_shown :]

    def add_local(self, value: object) -> None:
        """Plain values that may differ between two checkouts or installations of the same thing."""
        self._local.update(ascii(value).encode() + b"\n")

    def _add_object(self, value: Any) -> None:
        if type(value) is list:
            self.add(("list", *value))
        elif type(value) in (dict, types.MappingProxyType):
            self.add_named(value)
        elif isinstance(value, Tensor):
            self._add_tensor(value)
        elif type(value) is np.ndarray and not value.dtype.hasobject:
            self._write("array", repr((value.dtype.descr, value.shape)))
            self._content.update(value.tobytes())
        elif isinstance(value, nn.Module):
            modules.add_module(self, value)
        elif isinstance(value, Graph):
            modules.add_graph(self, value)
        elif isinstance(value, Node):
            self._write("node", value.name)
        elif isinstance(value, PurePath):
            self._add_text(str(value))
        elif isinstance(value, weakref.ref):
            self.add(("weak", value()))
        elif isinstance(value, _INERT):
            self._write("inert", type(value).__name__)
        elif not code.add_code(self, value):
            self._add_instance(value)

    def _add_instance(self, value: Any) -> None:
        """As pickle sees it, which covers state that is kept in C, and with what it leaves out."""
        attributes = getattr(value, "__dict__", {})  # first, since asking makes it for some types
        try:
            if isinstance(value, torch.ScriptObject):
                reduced: Any = (value.__getstate__(),)
            elif reducer := copyreg.dispatch_table.get(type(value)):
                reduced = reducer(value)
            else:
                reduced = value.__reduce_ex__(4)
        except Exception:
            raise NoFingerprintError(f"the state of a {type(value).__name__} is hidden") from None
        self.add(type(value))
        self.add_named(attributes)
        for position, part in enumerate([reduced] if isinstance(reduced, str) else reduced):
            is_items = position > 2 and isinstance(part, Iterator)
            self.add(tuple(part) if is_items else part)

    def _add_tensor(self, tensor: Tensor) -> None:
        is_parameter = isinstance(tensor, nn.Parameter)
        self.add((type(tensor).__name__, tensor.dtype, is_parameter and tensor.requires_grad))
        self.add((tensor._backward_hooks and list(tensor._backward_hooks.values())) or None)
        self.add_named(vars(tensor))
        if type(tensor) not in (Tensor, nn.Parameter):
            self.add(type(tensor))
            if hasattr(tensor, "__tensor_flatten__"):
                return  # a wrapper, whose attributes are all that it holds
        if tensor.layout is not torch.strided or tensor.is_meta or tensor.is_nested:
            raise NoFingerprintError("it is a sparse, nested or meta tensor")
        self.add((tensor.shape, tensor.stride(), tensor.device.type))
        if tensor.is_quantized:
            self.add(_quantization(tensor))
            tensor = tensor.int_repr()
        self._content.update(tensor_bytes(tensor))

    def _add_set(self, items: set[Any] | frozenset[Any]) -> None:
        """Their order differs from one process to the next."""
        if all(type(item) is str or type(item) in _PLAIN for item in items):
            self._write("set", repr(sorted(map(repr, items))))
        else:
            self.add(("set", *sorted(items, key=lambda item: Fingerprint(item).exact)))

    def _add_text(self, text: str) -> None:
        self.texts.add(text)
        if f"{text}{os.sep}".startswith(self._here):
            self.add_local(text)
            text = f".{os.sep}{text[len(self._here) :]}"
        self._write("text", text)

    def _write(self, kind: str, text: str) -> None:
        self._content.update(f"{kind} {len(text)} {text}".encode(errors="backslashreplace"))


def _is_frozen(value: Any) -> bool:
    """Models share such records when they are made, and have a copy each when they are read."""
    return getattr(getattr(type(value), "__dataclass_params__", None), "frozen", False)


def _quantization(tensor: Tensor) -> tuple[Any, ...]:
    if tensor.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
        return tensor.qscheme(), tensor.q_scale(), tensor.q_zero_point()
    scales, zero_points = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return tensor.qscheme(), scales.tolist(), zero_points.tolist(), tensor.q_per_channel_axis()


def tensor_bytes(tensor: Tensor) -> memoryview:
    """With no copy, where the tensor is contiguous and on the CPU."""
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().reshape(-1)
    if flat.stride() != (1,):
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy().data
