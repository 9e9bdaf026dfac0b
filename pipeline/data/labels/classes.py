"""Finds the position of a class, given by name, among a model's outputs."""

from __future__ import annotations

import importlib.util
import itertools
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from pipeline.core.errors import InputError, clipped, did_you_mean
from pipeline.data.model_facts import ModelFacts
from pipeline.data.numbers import MISSING, NUMBER, read_numbers
from pipeline.data.reading import Classes, Reading

NO_LABEL = -1  # analyses pass over a negative label
UNSCORED = -100  # the label of padding and of a word's later tokens, as in transformers

_MOST_SHOWN = 6
_SYNSET = re.compile(r"n\d{8}")
_PLACEHOLDER = re.compile(r"LABEL_\d+")  # what transformers calls classes that nobody named
_IMAGENET_CLASSES = 1000


@dataclass(frozen=True)
class ClassNames:
    """The position of each class, under its `_exact` and `_folded` name. A shared name has None."""

    positions: Mapping[str, int | None]
    listed: tuple[str, ...]  # as written, for messages

    @property
    def are_placeholders(self) -> bool:
        return all(map(_PLACEHOLDER.fullmatch, self.listed))

    def find(self, name: str) -> int | None:
        return self.positions.get(_exact(name), self.positions.get(_folded(name)))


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
    if len(named) != count:  # the names belong to another head
        named = {}
    are_synsets = all(_SYNSET.fullmatch(name) for name in found)
    is_imagenet = are_synsets or (timm_config.get("num_classes") == count and not named)
    if count == _IMAGENET_CLASSES and is_imagenet and importlib.util.find_spec("timm"):
        return _imagenet()
    return with_synonyms((int(position), str(name)) for position, name in named.items())


def names_by_index(
    classes: Classes, facts: ModelFacts, folders: Mapping[str, int], count: int
) -> dict[int, str]:
    """The names of the `count` classes, from the user, the model or else the folders."""
    known = class_names(classes, facts, folders or [""], count)
    listed = () if known.are_placeholders else known.listed
    named = {index: name for name in listed if (index := known.find(name)) is not None}
    named = {index: name for name, index in folders.items()} | named
    return {index: re.sub(rf"^{_SYNSET.pattern}, ", "", name) for index, name in named.items()}


def label_values(
    places: Mapping[str, str],
    reading: Reading,
    facts: ModelFacts | None,
    unlabelled: Collection[str] = (),
) -> tuple[Mapping[str, float], list[str]]:
    """Each distinct label's class index or regression target, and notes on what was assumed.

    `places` says where each label first occurs. `unlabelled` are skipped unless they name a class.
    """
    known = class_names(reading.classes, facts or ModelFacts(), places)
    numbers = read_numbers(places)
    ignored = None if reading.ignore_label is None else str(reading.ignore_label)
    skipped = [
        name
        for name in places
        if (ignored is not None and ignored in (name, _plain(name, numbers[name])))
        or (name.casefold() in (*MISSING, *unlabelled) and known.find(name) is None)
    ]
    found = {name: numbers[name] for name in places if name not in skipped}
    if not found:
        raise InputError(
            f"{next(iter(places.values()))} has no label, and neither has any other sample"
        )
    values = _indices(found, known, places, reading.classes is not None)
    if not all(float(value).is_integer() for value in values.values()):
        notes = [f"{places[name]} has no label" for name in skipped[:1]]
        return {name: float(values.get(name, "nan")) for name in places}, notes
    # In a regression −1 is a valid target, so a missing label needs another mark.
    mark = int(min(values.values())) - 1 if NO_LABEL in values.values() else NO_LABEL
    indices = {name: int(values.get(name, mark)) for name in places}
    is_signed = set(found.values()) == {-1, 1} and min(values.values()) >= 0
    notes = ["the labels are only -1 and +1, so they are two classes"] if is_signed else []
    if blank := [name for name in places if indices[name] < 0]:
        notes.append(
            f"{blank[:_MOST_SHOWN]} are skipped as having no class, as in {places[blank[0]]}"
        )
    return indices, notes


