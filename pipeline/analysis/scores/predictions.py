"""Accuracy and agreement of class predictions, with their intervals."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

import torch
from torch import Tensor

from pipeline.core.errors import InputError
from pipeline.core.results import Row
from pipeline.metrics.intervals import drop_interval, share_interval

_GUESSING_KAPPA, _GUESSING_LABELS = 0.05, 30
_COMMON_CLASS = 20  # predictions of the reference
_SHIFT_HITS = 8  # fewer may fit shifted labels by chance


@dataclass
class Matches:
    """How often two sequences of classes are equal, or the reason why there is no such figure."""

    hits: int = 0
    total: int = 0
    reason: str | None = None
    classes: tuple[Counter[int], Counter[int]] = field(
        default_factory=lambda: (Counter(), Counter())
    )

    hits_by_class: Counter[int] = field(default_factory=Counter)

    def add(self, one: Tensor, other: Tensor) -> None:
        self.hits += int((one == other).sum())
        self.total += one.numel()
        sides = one, other, one[one == other]
        for counter, side in zip((*self.classes, self.hits_by_class), sides, strict=True):
            values, counts = side.unique(return_counts=True)
            counter.update(dict(zip(values.tolist(), counts.tolist(), strict=True)))

    @property
    def value(self) -> float | None:
        return self.hits / self.total if self.total and not self.reason else None

    @property
    def kappa(self) -> float | None:
        """Cohen's: 1 when all are equal, and 0 for a guess, or for one answer to everything."""
        one, other = self.classes
        by_chance = sum(count * other[key] for key, count in one.items())
        if self.value is None or by_chance == self.total**2:
            return None
        chance = by_chance / self.total**2
        return (self.value - chance) / (1 - chance)


