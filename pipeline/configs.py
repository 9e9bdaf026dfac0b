"""Where the built-in configs lie, how one YAML file is read, and how its faults are worded."""

from __future__ import annotations

import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import yaml
from omegaconf import OmegaConf
from pydantic import BaseModel, ConfigDict, ValidationError

from pipeline.errors import InputError, did_you_mean

_PACKAGE = Path(__file__).parent
# A wheel carries conf/ inside the package; a checkout has it beside the package.
BUILT_IN = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"

_UNION_LABELS = ("str", "int", "float", "bool", "callable", "constrained-int")

Schema = TypeVar("Schema", bound=BaseModel)


class Options(BaseModel):
    """Base of everything that users configure: no unknown keys and no silent conversions."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


def group_options(group: str, folders: Sequence[Path] = ()) -> list[str]:
    return sorted(
        {file.stem for root in (BUILT_IN, *folders) for file in root.glob(f"{group}/*.yaml")}
    )


def read_entry(group: str, name: str, folders: Sequence[Path] = ()) -> dict[str, Any]:
    """An entry of a config group by its name, or the YAML file at that path."""
    if name.lower().endswith((".yaml", ".yml")):
        return read_yaml(Path(name).expanduser())
    for root in (BUILT_IN, *folders):
        file = root / group / f"{name}.yaml"
        if file.is_file():
            return _with_defaults(read_yaml(file), group, name, folders)
    raise InputError(f"no {group} '{name}'. {did_you_mean(name, group_options(group, folders))}")


def read_yaml(file: Path) -> dict[str, Any]:
    if not file.is_file():
        raise InputError(f"no such file: {file}")
    try:
        # OmegaConf's reader, as Hydra uses: it refuses repeated keys and reads 1e-3 as a number.
        content = OmegaConf.to_container(OmegaConf.create(file.read_text(encoding="utf-8-sig")))
    except UnicodeDecodeError as error:
        raise InputError(f"{file} is not UTF-8 text. Save it as UTF-8.") from error
    except (yaml.YAMLError, AssertionError) as error:
        raise InputError(f"{file} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(content, dict):
        raise InputError(f"{file} must hold a mapping of options")
    return {str(key): value for key, value in content.items()}


def merged(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """Mappings merge key by key; anything else in `over` replaces what `base` has."""
    result = dict(base)
    for key, value in over.items():
        both_mappings = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        result[key] = merged(base[key], value) if both_mappings else value
    return result


def parse(schema: type[Schema], values: Any, where: str) -> Schema:
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        raise InputError("\n".join(problems(schema, error, where))) from None


def problems(schema: type[BaseModel], error: ValidationError, where: str) -> list[str]:
    """One line for each fault that pydantic found, under the key that the user wrote."""
    by_key: dict[str, list[str]] = {}
    for fault in error.errors():
        path, owner = _follow(schema, fault["loc"])
        key = ".".join(filter(None, (where, *path)))
        if fault["type"] == "extra_forbidden":
            text = f"unknown key. {did_you_mean(path[-1], owner.model_fields)}"
        elif fault["type"] == "missing":
            text = "is required"
        elif fault["type"] == "too_short":
            text = f"needs at least {fault['ctx']['min_length']} entries, not {fault['input']!r}"
        elif fault["type"] == "value_error":
            text = fault["msg"].removeprefix("Value error, ")
        else:
            wanted = fault["msg"].removeprefix("Input ").split(" or instance of")[0]
            text = f"{wanted[0].lower()}{wanted[1:]}, not {fault['input']!r}"
        by_key.setdefault(key, []).append(text)
    return [f"{key}: {'; or '.join(dict.fromkeys(texts))}" for key, texts in by_key.items()]


def _with_defaults(
    entry: dict[str, Any], group: str, name: str, folders: Sequence[Path]
) -> dict[str, Any]:
    """Honour an entry's `defaults` list, by which it extends others of its group."""
    base: dict[str, Any] = {}
    for parent in entry.pop("defaults", []):
        if not isinstance(parent, str) or parent == name:
            raise InputError(f"{group} '{name}': `defaults` may only name other {group} entries")
        if parent != "_self_":
            base = merged(base, read_entry(group, parent, folders))
    return merged(base, entry)


def _follow(
    schema: type[BaseModel], location: tuple[int | str, ...]
) -> tuple[list[str], type[BaseModel]]:
    """The user's keys in an error's location, and the model that owns the last of them."""
    path: list[str] = []
    owner = schema
    inner: type[BaseModel] | None = schema
    for part in map(str, location):
        # pydantic also lists the member of a union that it tried: `str`, `dict[str,any]`.
        names_a_type = part in _UNION_LABELS or (inner is not None and part == inner.__name__)
        if "[" in part or (path and names_a_type):
            continue
        path.append(part)
        owner = inner or owner
        if part in owner.model_fields:
            inner = _model_in(owner.model_fields[part].annotation)
    return path, owner


def _model_in(annotation: Any) -> type[BaseModel] | None:
    if typing.get_origin(annotation) is None:
        is_model = isinstance(annotation, type) and issubclass(annotation, BaseModel)
        return annotation if is_model else None
    return next(filter(None, map(_model_in, typing.get_args(annotation))), None)
