"""Decides which of a model's outputs each class folder stands for, or that it cannot be known."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.data.classes import class_names
from pipeline.data.reading import Reading
from pipeline.errors import InputError, did_you_mean

_REMEDY = "To label them, map each to its output: classes={FOLDER:INDEX,...}"


@dataclass(frozen=True)
class FolderLabels:
    positions: dict[str, int]  # empty where labels would be a guess, and give a wrong accuracy
    note: str
    assumed_classes: int | None = None


def folder_labels(folders: Sequence[str], reading: Reading, count: int | None) -> FolderLabels:
    """`count` is how many classes the model has, if that is known."""
    if count == 0 and reading.classes is None:
        return FolderLabels({}, "no labels: the model gives no class scores for a whole image")
    known = class_names(reading.classes, reading.facts, folders, count)
    found = {name: position for name in folders if (position := known.find(name)) is not None}
    unknown = [name for name in folders if name not in found]
    if not unknown:
        owner = "the model's class names" if reading.classes is None else "`classes`"
        return FolderLabels(found, f"the folders were matched to {owner}")
    if reading.classes is not None:
        hint = did_you_mean(unknown[0], known.listed)
        raise InputError(f"the folder '{unknown[0]}' is not in `classes`. {hint}")
    numbers = {name: int(name) for name in folders if name.isdecimal()}
    are_numbers = len(set(numbers.values())) == len(folders)
    if are_numbers and max(numbers.values()) < (count or len(folders)):
        # A few small numbers may as well be the user's own classes as a large model's first ones.
        is_whole_set = max(numbers.values()) <= len(folders)
        if not is_whole_set or count in (None, len(folders)):
            assumed = len(folders) if is_whole_set else None
            return FolderLabels(numbers, "each folder's name is its class's index", assumed)
    if not known.are_placeholders:
        note = f"no labels: the folder '{unknown[0]}' names no single class of the model. {_REMEDY}"
        return FolderLabels({}, note)
    if count not in (None, len(folders)) or len(folders) < 2:
        model = "" if count is None else f", but the model has {count} classes"
        return FolderLabels({}, f"no labels: {len(folders)} class folder(s){model}. {_REMEDY}")
    if count is None and reading.facts.model is not None:
        return FolderLabels({}, f"no labels: the model did not run, to show its classes. {_REMEDY}")
    positions = {name: position for position, name in enumerate(folders)}
    note = f"the folders count as classes in sorted order, from '{folders[0]}' as 0"
    return FolderLabels(positions, note, len(folders))
