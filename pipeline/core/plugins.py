"""Finds the user's own code, named in config by a dotted path or a `_target_` mapping."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable, Mapping
from functools import partial
from importlib.machinery import PathFinder
from types import SimpleNamespace
from typing import Any

from pipeline.core import caller_code, extras
from pipeline.core.errors import InputError, describe, did_you_mean

Reference = str | Mapping[str, Any] | Callable[..., Any]

# Built-in factories that need an extra. Without it, the config is refused before the run starts.
_NEEDS = {"pipeline.models.hub.timm": "timm", "pipeline.models.hub.huggingface": "transformers"}
_OF_A_NOTEBOOK = "Code from a notebook or a script works only when that calls quantscope.run."


def target_of(reference: str | Mapping[str, Any]) -> str:
    """The dotted path in a reference."""
    target = reference if isinstance(reference, str) else reference.get("_target_")
    if not isinstance(target, str):
        raise InputError("a mapping needs `_target_`, the dotted path of a function or class")
    parts = target.split(".")
    if len(parts) < 2 or not all(part.isidentifier() for part in parts):
        raise InputError(f"'{target}' is not a dotted path such as my_net.build")
    return target


def require_module(reference: str | Mapping[str, Any]) -> None:
    """Refuse a reference whose module does not exist, without importing any of it."""
    target = target_of(reference)
    if caller_code.stored_file(target):
        return
    parts = _NEEDS.get(target, target).split(".")
    try:
        spec = importlib.util.find_spec(parts[0])
    except ValueError:  # loaded already, with no spec: `__main__`
        return
    if spec is None:
        raise InputError(_missing_module(parts[0]))
    # A folder without __init__.py defines no names, so the next part must be a file or a folder.
    for part in parts[1:-1]:
        if spec.origin is not None:
            return
        name = f"{spec.name}.{part}"
        found = PathFinder.find_spec(part, list(spec.submodule_search_locations or []))
        if found is None:
            raise InputError(_missing_module(name))
        spec = found


def locate(path: str) -> Any:
    """Import the object at a dotted path."""
    require_module(path)
    parts = path.split(".")
    try:
        found: Any = importlib.import_module(parts[0])
        if file := caller_code.stored_file(path):
            found = SimpleNamespace(**{parts[1]: caller_code.load(file)})
        for index, part in enumerate(parts[1:], start=1):
            name = ".".join(parts[: index + 1])
            if hasattr(found, part):
                found = getattr(found, part)
            elif hasattr(found, "__path__") and importlib.util.find_spec(name):
                found = importlib.import_module(name)
            else:
                public = (item for item in dir(found) if not item.startswith("_"))
                owner = ".".join(parts[:index])
                hint = _OF_A_NOTEBOOK if owner == "__main__" else did_you_mean(part, public)
                raise InputError(f"'{owner}' has no '{part}'. {hint}")
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"importing '{path}' failed: {describe(error)}") from error
    return found


def function_of(reference: Reference) -> Callable[..., Any]:
    """The callable that a reference names, before any arguments are given to it."""
    if callable(reference):
        return reference
    path = target_of(reference)
    function = locate(path)
    if not callable(function):
        raise InputError(f"'{path}' is a {type(function).__name__}, not a function or class")
    return function


def build(reference: Reference, **extra: Any) -> Any:
    """Call a factory. A mapping's other keys are its arguments, and may be `_target_`s too."""
    function = function_of(reference)
    if not isinstance(reference, Mapping):
        return function(**extra)
    if "_args_" in reference or "_partial_" in reference:
        from hydra.utils import instantiate

        return instantiate(dict(reference), _convert_="all", **extra)
    arguments = {key: _argument(item) for key, item in reference.items() if key != "_target_"}
    return function(**{**arguments, **extra})


def as_callable(reference: Reference) -> Callable[..., Any]:
    """A loss or a metric as a function. A class, such as `torch.nn.L1Loss`, is instantiated."""
    function = function_of(reference)
    if isinstance(function, type):
        return build(reference)
    if isinstance(reference, Mapping):
        arguments = {key: _argument(item) for key, item in reference.items() if key != "_target_"}
        return partial(function, **arguments)
    return function


def name_of(reference: Reference) -> str:
    """The short name under which a user's function shows in a table."""
    if callable(reference):
        return getattr(reference, "__name__", type(reference).__name__)
    return target_of(reference).rpartition(".")[2]


def _argument(value: Any) -> Any:
    if isinstance(value, Mapping):
        if "_target_" in value:
            return build(value)
        return {key: _argument(item) for key, item in value.items()}
    return [_argument(item) for item in value] if isinstance(value, list) else value


def _missing_module(name: str) -> str:
    if name in extras.MODULES:
        return extras.missing(extras.MODULES[name], name)
    return f"no module '{name}' in the current directory or among the installed packages"
