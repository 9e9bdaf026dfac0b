"""Hashes of tensors, modules and graphs, by their content."""

from __future__ import annotations

import dataclasses
import hashlib
import os
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from pipeline.cache.files import NoFingerprintError
from pipeline.cache.user_code import is_installed, with_imports
from pipeline.core.errors import describe
from pipeline.models.layer_ids import LAYER_ID_KEY

_PLAIN = (type(None), bool, int, float, complex, bytes, Enum, np.generic, torch.dtype)
_STORED = ("_parameters", "_buffers", "_modules")
_TORCHS_RECORDS = vars(nn.Module()).keys() - {*_STORED, "training"}  # its tables of hooks


def sha256(value: Any) -> str:
    """Hashes a value by content. Code, and objects of installed packages, count only by type."""
    digest = hashlib.sha256()
    try:
        for part in _parts(value, set()):
            content = part.encode(errors="backslashreplace") if isinstance(part, str) else part
            digest.update(len(content).to_bytes(8))
            digest.update(content)
    except Exception as error:  # such as a sparse tensor, or a list that holds itself
        raise NoFingerprintError(f"the model cannot be hashed: {describe(error)}") from error
    return digest.hexdigest()


def source_files(value: Any) -> set[Path]:
    """The user's files that define a module's classes, with those that they import."""
    parts = value.modules() if isinstance(value, nn.Module) else ()
    return with_imports(_user_files({type(it) for it in parts}))


def tensor_bytes(tensor: Tensor) -> memoryview:
    """A tensor's raw bytes. They are not copied if it is contiguous and on the CPU."""
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().reshape(-1)
    if flat.stride() != (1,):
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy().data


def _parts(value: Any, seen: set[int]) -> Iterator[str | memoryview]:
    yield type(value).__name__
    inner: Iterable[Any] = ()
    if isinstance(value, str | PurePath):
        yield str(value).replace(f"{Path.cwd()}{os.sep}", "")  # the same in a copy of the project
    elif isinstance(value, _PLAIN):
        yield repr(value)
    elif isinstance(value, Tensor) and hasattr(value, "__tensor_flatten__"):
        inner = [getattr(value, name) for name in value.__tensor_flatten__()[0]]
    elif isinstance(value, Tensor):
        yield f"{value.dtype} {list(value.shape)} {value.requires_grad}"
        yield tensor_bytes(value.dequantize() if value.is_quantized else value)
    elif isinstance(value, np.ndarray):
        yield f"{value.dtype} {value.shape} {hashlib.sha256(value.tobytes()).hexdigest()}"
    elif isinstance(value, set | frozenset):
        yield repr(sorted(map(repr, value)))  # their order differs from one process to the next
    elif isinstance(value, Mapping | list | tuple | deque):
        yield str(len(value))
        inner = value.items() if isinstance(value, Mapping) else value
    elif isinstance(value, torch.ScriptObject):  # torch.ao's kernels pack their weights in these
        inner = [value.__getstate__()]
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        inner = [getattr(value, it.name) for it in dataclasses.fields(value)]
    elif id(value) not in seen:
        seen.add(id(value))
        inner = _state(value)
    for item in inner:
        yield from _parts(item, seen)


def _state(value: Any) -> list[Any]:
    """The state to hash of a module, a config, or an object of one of the user's classes."""
    if isinstance(value, GraphModule):
        layers = [node.meta.get("custom", {}).get(LAYER_ID_KEY) for node in value.graph.nodes]
        constants = {name: it for name, it in vars(value).items() if isinstance(it, Tensor)}
        return [str(value.graph), layers, constants, *(vars(value)[name] for name in _STORED)]
    if isinstance(value, nn.Module):
        return [it for it in vars(value).items() if it[0] not in _TORCHS_RECORDS]
    is_open = type(value).__name__.endswith(("Config", "Namespace")) or _user_files([type(value)])
    return [getattr(value, "__dict__", None)] if is_open else []


def _user_files(classes: Iterable[type]) -> set[Path]:
    homes = (sys.modules.get(base.__module__) for own in classes for base in own.__mro__)
    files = (getattr(home, "__file__", None) for home in homes)
    return {Path(file) for file in files if file and not is_installed(file)}
