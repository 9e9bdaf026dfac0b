"""Finds the state_dict in a checkpoint and fits it to a module.

The caller puts the file's name in front of each error message.
"""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.core.errors import InputError, describe

NESTING_KEYS = ("state_dict", "model_state_dict", "model")
# A moving average of the weights. Trainers score and publish it, and timm loads it first.
EMA_KEYS = ("state_dict_ema", "model_ema", "ema")
# Added by DataParallel, torch.compile and trainers such as Lightning.
_WRAPPER_PREFIXES = ("module.", "_orig_mod.", "model.")
_KEYS_SHOWN = 5


class State(OrderedDict[str, Any]):
    """Weights with each module's version, by which quantized modules choose the keys to read."""

    def __init__(self, weights: Mapping[Any, Any], versions: Mapping[str, Any]) -> None:
        super().__init__((str(key), value) for key, value in weights.items())
        self._metadata = dict(versions)

    def without(self, prefix: str) -> State:
        def stripped(entries: Mapping[str, Any]) -> dict[str, Any]:
            inside = (key for key in entries if f"{key}.".startswith(prefix))
            return {key[len(prefix) :]: entries[key] for key in inside}

        return State(stripped(self), stripped(self._metadata))


def unwrapped(content: Any, module: nn.Module) -> tuple[State, list[str]]:
    """The weights under the module's own names, and a note for each wrapper that was removed."""
    expected = module.state_dict()
    entries = content if isinstance(content, Mapping) else {}
    unfit = []
    for key in (key for key in EMA_KEYS if isinstance(entries.get(key), Mapping | nn.Module)):
        with suppress(InputError):
            state, notes = _unwrapped(entries[key], expected)
            # Some trainers average only the parameters, or keep them under names of their own.
            if all(name in state or name.endswith("num_batches_tracked") for name in expected):
                return state, [f"took the EMA weights under '{key}'", *notes]
        unfit.append(f"left the EMA weights under '{key}', which lack some of the model's")
    state, notes = _unwrapped(content, expected)
    return state, notes + unfit


def _unwrapped(content: Any, expected: Mapping[str, Any]) -> tuple[State, list[str]]:
    notes = []
    for key in NESTING_KEYS:
        if isinstance(content, Mapping) and isinstance(content.get(key), Mapping | nn.Module):
            content = content[key]
            notes.append(f"took the weights under '{key}'")
    if only_key := _only_weights_key(content):
        content = content[only_key]
        notes.append(f"took the weights under '{only_key}'")
    if isinstance(content, nn.Module):
        content = content.state_dict()
        notes.append("took the weights of the pickled model")
    if not isinstance(content, Mapping) or not any(map(_is_weight, content.values())):
        keys = list(map(str, content)) if isinstance(content, Mapping) else []
        where = f", at the top or under {', '.join(NESTING_KEYS)}. Its keys are {_listed(keys)}"
        raise InputError(
            f"holds no state_dict{where if keys else ''}. "
            "Save one with torch.save(model.state_dict(), path)."
        )
    state = State(content, getattr(content, "_metadata", {}))
    if "n_averaged" not in expected:  # the counter of torch's AveragedModel
        state.pop("n_averaged", None)
    while state and (prefix := _wrapper_of(state, expected)):
        state = state.without(prefix)
        notes.append(f"stripped the prefix '{prefix}'")
    return state, notes


def load_strictly(module: nn.Module, state: State) -> list[str]:
    """Loads the weights, and requires that none is missing and none is left over."""
    expected = module.state_dict(keep_vars=True)
    notes = _fill_tied(state, expected) + _casts(state, expected)
    missing = [key for key in expected if key not in state]
    extra = [key for key in state if key not in expected]
    if not missing and not state._metadata:  # it came from safetensors, or was rebuilt
        state._metadata = getattr(expected, "_metadata", {})
    try:
        # torch makes the final decision on the keys, since modules translate older ones.
        outcome = module.load_state_dict(state, strict=False)
    except Exception as error:
        raise _misfit(missing, extra, state, expected, describe(error)) from error
    # Quantized modules do not report the keys that they leave unread.
    unread = [key for key in extra if not missing and _is_in_quantized_module(key, module)]
    if outcome.missing_keys or outcome.unexpected_keys or unread:
        unexpected = list(dict.fromkeys([*outcome.unexpected_keys, *unread]))
        raise _misfit(outcome.missing_keys, unexpected, state, expected)
    return notes


