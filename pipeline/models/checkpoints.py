"""Reads checkpoints, weights-only unless they are trusted, and loads them strictly."""

from __future__ import annotations

import os
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from pipeline.core.errors import InputError, describe, with_home
from pipeline.models.archives import check_model_archive
from pipeline.models.runtime_names import MODEL_SUFFIXES
from pipeline.models.state_dicts import EMA_KEYS, NESTING_KEYS, load_strictly, unwrapped

_GIT_LFS_POINTER = b"version https://git-lfs"
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
_OPT_IN = "If you trust the file, set trust_pickle=true beside its path."


def with_weights(
    source: Any, checkpoint: str | os.PathLike[str] | None = None, trust_pickle: bool = False
) -> tuple[Any, list[str]]:
    """Loads a checkpoint into a module in place, or unpickles a whole module from a trusted file.

    Any other source is returned unchanged. The notes that come with it say what was unwrapped.
    """
    notes: list[str] = []
    if isinstance(source, str | os.PathLike):
        path = with_home(source)
        if path.suffix.lower() not in MODEL_SUFFIXES and path.is_file():
            source, notes = _pickled_model(path, trust_pickle)
    if checkpoint is None:
        return source, notes
    if not isinstance(source, nn.Module):
        what = source if isinstance(source, str | os.PathLike) else f"a {type(source).__name__}"
        raise InputError(f"a checkpoint loads into an nn.Module, not into {what}")
    return source, notes + load_checkpoint(source, with_home(checkpoint), trust_pickle)


def load_checkpoint(module: nn.Module, path: Path, trust_pickle: bool = False) -> list[str]:
    """Loads the weights strictly, and returns a note for each change that made the keys fit."""
    content = _read(path, trust_pickle)
    try:
        state, notes = unwrapped(content, module)
        return notes + load_strictly(module, state)
    except InputError as error:
        raise InputError(f"{path} {error}") from error


def _pickled_model(path: Path, trust_pickle: bool) -> tuple[nn.Module, list[str]]:
    if not trust_pickle:
        check_model_archive(path)
        raise InputError(
            f"{path} is not an .onnx or .pt2 file. A checkpoint needs a `factory` too, or in "
            "Python load_model(module, checkpoint=path). A whole pickled model can run code when "
            f"it is loaded. {_OPT_IN}"
        )
    content = _read(path, trust_pickle)
    if isinstance(content, nn.Module):
        return content, []
    for key in (*EMA_KEYS, *NESTING_KEYS):
        if isinstance(content, Mapping) and isinstance(content.get(key), nn.Module):
            return content[key], [f"took the model under '{key}'"]
    raise InputError(
        f"{path} holds a {type(content).__name__}, not a whole model. A checkpoint needs a "
        "`factory` too, or in Python load_model(module, checkpoint=path)."
    )


def _read(path: Path, trust_pickle: bool) -> Any:
    if not path.is_file():
        raise InputError(f"{path} is a folder" if path.is_dir() else f"no such file: {path}")
    check_model_archive(path)
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        content = torch.load(path, map_location="cpu", weights_only=not trust_pickle)
    except Exception as error:
        raise InputError(_unreadable(path, error, trust_pickle)) from error
    for item in content.values() if isinstance(content, Mapping) else [content]:
        if isinstance(item, nn.Module):
            _complete(item)
    return content


def _complete(module: nn.Module) -> None:
    """Restores the nn.Module attributes that a quantized conv loses when it is pickled."""
    if "_modules" not in vars(module):
        own = dict(vars(module))
        nn.Module.__init__(module)
        vars(module).update(own)
    for child in module.children():
        _complete(child)


def _unreadable(path: Path, error: Exception, trust_pickle: bool) -> str:
    start = b""
    if os.access(path, os.R_OK):
        with path.open("rb") as file:
            start = file.read(32)
    if start.startswith(_GIT_LFS_POINTER):
        return f"{path} is a Git LFS pointer, not the weights. Fetch them with git lfs pull."
    if path.stat().st_size == 0:
        return f"cannot read the checkpoint {path}: it is empty"
    if _LEGACY_MAGIC in start and "not in the zipfile format" in str(error):
        return (
            f"{path} has torch.save's format from before version 1.6, which this torch cannot "
            f"read without letting it run code. {_OPT_IN}"
        )
    if isinstance(error, pickle.UnpicklingError):
        if not start.startswith((b"PK", pickle.PROTO)):
            return f"{path} is not a file that torch.save wrote, or it is damaged"
        if not trust_pickle:
            named = re.search(r"GLOBAL ([\w.]+)", str(error))
            return (
                f"{path} holds Python objects{f' ({named[1]})' if named else ''}, which could run "
                f"code when loaded. {_OPT_IN} Or save the weights alone, with "
                "torch.save(model.state_dict(), path)."
            )
    if trust_pickle and isinstance(error, ImportError | AttributeError):
        return (
            f"cannot unpickle {path}: {describe(error)}. Its classes must import under the names "
            "that they were saved with, and a converted FX model never unpickles. Save the "
            "state_dict instead, and give the model's `factory`."
        )
    return f"cannot read the checkpoint {path}: {describe(error)}"
