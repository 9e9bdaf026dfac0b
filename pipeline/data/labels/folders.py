"""Decides which folders are the classes, and which of a model's outputs each stands for."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pipeline.core.errors import InputError, did_you_mean
from pipeline.data.labels.classes import class_names
from pipeline.data.reading import Reading

_REMEDY = "To label them, map each to its output: data.classes={FOLDER:INDEX,...}"
_SPLIT = re.compile(r"(?<![a-z])(train|test|val|valid|dev|eval)(ing|ation|set)?(?![a-z])")
_NEEDS_NO_QUOTES = re.compile(r"0|[1-9][0-9]*|(?!(true|false|null|inf|nan)$)[a-z]\w*", re.I | re.A)
_IMAGENET_CLASSES = 1000

Order = Sequence[str] | Mapping[str, int]  # as `classes` takes it
Paths = Sequence[tuple[str, ...]]  # for each image, the folders that lead to it


class _DoubtError(InputError):
    """The folders can be read in two ways, which give different labels."""


@dataclass(frozen=True)
class FolderLabels:
    positions: dict[str, int]  # empty where labels would be a guess, and give a wrong accuracy
    notes: Sequence[str]
    assumed_classes: int | None = None
    folders: Sequence[str] = ()  # each image's class folder, or "" where it has none


def folder_labels(root: Path, paths: Paths, reading: Reading, count: int | None) -> FolderLabels:
    """`count` is how many classes the model has, if that is known."""
    try:
        if count == 0 and reading.classes is None:
            note = "no labels: the model gives no class scores for a whole image"
            return FolderLabels({}, [note], folders=_at(paths, 0))
        depth = _class_depth(root, paths, reading, count)
        found = _positions(_names(paths, depth), reading, count)
    except _DoubtError as error:
        if reading.require_labels and not reading.structure_only:
            raise InputError(str(error)) from None
        note = f"no labels: {str(error).partition('. ')[0]}. {_REMEDY}"
        return FolderLabels({}, [note], folders=_at(paths, 0))
    folders, notes = _at(paths, depth), list(found.notes)
    if len(outer := sorted({"/".join(path[:depth]) for path in paths if path[depth:]})) > 1:
        notes.append(
            f"the class folders of {', '.join(outer[:4])}{', ...' * (len(outer) > 4)} are read "
            "together. If the model was trained on one of these, give the path of another"
        )
    if found.positions and "" in folders:
        notes.append(f"{folders.count('')} file(s) in no class folder have no label")
    return replace(found, folders=folders, notes=notes)


def spread(classes: Sequence[str], limit: int | None) -> Sequence[int]:
    """The samples that a limit keeps, spread over the classes.

    The first files would share one class.
    """
    count = len(classes)
    if limit is None or limit >= count or len(set(classes)) == 1:
        return range(count)[:limit]
    by_class = sorted(range(count), key=classes.__getitem__)
    return sorted(by_class[step * count // limit] for step in range(limit))


def _at(paths: Paths, depth: int) -> list[str]:
    return [path[depth] if len(path) > depth else "" for path in paths]


def _names(paths: Paths, depth: int) -> list[str]:
    return sorted(set(_at(paths, depth)) - {""})


def _class_depth(root: Path, paths: Paths, reading: Reading, count: int | None) -> int:
    """How far down the class folders are."""
    levels = [_names(paths, depth) for depth in range(max(map(len, paths)))]
    for depth, names in enumerate(levels):
        known = class_names(reading.classes, reading.facts, names, count)
        is_wrapper = len(names) == 1 and _SPLIT.search(names[0].lower()) and levels[depth + 1 :]
        if not is_wrapper and all(known.find(name) is not None for name in names):
            return depth
    divisions = [depth for depth, names in enumerate(levels) if len(names) > 1]
    possible = [depth for depth in divisions if not _are_splits(levels[depth])]
    if not possible and divisions:
        where = root.joinpath(*max(path[: divisions[0] + 1] for path in paths))
        raise InputError(
            f"the folders {levels[divisions[0]]} in {where.parent} look like splits, not classes. "
            f"Give the path of one, such as {where}."
        )
    # Inner folders only subdivide a class, unless the same names recur under several outer folders.
    possible = possible[:1] + [depth for depth in possible[1:] if _recurs(paths, depth)]
    sized = [depth for depth in possible if len(levels[depth]) == count] or possible
    if len(sized) > 1 and len(levels[sized[0]]) == len(levels[sized[-1]]):
        raise _DoubtError(
            "both the outer and the inner folders could be the classes. Say which, in the order "
            "of the model's outputs:"
            + _choices({"The inner": levels[sized[-1]], "The outer": levels[sized[0]]})
        )
    return sized[-1] if sized else 0


def _are_splits(names: Sequence[str]) -> bool:
    splits = sum(bool(_SPLIT.search(name.lower())) for name in names)
    return splits > 1 and 2 * splits >= len(names)  # a lone "train" may be a class of vehicle


def _recurs(paths: Paths, depth: int) -> bool:
    inside = [path[: depth + 1] for path in paths if len(path) > depth]
    return 2 * len(inside) > len(paths) and len(set(inside)) > len(_names(paths, depth))


def _positions(folders: Sequence[str], reading: Reading, count: int | None) -> FolderLabels:
    known = class_names(reading.classes, reading.facts, folders, count)
    found = {name: position for name in folders if (position := known.find(name)) is not None}
    unknown = [name for name in folders if name not in found]
    if not unknown:
        owner = "the model's class names" if reading.classes is None else "`classes`"
        return FolderLabels(found, [f"the folders were matched to {owner}"])
    if reading.classes is not None:
        hint = did_you_mean(unknown[0], known.listed)
        raise InputError(f"the folder '{unknown[0]}' is not in `classes`. {hint}")
    if known.are_placeholders:
        _require_one_order(folders, count)
    numbers = {name: int(name) for name in folders if name.isdecimal()}
    are_numbers = len(set(numbers.values())) == len(folders)
    if are_numbers and max(numbers.values()) < (count or len(folders)):
        # Folders 0 to n could be the user's own classes, or the first classes of a larger model.
        is_whole_set = max(numbers.values()) <= len(folders)
        if not is_whole_set or count in (None, len(folders)):
            assumed = len(folders) if is_whole_set else None
            return FolderLabels(numbers, ["each folder's name is its class's index"], assumed)
    if not known.are_placeholders:
        note = f"no labels: the folder '{unknown[0]}' names no single class of the model. {_REMEDY}"
        return FolderLabels({}, [note])
    if count not in (None, len(folders)) or len(folders) < 2:
        model = "" if count is None else f", but the model has {count} classes"
        return FolderLabels({}, [f"no labels: {len(folders)} class folder(s){model}. {_REMEDY}"])
    if count is None and reading.facts.model is not None:
        note = f"no labels: the model did not run, so its number of classes is unknown. {_REMEDY}"
        return FolderLabels({}, [note])
    positions = {name: position for position, name in enumerate(folders)}
    note = f"the folders count as classes in sorted order, from '{folders[0]}' as 0"
    return FolderLabels(positions, [note], len(folders))


def _require_one_order(folders: Sequence[str], count: int | None) -> None:
    orders: tuple[Order, Order] = (folders, sorted(folders, key=_natural_key))
    if count is not None and count != len(folders):
        every = sorted(map(str, range(count)))
        # These are some of the folders 0 to n. For ImageNet they are indices, since its models were
        # trained on synset names.
        if count == _IMAGENET_CLASSES or not set(folders) <= set(every):
            return
        orders = ({n: every.index(n) for n in folders}, {n: int(n) for n in folders})
    if orders[0] != orders[1]:
        raise _DoubtError(
            "the model names no classes, and the class folders sort in two ways, which give "
            "different labels. Set data.classes to the order that it was trained with:"
            + _choices({"As torchvision and Keras sort": orders[0], "As timm sorts": orders[1]})
        )


def _natural_key(name: str) -> list[str | int]:
    """Letter case is ignored, and a run of digits counts as a number."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name.lower())]


def _choices(orders: dict[str, Order]) -> str:
    """A line for each order, with an override that is quoted for the shell and for Hydra."""
    lines = ""
    for what, names in orders.items():
        words = (
            name if _NEEDS_NO_QUOTES.fullmatch(name) else json.dumps(name, ensure_ascii=False)
            for name in names
        )
        override = f"data.classes=[{','.join(words)}]"
        if isinstance(names, Mapping):
            override = f"data.classes={{{','.join(f'{n}:{i}' for n, i in names.items())}}}"
        lines += f"\n  {what}: {shlex.quote(override)}"
    return lines
