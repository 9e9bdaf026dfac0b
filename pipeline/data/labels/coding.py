"""Decides what the labels of a source stand for, once all of them have been seen."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from pipeline.core.errors import InputError
from pipeline.data.arrays.stored import Rows
from pipeline.data.labels.classes import NO_LABEL, label_values
from pipeline.data.numbers import read_numbers
from pipeline.data.reading import Reading

# How many samples past the limit are read from a stream, only for their labels. The stream may be
# endless.
LOOK_AHEAD = 10_000

_UNLABELLED_PIXEL = 255
_VALUES_AT_ONCE = 2**20


class Labels:
    """Turns labels into class indices. Add every label, call `settle`, and then call the object.

    One-hot rows become the class that they mark, and labels of only −1 and +1 become 0 and 1.
    Targets that are not classes, such as a regression's or several tags at once, are unchanged.
    """

    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self._codes: dict[str, int] = {}  # of labels that came as text
        self._places: dict[str, str] = {}  # where each label first stands
        self._of_code: list[Tensor] = []
        self._numbers: set[int] = set()
        self._shapes: set[torch.Size] = set()
        self._are_whole = self._are_integers = self._are_one_hot = True
        self._changes: dict[int, int] = {}
        self._are_dropped = False
        self._written: dict[float, float] = {}  # for each class index, the number as it was written

    def code(self, name: str, where: str) -> int:
        """A temporary number for a label given as text, to store until `settle` is called."""
        self._places.setdefault(name, where)
        return self._codes.setdefault(name, len(self._codes))

    def add(self, labels: Rows | Sequence[str], where: str) -> Rows:
        """Takes note of a batch's labels, and returns what to store for them."""
        if isinstance(labels, Sequence):
            return torch.tensor([self.code(name, where) for name in labels])
        self._shapes.add(labels.shape[1:])
        step = max(1, _VALUES_AT_ONCE // max(1, labels.shape[1:].numel()))
        for start in range(0, len(labels), step):
            if not self._are_whole:
                break
            if isinstance(labels, Tensor):
                self._look_at(labels[start : start + step], where)
            else:
                rows = range(len(labels))[start : start + step]
                self._look_at(torch.stack([labels[row] for row in rows]), where)
        return labels

    @property
    def in_doubt(self) -> bool:
        """Whether more labels could change what these stand for."""
        if self._codes:
            return any(name.lstrip("+-")[:1].isdecimal() for name in self._codes)
        is_pair = self._from_minus_one in ({-1}, {-1, 1}, {0, _UNLABELLED_PIXEL})
        return bool(self._shapes) and self._are_whole and (is_pair or self.is_one_hot)

    def settle(self) -> list[str]:
        """Decides what the labels stand for, and returns notes on what was done."""
        try:
            return self._settle_names() if self._codes else self._settle_numbers()
        except InputError as error:
            if self._reading.require_labels:
                raise
            self._are_dropped = True
            return [f"no labels: {error}"]

    def __call__(self, stored: Tensor | int | None) -> Tensor | None:
        if stored is None or self._are_dropped:
            return None
        if self._codes or isinstance(stored, int):
            return self._of_code[int(stored)]
        label = stored.float().argmax() if self.is_one_hot else stored
        if not self._changes:
            return label
        before, after = label.long(), label.long().clone()
        for number, index in self._changes.items():
            after[before == number] = index
        return after

    def as_numbers(self, labels: Tensor) -> Tensor:
        """A batch's labels as they were written, for a task without classes. NaN where missing."""
        if self.is_one_hot:
            return torch.eye(next(iter(self._shapes))[0], dtype=torch.float64)[labels]
        numbers = labels.double().clone()
        for index, number in self._written.items():
            numbers[labels == index] = number
        return numbers

    def _keep_written(self, values: Mapping[str, float]) -> None:
        ignored = str(self._reading.ignore_label)
        for name, number in read_numbers({name: self._places[name] for name in values}).items():
            if values[name] < 0 and (number != values[name] or ignored == f"{number:.15g}"):
                self._written[values[name]] = math.nan
            elif number is not None and number != values[name] == values[name]:
                self._written[values[name]] = number

    def _look_at(self, labels: Tensor, where: str) -> None:
        if labels.is_floating_point():
            self._are_integers = False
            self._are_whole = bool((labels.double().frac() == 0).all())
        if self._are_whole:
            labels = labels.long()
            new = set(labels.unique().tolist()) - self._numbers
            self._numbers |= new
            self._places |= dict.fromkeys(map(str, new), where)
            self._are_one_hot &= labels.ndim == 2 and bool((labels.sum(1) == 1).all())

    @property
    def _from_minus_one(self) -> set[int]:
        """The labels from −1 up. Lower ones, such as −100, always mark samples to skip."""
        return {number for number in self._numbers if number >= -1}

    @property
    def is_one_hot(self) -> bool:
        is_possible = self._are_whole and self._are_one_hot and len(self._shapes) == 1
        return is_possible and self._numbers == {0, 1}

    def _settle_names(self) -> list[str]:
        values, notes = label_values(self._places, self._reading, self._reading.facts)
        self._keep_written(values)
        self._of_code = [torch.tensor(values[name]) for name in self._codes]
        return notes

    def _settle_numbers(self) -> list[str]:
        reading, numbers = self._reading, self._numbers
        is_told = reading.classes is not None or reading.ignore_label is not None
        if is_told and not (self._shapes and self._are_whole):
            option = "ignore_label" if reading.classes is None else "classes"
            cause = "its labels are not whole numbers" if self._shapes else "`label` is not set"
            raise InputError(f"`{option}` has no effect on this data, since {cause}.")
        if not (self._shapes and self._are_whole):
            return []
        notes, places = [], {str(number): self._places[str(number)] for number in sorted(numbers)}
        if self.is_one_hot:
            notes.append("the labels are one-hot, so each stands for the class that it marks")
            (shape,) = self._shapes
            places = dict.fromkeys(map(str, range(shape[0])), places["1"])
        is_single = all(shape.numel() == 1 for shape in self._shapes)
        is_mask = self._are_integers and all(len(shape) > 1 for shape in self._shapes)
        # If the target is an image, 255 is an ordinary shade, and values just below it occur too.
        has_mark = is_mask and {n for n in numbers if n > 250} == {_UNLABELLED_PIXEL}
        is_signed = self._from_minus_one == {-1, 1} and (is_single or self._are_integers)
        if is_told or has_mark or is_signed:
            if has_mark and numbers == {0, _UNLABELLED_PIXEL} and not is_told:
                raise InputError(
                    f"{places['0']}: the masks hold only 0 and 255. If 255 is a class, set "
                    "data.classes=[0,255]. If it marks pixels with no label, set "
                    "data.ignore_label=255."
                )
            mark = [str(_UNLABELLED_PIXEL)] * has_mark
            values, more = label_values(places, reading, None, unlabelled=mark)
            notes += more
            if not self.is_one_hot:
                self._keep_written(values)
            self._changes = {
                int(name): int(index)
                for name, index in values.items()
                if index != int(name) and not (index == NO_LABEL > int(name))
            }
        return notes