class Predictions:
    """Of one model, against the labels and against the reference."""

    def __init__(self) -> None:
        self.accuracy, self.agreement = Matches(), Matches()
        self._of_reference = Matches()
        self.lost = self.gained = 0  # right for the reference alone, and for this model alone
        self.skipped = 0
        self._labels: set[int] = set()
        self._classes: int | None = None
        self._reference_hits = dict.fromkeys((-1, 0, 1), 0)  # with each shift of the labels

    @property
    def has_stray_label(self) -> bool:
        return self._classes is not None and max(self._labels, default=0) >= self._classes

    @property
    def labels_are_unfit(self) -> bool:
        """Whether the reference only guesses at them, so that no model can fall below it."""
        kappa, is_enough = self._of_reference.kappa, self._of_reference.total >= _GUESSING_LABELS
        return (
            self.accuracy.value is not None
            and is_enough
            and (kappa or 0) < _GUESSING_KAPPA
            and len(self._labels) > 1
        )

    @property
    def lost_classes(self) -> list[int]:
        """Those that the reference often predicts, and this model mostly misses."""
        own, expected = self.agreement.hits_by_class, self.agreement.classes[1]
        common = (key for key, count in expected.items() if count >= _COMMON_CLASS and key >= 0)
        return sorted(int(key) for key in common if 2 * own[key] < expected[key])

    def rule_out(self, reason: str) -> None:
        self.accuracy.reason = self.agreement.reason = reason

    def add(self, value: Tensor, reference: Tensor, labels: Tensor | None, axis: int) -> None:
        has_scores = value.is_floating_point()
        if labels is None:
            self.accuracy.reason = "the data has no labels"
        elif labels.is_floating_point():
            labels = labels.nan_to_num(-1)  # a missing label
        if has_scores and (value.ndim < 2 or value.shape[axis] < 2):
            self.rule_out("the output holds one value per sample, not class scores")
        elif labels is not None and labels.is_floating_point() and not labels.equal(labels.round()):
            self.rule_out("the labels are not whole numbers, so the outputs are not class scores")
        else:
            self._classes = value.shape[axis] if has_scores else None
            predicted, expected = _classes(value, axis, -1), _classes(reference, axis, -2)
            self.agreement.add(predicted, expected)
            if labels is not None:
                self._add_labels(predicted, expected, labels)

    def _add_labels(self, predicted: Tensor, expected: Tensor, labels: Tensor) -> None:
        if labels.numel() != predicted.numel():
            shape = list(labels.shape[1:])
            self.accuracy.reason = f"labels of shape {shape} are not one class for each prediction"
            return
        labels = labels.reshape(predicted.shape).long()
        counted = labels >= 0
        predicted, expected, labels = predicted[counted], expected[counted], labels[counted]
        self.skipped += int((~counted).sum())
        self._labels.update(labels.unique().tolist())
        self.accuracy.add(predicted, labels)
        self._of_reference.add(expected, labels)
        right, was_right = predicted == labels, expected == labels
        self.lost += int((was_right & ~right).sum())
        self.gained += int((right & ~was_right).sum())
        for shift in self._reference_hits:
            self._reference_hits[shift] += int((expected == labels + shift).sum())

    def check_labels(self) -> None:
        """Once all are in. Labels that are off by one would give a wrong accuracy."""
        if self.accuracy.reason:
            return
        if not self._labels:
            self.accuracy.reason = "every label is one to skip"
            return
        low, high, hits = min(self._labels), max(self._labels), self._reference_hits
        # An accurate model cannot fit both the labels and their neighbours.
        needed = max(_SHIFT_HITS, self.accuracy.total / 2, 4 * hits[0])
        if low >= 1 and (high == self._classes or hits[-1] >= needed):
            raise InputError(
                f"the labels run from {low} to {high} and seem to count from 1, but the model's "
                "classes count from 0. List the labels in the order of the model's outputs: "
                f"'data.classes={_listed(1, self._classes or high)}'."
            )
        is_from_minus_one = self.skipped and high > 0 and hits[1] > hits[0]
        if high + 2 == self._classes and (hits[1] >= needed or is_from_minus_one):
            raise InputError(
                "the model's predictions are one above the labels, as if −1 were a class, or its "
                "first output a background. List the labels in the order of its outputs: "
                f"'data.classes={_listed(-1, high)}'."
            )
        if self.has_stray_label:
            self.accuracy.reason = (
                f"a label is {high}, but there are {self._classes} classes. Map the labels with "
                "data.classes, or skip one with data.ignore_label"
            )

    @property
    def accuracy_drop(self) -> float | None:
        if self.accuracy.value is None or self.labels_are_unfit:
            return None
        return (self.lost - self.gained) / self.accuracy.total

    def figures(self, samples: int) -> Row:
        """One sample's pixels or tokens rise and fall together, so they count as one trial."""
        row: Row = {}
        for name, own in (("accuracy", self.accuracy), ("agreement", self.agreement)):
            value, trials = own.value, min(own.total, samples)
            low, high = (None, None) if value is None else share_interval(value, trials)
            row |= {name: value, f"{name}_low": low, f"{name}_high": high}
        low = high = None
        if (total := self.accuracy.total) and self.accuracy_drop is not None:
            low, high = drop_interval(self.lost / total, self.gained / total, min(total, samples))
        return row | {
            "accuracy_drop": self.accuracy_drop,
            "accuracy_drop_low": low,
            "accuracy_drop_high": high,
            "accuracy_kappa": self.accuracy.kappa,
            "agreement_kappa": self.agreement.kappa,
            "lost_classes": self.lost_classes,
            "skipped_labels": self.skipped,
        }

    @property
    def reason(self) -> str | None:
        reasons = {"accuracy": self.accuracy.reason, "agreement": self.agreement.reason}
        if self.labels_are_unfit:
            reasons["accuracy drop"] = self.drop_reason
        return "; ".join(f"{name}: {text}" for name, text in reasons.items() if text) or None

    @property
    def drop_reason(self) -> str | None:
        unfit = "the reference is no better than a guess on these labels"
        return unfit if self.labels_are_unfit else self.accuracy.reason


def _classes(output: Tensor, axis: int, for_nan: int) -> Tensor:
    """`for_nan` where the scores hold a NaN, which argmax would otherwise take for the winner."""
    if not output.is_floating_point():
        return output
    return torch.where(output.isnan().any(axis), for_nan, output.argmax(axis))


def _listed(first: int, last: int) -> str:
    labels = list(map(str, range(first, last + 1)))
    return f"[{','.join(labels if len(labels) <= 40 else [*labels[:3], '...', labels[-1]])}]"
