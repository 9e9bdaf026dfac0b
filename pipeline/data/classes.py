"""Finds the position of a class, given by name, among a model's outputs."""

from __future__ import annotations

import importlib.util
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pipeline.data.model_facts import ModelFacts
from pipeline.data.reading import Classes, Reading
from pipeline.errors import InputError, did_you_mean

NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|\.\d+)([eE][-+]?\d+)?")
NO_LABEL = -1  # analyses pass over a negative label

_MISSING = ("", "nan", "n/a", "#n/a", "null")
_SYNSET = re.compile(r"n\d{8}")
_PLACEHOLDER = re.compile(r"LABEL_\d+")  # what transformers calls classes that nobody named
_IMAGENET_CLASSES = 1000


@dataclass(frozen=True)
class ClassNames:
    """Each name, as `_folded`, with its position. One that two classes share has None."""

    positions: Mapping[str, int | None]
    listed: tuple[str, ...]  # as written, for messages
    are_placeholders: bool = False

    def find(self, name: str) -> int | None:
        return self.positions.get(_folded(name))


def class_names(
    classes: Classes, facts: ModelFacts, found: Collection[str], count: int | None = None
) -> ClassNames:
    """The user's `classes`, or else the model's own. `found` are the names in the data."""
    if classes is not None:
        return _of_user(classes)
    timm_config = facts.timm_config or {}
    named = dict(getattr(facts.config, "id2label", None) or {})
    named = named or dict(enumerate(timm_config.get("label_names") or ()))
    count = count or facts.class_count or len(named) or timm_config.get("num_classes")
    if len(named) != count:  # they are those of another head
        named = {}
    are_synsets = all(_SYNSET.fullmatch(name) for name in found)
    is_imagenet = are_synsets or (timm_config.get("num_classes") == count and not named)
    if count == _IMAGENET_CLASSES and is_imagenet and importlib.util.find_spec("timm"):
        return _imagenet()
    names = _with_synonyms((int(position), str(name)) for position, name in named.items())
    placeholders = all(_PLACEHOLDER.fullmatch(name) for name in names.listed)
    return ClassNames(names.positions, names.listed, placeholders)


def label_values(labels: Mapping[str, str], reading: Reading) -> dict[str, Tensor]:
    """Class names become positions, and numbers stay numbers. `labels` says where each stands."""
    found = [name for name in labels if name.casefold() not in _MISSING]
    if not found:
        raise InputError(f"the column '{reading.label}' holds no labels")
    known = class_names(reading.classes, reading.facts, found)
    values: dict[str, Any] = {name: known.find(name) for name in found}
    if None in values.values() and reading.classes is None:
        numbers = {name: _number(name) for name in found}
        values = {name: numbers[name] if value is None else value for name, value in values.items()}
    elif not any(value is not None for value in values.values()) and _are_words(known.listed):
        values = {name: _position(name, known) for name in found}
    unknown = [name for name, value in values.items() if value is None]
    if unknown:
        raise InputError(f"{labels[unknown[0]]}: {_no_class(unknown[0], known.listed)}")
    if all(float(value).is_integer() for value in values.values()):
        return {name: torch.tensor(int(values.get(name, NO_LABEL))) for name in labels}
    for name in labels:
        if name not in values:
            raise InputError(f"{labels[name]} has no label. Fill it in or remove the row.")
    return {name: torch.tensor(value, dtype=torch.float32) for name, value in values.items()}


def _number(text: str) -> float | None:
    if text.casefold() in ("true", "false"):
        return float(text.casefold() == "true")
    return float(text.replace(",", ".")) if NUMBER.fullmatch(text) else None


def _are_words(names: Iterable[str]) -> bool:
    return all(_number(name) is None for name in names)


def _position(text: str, known: ClassNames) -> float | None:
    """A label that is a number stands for the class at that position."""
    number = _number(text)
    return number if number == NO_LABEL or number in known.positions.values() else None


def _no_class(name: str, known: Collection[str]) -> str:
    return (
        f"the label '{name}' is not a class of the model. {did_you_mean(name, known)} To give "
        "your own names in the order of the model's outputs, set classes=[FIRST,SECOND,...]."
    ).replace("  ", " ")


def _of_user(classes: Classes) -> ClassNames:
    if isinstance(classes, str) or not classes:
        raise InputError("`classes` is a list of names, or a mapping from each name to its index")
    pairs = classes.items() if isinstance(classes, Mapping) else _numbered(classes)
    positions: dict[str, int | None] = {}
    for name, position in pairs:
        if positions.setdefault(_folded(str(name)), position) != position:
            raise InputError(f"`classes` lists '{name}' twice")
    return ClassNames(positions, tuple(map(str, classes)))


def _numbered(names: Iterable[str | int]) -> list[tuple[str | int, int]]:
    return [(name, position) for position, name in enumerate(names)]


def _imagenet() -> ClassNames:
    from timm.data import ImageNetInfo

    info = ImageNetInfo()
    return _with_synonyms(
        (position, f"{synset}, {info.label_name_to_description(synset, detailed=False)}")
        for position, synset in enumerate(info.label_names())
    )


def _with_synonyms(named: Iterable[tuple[int, str]]) -> ClassNames:
    """'tabby, tabby cat' answers to the whole, and to each part."""
    positions: dict[str, int | None] = {}
    listed = []
    for position, name in named:
        listed.append(name)
        for key in {_folded(part) for part in (name, *name.split(","))}:
            positions[key] = None if key in positions else position
    return ClassNames(positions, tuple(listed))


def _folded(name: str) -> str:
    # macOS stores the accents in file names apart from their letters.
    text = unicodedata.normalize("NFC", name).casefold()
    return " ".join(re.sub(r"_|(?<=\w)-", " ", text).split())
