"""Finds a runtime by its name or its dotted path. Config checks read this, so it needs no torch."""

from __future__ import annotations

import functools
import importlib.util
import inspect
import pkgutil
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from pipeline.core import extras, plugins
from pipeline.core.configs.wording import Called
from pipeline.core.errors import DeviceAbsentError, InputError, did_you_mean

if TYPE_CHECKING:
    from pipeline.runtimes.base import Runtime

_HOME = "pipeline.runtimes"  # a package for each, whose module `runtime` has the class as RUNTIME
# The formats that only one runtime reads.
RUNTIME_OF_SUFFIX = {".xml": "openvino", ".pte": "executorch"}
DEPLOYED_SUFFIXES = (".onnx", *RUNTIME_OF_SUFFIX)
MODEL_SUFFIXES = (".pt2", *DEPLOYED_SUFFIXES)


def runtime_of(choice: str | Mapping[str, Any] | Runtime) -> Runtime:
    """Builds a runtime from a name, a dotted path, or a mapping of `name` and options.

    A runtime object is returned unchanged.
    """
    base = plugins.locate(f"{_HOME}.base.Runtime")
    if isinstance(choice, base):
        return choice
    options = dict(_checked(_as_entry(choice)))
    name = options.pop("name")
    kind = plugins.locate(name if "." in name else f"{_HOME}.{name}.runtime.RUNTIME")
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise InputError(f"'{name}' is not a subclass of pipeline.runtimes.FileRuntime")
    known = inspect.signature(kind).parameters
    for key in options.keys() - known.keys():
        raise InputError(f"the runtime {name} has no option '{key}'. {did_you_mean(key, known)}")
    return kind(**options)


built_in = functools.cache(runtime_of)


def require_runnable(name: str, recipe: Mapping[str, Any]) -> None:
    """Refuses a recipe that a built-in runtime cannot run. Other runtimes are checked later."""
    if "." not in name and importlib.util.find_spec(f"{_HOME}.{name}.support"):
        plugins.locate(f"{_HOME}.{name}.support.SUPPORT").require(recipe)


def require_installed(name: str) -> None:
    """Raises DeviceAbsentError for a missing runtime, so that its stages are skipped."""
    if importlib.util.find_spec(name) is None:
        raise DeviceAbsentError(extras.missing(name))


def _as_entry(choice: Any) -> Any:
    return {"name": choice} if isinstance(choice, str) else choice


def _checked(entry: Any) -> dict[str, Any]:
    name = entry.get("name") if isinstance(entry, Mapping) else None
    if not isinstance(name, str):
        raise InputError(f"a runtime is a name or a dotted path, not {entry!r}")
    packages = pkgutil.iter_modules(importlib.import_module(_HOME).__path__)
    known = [package.name for package in packages if package.ispkg]
    if "." in name:
        plugins.require_module(name)
    elif name not in known:
        hint = did_you_mean(name, known)
        raise InputError(
            f"unknown runtime '{name}'. {hint} For your own runtime, give its dotted path."
        )
    return dict(entry)


RuntimeEntry = Annotated[
    dict[str, Any], BeforeValidator(_as_entry), AfterValidator(_checked), Called("runtime")
]
