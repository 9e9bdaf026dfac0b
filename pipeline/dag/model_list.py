"""Turns the root key `models` into `load_model` stages, each with a readable id."""

from __future__ import annotations

import itertools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pipeline.core.configs.limits import require_few_stages
from pipeline.core.errors import InputError, with_home

GROUP_ENTRY = "model"  # stands for the entry of the `model` group
_USAGE = (
    "Write 'models=[a.onnx,b.onnx]', the reference first. An entry is a path, a mapping such as "
    f"{{factory:my_net.build,path:best.pt}}, or `{GROUP_ENTRY}` for the model group's entry."
)
# What an override can name, as in ++stages.ID.OPTION=
_ID = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,99}")
_MAX_NAME_CHARS = 40
_GENERIC_ENTRIES = ("custom", "timm", "huggingface")  # their names say nothing of the model
_FILE_TYPES = ("onnx", "xml", "pte", "pt2", "pt", "pth", "ckpt", "bin", "safetensors")


def model_stages(
    entries: Any, other_ids: Collection[str], group_entry: Mapping[str, Any], group_name: str | None
) -> dict[str, dict[str, Any]]:
    """The stages by id, in the entries' order. `group_name` is the one in `model=NAME`."""
    require_models(entries)
    require_few_stages([*entries, *other_ids])
    stages = [_options(entry, position) for position, entry in enumerate(entries)]
    ids = {n: stage.pop("id") for n, stage in enumerate(stages) if "id" in stage}
    taken = {other.lower() for other in other_ids}  # some file systems ignore case
    for position, stage_id in ids.items():
        _claim(stage_id, taken, f"models[{position}].id")
    hints = {
        position: _hints(stage, group_entry, group_name)
        for position, stage in enumerate(stages)
        if position not in ids
    }
    names = _distinct_names(hints)
    # Unique names are assigned first, so that `a_2.onnx` keeps its name beside two `a.onnx`.
    for position, name in names.items():
        if name and name.lower() not in taken:
            ids[position] = name
            taken.add(name.lower())
    for position in (position for position in names if position not in ids):
        candidates = _numbered(names[position], position, other_ids)
        ids[position] = next(name for name in candidates if name.lower() not in taken)
        taken.add(ids[position].lower())
    return {ids[position]: stage for position, stage in enumerate(stages)}


def require_models(entries: Any) -> None:
    if not isinstance(entries, list) or len(entries) < 2:
        found = f", not {entries!r}" if entries else ""
        raise InputError(f"models: needs a list of two or more models{found}. {_USAGE}")


def _options(entry: Any, position: int) -> dict[str, Any]:
    if isinstance(entry, str) and _looks_like_code(entry):
        raise InputError(
            f"models[{position}]: no such file: {entry}. For a factory, write {{factory:{entry}}}."
        )
    if isinstance(entry, str) and entry:
        entry = {} if entry == GROUP_ENTRY else {"path": entry}
    if not isinstance(entry, Mapping) or entry.get("kind", "load_model") != "load_model":
        raise InputError(f"models[{position}]: {entry!r} is not a model. {_USAGE}")
    return {"kind": "load_model", **entry}


def _looks_like_code(entry: str) -> bool:
    *modules, name = entry.split(".")
    is_dotted = bool(modules) and all(part.isidentifier() for part in (*modules, name))
    return is_dotted and name.lower() not in _FILE_TYPES and not Path(entry).exists()


def _claim(stage_id: Any, taken: set[str], where: str) -> None:
    if not isinstance(stage_id, str) or not _ID.fullmatch(stage_id):
        raise InputError(
            f"{where}: {stage_id!r} should start with a letter, and hold up to 100 ASCII letters, "
            "digits, '_' and '-'"
        )
    if stage_id.lower() in taken:
        raise InputError(f"{where}: another stage has the id '{stage_id}'. Choose another.")
    taken.add(stage_id.lower())


def _hints(
    stage: Mapping[str, Any], group_entry: Mapping[str, Any], group_name: str | None
) -> list[str]:
    """A name for the model, then words that may tell it from a model of the same name."""
    path, factory = stage.get("path"), stage.get("factory")
    target = factory.get("_target_") if isinstance(factory, Mapping) else factory
    if path is None and target is None:
        if group_name in _GENERIC_ENTRIES and (
            group_entry.get("path") or group_entry.get("factory")
        ):
            return _hints(group_entry, {}, None)
        return [group_name or GROUP_ENTRY]
    module, _, function = str(target or "").rpartition(".")
    if path is None and isinstance(stage.get("name"), str):  # a model from a hub
        return [Path(stage["name"]).name, Path(stage["name"]).parent.name, function]
    if path is None:
        return [function, module.rpartition(".")[2]]
    file = with_home(str(path)).absolute()
    return [file.stem, function, file.suffix, *reversed(file.parent.parts[1:])]


def _distinct_names(hints: Mapping[int, Sequence[str]]) -> dict[int, str]:
    """`v1/model.onnx` beside `v2/model.onnx` is `v1_model`. Some may still be equal, or empty."""
    namesakes: dict[str, list[int]] = defaultdict(list)
    for position, (name, *_) in hints.items():
        namesakes[_plain(name).lower()].append(position)
    names = {}
    for positions in namesakes.values():
        others = ([_plain(hint) for hint in hints[position][1:]] for position in positions)
        columns = list(itertools.zip_longest(*others, fillvalue=""))
        telling = max([[""] * len(positions), *columns], key=lambda column: len(set(column)))
        for position, prefix in zip(positions, telling, strict=True):
            name = "_".join(filter(None, (prefix, _plain(hints[position][0]))))
            names[position] = f"model_{name}" if name[:1].isdigit() else name
    return dict(sorted(names.items()))


def _numbered(name: str, position: int, other_ids: Collection[str]) -> Iterator[str]:
    if name.lower() in map(str.lower, other_ids):
        yield f"{name}_model"
    yield from (f"{name or 'model'}_{n}" for n in itertools.count(2 if name else position + 1))


def _plain(text: str) -> str:
    unaccented = (c for c in unicodedata.normalize("NFKD", text) if not unicodedata.combining(c))
    return re.sub(r"[^A-Za-z0-9_-]+", "_", "".join(unaccented))[:_MAX_NAME_CHARS].strip("_-")
