"""Finds the entries of config groups: in the user's folders first, then among the built-in."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pipeline.core.configs import limits
from pipeline.core.configs.files import read_yaml
from pipeline.core.errors import InputError, did_you_mean, with_home

_PACKAGE = Path(__file__).parents[2]
# A wheel carries conf/ inside the package; a checkout has it beside the package.
BUILT_IN = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"

FILE_GROUPS = ("target", "recipe")  # their entry may be given as a path
_SUFFIXES = (".yaml", ".yml")


def without_suffix(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith(_SUFFIXES) else name


def find_file(name: str, folders: Sequence[Path]) -> Path | None:
    """The file for a name such as `recipe/wide`, in the first folder that has one.

    Hydra turns `target=chips/mine.yaml` into `target/chips/mine.yaml`, which means that path.
    """
    group, _, path = name.partition("/")
    is_path = group in FILE_GROUPS and path != without_suffix(path)
    if is_path and with_home(path).is_file():
        return with_home(path)
    for folder in folders:
        stem = folder / without_suffix(name)
        files = [file for file in _yaml_files(stem.parent) if file.stem == stem.name]
        if len(files) > 1:
            raise InputError(f"{files[0]} and {files[1].name} have the same name. Remove one.")
        if files:
            return files[0]
    return None


def group_options(group: str, folders: Sequence[Path] = ()) -> list[str]:
    files = (file for root in (*folders, BUILT_IN) for file in _yaml_files(root / group))
    return sorted({file.stem for file in files if not file.name.startswith(".")})


def read_entry(group: str, name: str, folders: Sequence[Path] = ()) -> dict[str, Any]:
    """An entry of a config group by its name, or the YAML file at that path."""
    is_path = name != without_suffix(name)
    file = with_home(name) if is_path else _entry_file(group, name, folders)
    return _with_defaults([file], group, folders)


def merged(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """Mappings merge key by key; anything else in `over` replaces what `base` has."""
    result = dict(base)
    for key, value in over.items():
        both_mappings = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        result[key] = merged(base[key], value) if both_mappings else value
    return result


def _yaml_files(folder: Path) -> list[Path]:
    return sorted(f for f in folder.glob("*") if f.suffix.lower() in _SUFFIXES and f.is_file())


def _entry_file(group: str, name: str, folders: Sequence[Path]) -> Path:
    file = find_file(f"{group}/{name}", (*folders, BUILT_IN))
    if file is None:
        hint = did_you_mean(name, group_options(group, folders))
        raise InputError(f"no {group} '{name}'. {hint}")
    return file


def _with_defaults(chain: list[Path], group: str, folders: Sequence[Path]) -> dict[str, Any]:
    """The last file's entry, merged with those that its `defaults` list, in Hydra's order."""
    file = chain[-1]
    if file in chain[:-1] or len(chain) > limits.MAX_DEPTH:
        raise InputError(f"the `defaults` list of {file} {limits.TOO_DEEP}")
    own = read_yaml(file)
    parts = own.pop("defaults", [])
    if not isinstance(parts, list) or not all(isinstance(part, str) for part in parts):
        raise InputError(f"{file}: `defaults` must be a list of other {group} entries")
    entry: dict[str, Any] = {}
    for part in parts if "_self_" in parts else [*parts, "_self_"]:
        if part == "_self_":
            entry = merged(entry, own)
        else:
            parent = _entry_file(group, part.removeprefix(f"/{group}/"), folders)
            entry = merged(entry, _with_defaults([*chain, parent], group, folders))
    return entry