def _indices(
    found: Mapping[str, float | None], known: ClassNames, places: Mapping[str, str], is_users: bool
) -> Mapping[str, float]:
    """Reads the labels all as names or all as positions. Mixing the two would merge classes."""
    named: dict[str, float] = {}
    for name, number in found.items():
        matches = (known.find(spelling) for spelling in (name, _plain(name, number)))
        if (index := next((match for match in matches if match is not None), None)) is not None:
            named[name] = index
    numbers = {name: number for name, number in found.items() if number is not None}
    negative = {name: n for name, n in numbers.items() if n < 0 and name not in named}
    distinct = {number for number in numbers.values() if number >= -1}
    positions = set(known.positions.values()) - {None}
    if distinct == {-1, 1} and -1 in negative.values():
        if len(positions) > 2 and not is_users:
            raise InputError(
                f"the labels are -1 and +1, but the model has {len(positions)} classes. Give the "
                "output of each, as in 'data.classes=[-1,0,1]'."
            )
        numbers = {name: 0 if n == -1 else n for name, n in numbers.items()}
        negative = {name: n for name, n in negative.items() if n != -1}
    by_name = {**negative, **named}
    are_names = bool(named) and len(by_name) == len(found)
    misfits = [
        name for name in found if name not in negative and numbers.get(name) not in positions
    ]
    if are_names:
        if not (is_users or misfits or by_name == numbers or "".join(found).isalpha()):
            raise InputError(
                f"the labels {sorted(found)[:_MOST_SHOWN]} could be the model's class names, "
                f"{list(known.listed[:_MOST_SHOWN])}, or the positions of its outputs, counted "
                "from 0. List the labels in the order of the model's outputs with "
                "data.classes=[FIRST,SECOND,...]."
            )
        return by_name
    if len(positions) > 2 and distinct == set(range(-1, len(positions) - 1)):
        raise InputError(
            f"the {len(positions)} labels are counted from -1. If -1 is a class, set "
            f"data.classes=[-1,0,...]. If it marks samples with no label, set data.ignore_label=-1."
        )
    are_words = not any(map(NUMBER.fullmatch, known.listed))
    if len(numbers) == len(found) and not (is_users and (misfits or not are_words)):
        return numbers
    strays = misfits if len(numbers) == len(found) and are_words else found
    stray = min(strays, key=lambda name: (name in by_name, name in numbers))
    raise InputError(f"{places[stray]}: {_no_class(stray, known.listed)}")


def _plain(name: str, number: float | None) -> str:
    """A number's plain spelling, so that 1.0 and +1 both match the class named 1."""
    return name if number is None else f"{number:.15g}"


def _no_class(name: str, known: Collection[str]) -> str:
    return (
        f"the label '{clipped(name)}' is not a class of the model. {did_you_mean(name, known)} To "
        "give your own names in the order of the model's outputs, set "
        "data.classes=[FIRST,SECOND,...]. To skip it, set data.ignore_label."
    ).replace("  ", " ")


def _of_user(classes: Classes) -> ClassNames:
    if isinstance(classes, str) or not classes:
        raise InputError("`classes` is a list of names, or a mapping from each name to its index")
    pairs = classes.items() if isinstance(classes, Mapping) else zip(classes, itertools.count())
    positions: dict[str, int | None] = {}
    for name, position in pairs:
        if positions.setdefault(_exact(str(name)), position) != position:
            raise InputError(f"`classes` lists '{name}' twice")
        key = _folded(str(name))
        positions[key] = position if positions.get(key, position) == position else None
    return ClassNames(positions, tuple(map(str, classes)))


def _imagenet() -> ClassNames:
    from timm.data import ImageNetInfo

    info = ImageNetInfo()
    return with_synonyms(
        (position, f"{synset}, {info.label_name_to_description(synset, detailed=False)}")
        for position, synset in enumerate(info.label_names())
    )


def with_synonyms(named: Iterable[tuple[int, str]]) -> ClassNames:
    """Class names in which 'tabby, tabby cat' matches as a whole and by each of its parts."""
    positions: dict[str, int | None] = {}
    listed = []
    for position, name in named:
        listed.append(name)
        parts = [name] if NUMBER.fullmatch(name) else [name, *name.split(",")]
        for key in {_exact(name), *map(_folded, parts)}:
            positions[key] = None if key in positions else position
    return ClassNames(positions, tuple(listed))


def _exact(name: str) -> str:
    """The key that tells the class 'a' from 'A'.

    Its underscore keeps it apart from folded names.
    """
    return f"_{name}"


def _folded(name: str) -> str:
    # macOS stores the accents in file names apart from their letters.
    text = unicodedata.normalize("NFC", name).casefold()
    return " ".join(re.sub(r"_|(?<=\w)-", " ", text).split())
