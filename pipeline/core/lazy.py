"""Public names that load on first use, so that importing their package does not import torch."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any


def lazy_names(
    package: str, homes: Mapping[str, str]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """A package's `__getattr__` and `__dir__`. `homes` gives each name's module within it."""

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module '{package}' has no attribute '{name}'")
        return getattr(importlib.import_module(f"{package}.{homes[name]}"), name)

    def names() -> list[str]:
        return sorted({*vars(sys.modules[package]), *homes})

    return find, names


def make_callable(package: ModuleType, home: str) -> None:
    """Lets a subpackage be called as the public function of the same name, which it would hide."""

    class Package(ModuleType):
        @property
        def __wrapped__(self) -> Any:
            return getattr(importlib.import_module(home), self.__name__.rpartition(".")[2])

        @property
        def __doc__(self) -> str | None:  # type: ignore[override]
            return self.__wrapped__.__doc__

        def __call__(self, *args: Any, **keywords: Any) -> Any:
            return self.__wrapped__(*args, **keywords)

    package.__class__ = Package
