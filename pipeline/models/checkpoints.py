"""Loads weights into a module: weights only, and strictly."""

from __future__ import annotations

import pickle
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from pipeline.errors import InputError, describe

_NESTING_KEYS = ("state_dict", "model_state_dict", "model")
_WRAPPER_PREFIXES = ("module.", "_orig_mod.")  # added by DataParallel and torch.compile
_KEYS_SHOWN = 5


def load_checkpoint(module: nn.Module, path: Path) -> list[str]:
    """Returns a note for each thing that was unwrapped to make the keys fit."""
    state = _read(path)
    expected = module.state_dict()
    notes = []
    for key in _NESTING_KEYS:
        if isinstance(state, Mapping) and isinstance(state.get(key), Mapping):
            state = state[key]
            notes.append(f"took the weights under '{key}'")
    if not isinstance(state, Mapping) or not any(isinstance(v, Tensor) for v in state.values()):
        raise InputError(
            f"{path} holds no state_dict. Save one with torch.save(model.state_dict())."
        )
    for prefix in _WRAPPER_PREFIXES * 2:
        is_wrapped = all(str(key).startswith(prefix) for key in state)
        if is_wrapped and not all(key.startswith(prefix) for key in expected):
            state = {key.removeprefix(prefix): value for key, value in state.items()}
            notes.append(f"stripped the prefix '{prefix}'")
    try:
        outcome = module.load_state_dict(state, strict=False)
    except (RuntimeError, KeyError) as error:  # shapes differ, or a packed weight is missing
        raise InputError(f"{path} does not fit the model: {describe(error)}") from error
    faults = [
        f"{problem} {_listed(keys)}"
        for problem, keys in (
            ("it lacks", outcome.missing_keys),
            ("the model has no", outcome.unexpected_keys),
        )
        if keys
    ]
    if faults:
        raise InputError(f"{path} does not fit the model: {'; '.join(faults)}")
    return notes


def _read(path: Path) -> Any:
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} is not a plain checkpoint: it is damaged, or it holds Python objects, which "
            "could run code when loaded. Save the weights with torch.save(model.state_dict())."
        ) from error
    except Exception as error:
        raise InputError(f"cannot read the checkpoint {path}: {describe(error)}") from error


def _listed(keys: Sequence[str]) -> str:
    rest = len(keys) - _KEYS_SHOWN
    return ", ".join(keys[:_KEYS_SHOWN]) + (f" and {rest} more" if rest > 0 else "")