def _is_weight(value: Any) -> bool:
    packed = value[0] if isinstance(value, tuple) and value else value
    return isinstance(packed, Tensor | torch.ScriptObject)


def _only_weights_key(content: Any) -> Any:
    """The only key that holds weights, such as `net`. None if there are several, or none."""
    if not isinstance(content, Mapping) or any(map(_is_weight, content.values())):
        return None
    nested = {key: value for key, value in content.items() if isinstance(value, Mapping)}
    keys = [key for key, value in nested.items() if any(map(_is_weight, value.values()))]
    return keys[0] if len(keys) == 1 else None


def _wrapper_of(state: State, expected: Collection[str]) -> str | None:
    """A wrapper's prefix on every key. If the model's keys have it too, removing it must help."""
    for prefix in _WRAPPER_PREFIXES:
        if all(key.startswith(prefix) for key in state):
            fit_now = sum(key in expected for key in state)
            fit_after = sum(key.removeprefix(prefix) in expected for key in state)
            if not fit_now or fit_after > fit_now:
                return prefix
    return None


def _fill_tied(state: State, expected: Mapping[str, Any]) -> list[str]:
    """Fills in tied tensors, which a safetensors file stores under only one of their names."""
    names: dict[int, list[str]] = defaultdict(list)
    for key, value in expected.items():
        if isinstance(value, Tensor):
            names[id(value)].append(key)
    notes = []
    for tied in names.values():
        stored = [key for key in tied if isinstance(state.get(key), Tensor)]
        for key in stored[1:]:
            if not _same_values(state[stored[0]], state[key]):
                raise InputError(
                    f"does not fit the model: it has different values for {stored[0]} and {key}, "
                    "which are one tensor in the model"
                )
        for key in tied:
            if stored and key not in state:
                state[key] = state[stored[0]]
                notes.append(f"{key} is tied to {stored[0]}")
    return notes


def _same_values(one: Tensor, other: Tensor) -> bool:
    if one is other or type(one) not in (Tensor, nn.Parameter):  # subclasses lack most operators
        return True
    return one.shape == other.shape and bool(((one == other) | (one != one)).all())


def _casts(state: State, expected: Mapping[str, Any]) -> list[str]:
    """Notes float casts, and refuses others. torch would silently cast integer codes to floats."""
    notes: dict[str, None] = {}
    for key, own in expected.items():
        stored = state.get(key)
        if not (isinstance(own, Tensor) and isinstance(stored, Tensor)):
            continue
        found, wanted = (str(t.dtype).removeprefix("torch.") for t in (stored, own))
        if stored.is_floating_point() and own.is_floating_point():
            if found != wanted:
                notes[f"cast {found} weights to the model's {wanted}"] = None
        elif found != wanted and (isinstance(own, nn.Parameter) or own.is_quantized):
            raise InputError(
                f"does not fit the model: {key} is {found} there, and {wanted} in the model."
                f"{_form_hint(state, expected)}"
            )
    return list(notes)


def _is_in_quantized_module(key: str, module: nn.Module) -> bool:
    for name in key.split(".")[:-1]:
        module = dict(module.named_children()).get(name, module)
    return type(module).__module__.startswith("torch.ao.nn.")


def _form_hint(state: State, expected: Mapping[str, Any]) -> str:
    stored, own = (
        any("_packed_params" in key or getattr(v, "is_quantized", False) for key, v in it.items())
        for it in (state, expected)
    )
    if stored == own:
        return ""
    if stored:
        return " The checkpoint is quantized, so the factory must return the converted model."
    return (
        " The model is converted and the checkpoint is not. Load the checkpoint in the factory, "
        "before converting."
    )


def _misfit(
    missing: Sequence[str],
    extra: Sequence[str],
    state: State,
    expected: Mapping[str, Any],
    cause: str = "",
) -> InputError:
    keyed = (("it lacks", missing), ("the model has no", extra))
    faults = "; ".join(f"{problem} {_listed(keys)}" for problem, keys in keyed if keys) or cause
    return InputError(f"does not fit the model: {faults.rstrip('.')}.{_form_hint(state, expected)}")


def _listed(keys: Sequence[str]) -> str:
    rest = len(keys) - _KEYS_SHOWN
    return ", ".join(keys[:_KEYS_SHOWN]) + (f" and {rest} more" if rest > 0 else "")
