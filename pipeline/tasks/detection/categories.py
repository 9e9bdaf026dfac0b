"""Maps each category of the labels to one of the model's classes."""

from __future__ import annotations

import ast
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace

import torch

from pipeline.core.errors import InputError, did_you_mean
from pipeline.data.labels.boxes import BoxLabels, Categories
from pipeline.data.labels.classes import ClassNames
from pipeline.models.onnx.model import OnnxModel
from pipeline.tasks.detection.agreement import matches
from pipeline.tasks.detection.boxes import Detections
from pipeline.tasks.evidence import Evidence

_LEAST_VOTES = 3

Classes = Mapping[int, int]  # category id to class. Categories that are not scored are absent
Pairs = Counter[tuple[int, int]]


def stated_names(evidence: Evidence) -> Mapping[int, str]:
    """The class names in a transformers config, or in the ONNX metadata that Ultralytics writes."""
    model = evidence.model
    for entry in model.proto.metadata_props if isinstance(model, OnnxModel) else ():
        with suppress(ValueError, SyntaxError, TypeError):  # another tool's `names`
            if entry.key == "names":
                names = ast.literal_eval(entry.value)
                pairs = names.items() if isinstance(names, dict) else enumerate(names)
                return {int(number): str(name) for number, name in pairs}
    return getattr(evidence.facts.config, "id2label", None) or {}


def class_pairs(
    found: Iterable[Detections], labels: Iterable[BoxLabels], threshold: float
) -> Pairs:
    """Counts the pairs (predicted class, labelled class) of the labelled boxes that were found."""
    pairs: Pairs = Counter()
    for own, wanted in zip((it.above(threshold) for it in found), labels, strict=True):
        truth = Detections(wanted.boxes, torch.ones(len(wanted.boxes)), wanted.classes)
        one, other = (replace(it, classes=it.classes * 0) for it in (own, truth))
        rows, columns = matches(one, other)
        pairs.update(zip(own.classes[rows].tolist(), truth.classes[columns].tolist(), strict=True))
    return pairs


def classes_of(
    categories: Categories, known: ClassNames | None, count: int | None, seen: Callable[[], Pairs]
) -> tuple[Classes, str]:
    """The mapping, and a note on how it was found.

    `seen` runs the model on some labelled images.
    """
    ids = sorted({*categories.names, *categories.used})
    rules = {
        "their ids": {it: it for it in ids},
        "their ids less one": {it: it - 1 for it in ids},
        "the order of their ids": dict(zip(ids, itertools.count())),
    }
    if known is not None:
        return _by_name(categories, known, rules)
    if count is not None:
        rules = {
            name: rule
            for name, rule in rules.items()
            if all(0 <= rule[it] < count for it in categories.used)
        }
    if categories.are_positions:
        rules = {name: rule for name, rule in rules.items() if name == "their ids"}
    if not rules:
        raise InputError(
            f"the labels have {len(ids)} classes, with ids up to {ids[-1]}, but the model has "
            f"{count}. List the model's classes in data.classes, in the order of its outputs."
        )
    fitting = {
        n: it for n, it in rules.items() if count and max(it.values(), default=0) == count - 1
    }
    rules = fitting or rules
    name = next(iter(rules))
    if len({tuple(rule[it] for it in categories.used) for rule in rules.values()}) > 1:
        pairs = seen()
        votes = {
            name: sum(n for (found, wanted), n in pairs.items() if rule[wanted] == found)
            for name, rule in rules.items()
        }
        name = max(votes, key=votes.__getitem__)
        rivals = [votes[it] for it in votes if _differ(rules[it], rules[name], categories)]
        if votes[name] < max(rivals) + _LEAST_VOTES:
            raise InputError(
                "the model does not name its classes, and the boxes that it finds do not show "
                f"whether it counts the labels' classes by {' or by '.join(rules)}. List their "
                "names in the order of its outputs, in data.classes."
            )
    return rules[name], f"the labels' classes are matched with the model's by {name}"


def _differ(one: Classes, other: Classes, categories: Categories) -> bool:
    return any(one[it] != other[it] for it in categories.used)


def _by_name(
    categories: Categories, known: ClassNames, rules: Mapping[str, Classes]
) -> tuple[Classes, str]:
    names = {it: categories.names.get(it, str(it)) for it in rules["their ids"]}
    found = ((it, known.find(spelling)) for it in names for spelling in (str(it), names[it]))
    named = {it: position for it, position in found if position is not None}
    note = "the labels' classes are matched with the model's by name"
    if not (strays := sorted(categories.used - named.keys())):
        return named, note
    example = f"{len(strays)} of them, such as '{names[strays[0]]}',"
    if {*named.values()} >= {*known.positions.values()} - {None}:
        return named, f"{note}. The model lacks {example} whose boxes are left out"
    # One list has 'motorbike' and 'sofa' where another has 'motorcycle' and 'couch'.
    is_most = 2 * len(named) > len(names)
    fitting = [it for it in rules.values() if is_most and it.items() >= named.items()]
    fitting = [rule for rule in fitting if all(0 <= rule[it] < len(known.listed) for it in strays)]
    if fitting and not any(_differ(it, fitting[0], categories) for it in fitting):
        own = known.listed[fitting[0][strays[0]]]
        return fitting[0], f"{note}, and {example} by position: that is its '{own}'"
    stray = names[strays[0]]
    raise InputError(
        f"the labels have the class '{stray}', but the model does not. "
        f"{did_you_mean(stray, known.listed)} List the labels' classes in the order of the "
        "model's outputs, in data.classes. Boxes of the classes that you leave out are not scored."
    )
