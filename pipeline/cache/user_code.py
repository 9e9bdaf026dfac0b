"""Tells the user's source files from installed ones, and follows their imports."""

from __future__ import annotations

import ast
import importlib.util
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

OWN_PACKAGE = Path(__file__).parents[1]

_INSTALLED_FOLDERS = {"site-packages", "dist-packages"}
_NOT_THE_USERS = tuple(
    f"{folder}{os.sep}"
    for folder in (
        OWN_PACKAGE,
        sysconfig.get_path("stdlib"),
        Path(sys.base_prefix) / "DLLs",  # Windows keeps the standard library's extensions there
    )
)


@lru_cache(maxsize=4096)
def is_installed(file: str) -> bool:
    """Whether it is Python's, ours or an installed package's. An editable install is not."""
    if file.startswith(("<frozen", *_NOT_THE_USERS)):
        return True
    return not _INSTALLED_FOLDERS.isdisjoint(Path(file).parts)


def with_imports(files: Iterable[Path]) -> set[Path]:
    """These files and all of the user's that they import, even from inside a function."""
    found: set[Path] = set()
    waiting = list(files)
    while waiting:
        file = waiting.pop()
        if file not in found and file.is_file() and not is_installed(str(file)):
            found.add(file)
            waiting += _imported_by(file) if file.suffix == ".py" else ()
    return found


def named_files(reference: Any) -> set[Path]:
    """The user's files behind a dotted path, a `_target_` mapping or a list of those."""
    return with_imports(file for name in _dotted_paths(reference) for file in module_files(name))


def _dotted_paths(reference: Any, is_argument: bool = False) -> Iterator[str]:
    if isinstance(reference, Mapping):
        for key, item in reference.items():
            yield from _dotted_paths(item, is_argument=key != "_target_")
    elif isinstance(reference, list):
        for item in reference:
            yield from _dotted_paths(item, is_argument)
    elif isinstance(reference, str) and not is_argument:
        yield reference


def module_files(name: str) -> list[Path]:
    """The files that importing a dotted path would run. Nothing is imported."""
    top, *rest = name.split(".")
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return []
    if spec is None:
        return []
    own = [Path(spec.origin)] if spec.has_location and spec.origin else []
    folders = spec.submodule_search_locations or ()
    return own + [file for folder in folders for file in _files_below(Path(folder), rest)]


def _imported_by(file: Path) -> Iterator[Path]:
    for level, name in _imports_in(file.read_bytes()):
        if not level:
            yield from module_files(name)
        elif level <= len(file.parents):
            package = file.parents[level - 1]
            yield package / "__init__.py"
            yield from _files_below(package, name.split("."))


@lru_cache(maxsize=1024)
def _imports_in(source: bytes) -> list[tuple[int, str]]:
    """Each import's leading dots and path. A name after `from` may be a module too."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return []  # it cannot be imported, so it imports nothing
    found = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            found += [(0, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            prefix = f"{node.module}." if node.module else ""
            found += [(node.level, prefix + alias.name) for alias in node.names]
    return found


def _files_below(folder: Path, parts: list[str]) -> Iterator[Path]:
    for part in parts:
        folder /= part
        for file in (folder.with_name(f"{part}.py"), folder / "__init__.py"):
            if file.is_file():
                yield file
