"""Scores predicted classes, against the labels and against the reference's."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from scipy.special import bdtr
from torch import Tensor

from pipeline.core.errors import InputError
from pipeline.core.results import Finding, Row
from pipeline.metrics.intervals import Score, drop_interval, share_interval
from pipeline.tasks.base import ALLOWED_DROP, FIND_THE_LAYERS, Answer, Scorer, score_of
from pipeline.tasks.matches import NAN_CLASS, Matches, macro_f1, micro_f1

if TYPE_CHECKING:
    from pipeline.tasks.classification import Classification

_GUESSING_KAPPA, _GUESSING_LABELS = 0.05, 30
_LEAST_KAPPA = 0.8  # if one class is common, always predicting it gives a high agreement
_COMMON_CLASS = 20  # a class is common if the reference predicts it this often
_SHIFT_HITS = 8  # fewer may fit shifted labels by chance
_CHANCE = 0.01


class Predictions(Scorer):
    task: Classification
    matches = Matches
    unit = "class"

    def __init__(self, task: Classification) -> None:
        super().__init__(task)
        self.unfit: str | None = None  # why the output holds no classes
        self._accuracy, self._of_reference, self._agreement = (self.matches() for _ in range(3))
        # Predictions that only the reference, or only this model, got right.
        self._lost = self._gained = 0
        self._skipped = 0
        self._classes: int | None = None
        self._no_accuracy: str | None = None
        self._reference_hits = dict.fromkeys((-1, 0, 1), 0)  # with each shift of the labels

    def add(self, own: Answer, reference: Answer, groups: Tensor) -> None:
        self.unfit = self.unfit or self.task.why_no_classes(own.output, own.batch)
        if self.unfit:
            return
        self.samples += len(own.batch)
        self._classes = self.task.class_count(own.output, own.batch)
        predicted, expected = (self._coded(it.predictions) for it in (own, reference))
        # Two NaNs do not agree.
        expected = expected.masked_fill(expected == NAN_CLASS, NAN_CLASS - 1)
        counted = self.task.counted_places(reference)
        each = predicted.numel() // len(groups)
        if each * len(groups) == predicted.numel():
            groups = groups.repeat_interleave(each).reshape(predicted.shape)
        else:  # the output's first axis does not count samples
            groups = groups[0].expand(predicted.shape)
        self._agreement.add(*(it[counted] for it in (predicted, expected, groups)))
        labels = self.task.targets(own.batch)
        folders = self.task.evidence.data.source.assumed_classes
        if folders and (self._classes != folders or each != 1):
            self._no_accuracy = (
                f"the output does not have one score for each of the {folders} class folders"
            )
        elif labels is None:
            self._no_accuracy = "the data has no labels"
        elif labels.numel() != predicted.numel():
            shape = list(labels.shape[1:])
            self._no_accuracy = f"labels of shape {shape} are not one class for each prediction"
        else:
            labels = self._coded(labels.reshape(predicted.shape))
            self._skipped += int((counted & (labels < 0)).sum())
            counted = counted & (labels >= 0)
            self._add_labels(*(it[counted] for it in (predicted, expected, labels, groups)))

    def _coded(self, classes: Tensor) -> Tensor:
        """The classes as the integers that are counted."""
        return classes.long()

    def _add_labels(
        self, predicted: Tensor, expected: Tensor, labels: Tensor, groups: Tensor
    ) -> None:
        self._accuracy.add(predicted, labels, groups)
        self._of_reference.add(expected, labels, groups)
        right, was_right = predicted == labels, expected == labels
        self._lost += int((was_right & ~right).sum())
        self._gained += int((right & ~was_right).sum())
        for shift in self._reference_hits:
            self._reference_hits[shift] += int((expected == labels + shift).sum())

    def scores(self, groups: Sequence[int]) -> list[Score]:
        labelled = self._labelled(self._accuracy_score(), groups)
        agreements = self._agreements(groups)
        if reason := self.unfit or (None if self._agreement.total else "the output is empty"):
            return [_unmeasured(it, reason) for it in (*labelled, *agreements)]
        if reason := self._no_accuracy or self._check_labels():
            labelled = [_unmeasured(it, reason) for it in labelled]
        elif self._labels_are_unfit:
            reason = "the reference is no better than a guess on these labels"
            labelled = [it.without_drop(reason) for it in labelled]
        return [*labelled, *agreements]

    def _labelled(self, accuracy: Score, groups: Sequence[int]) -> list[Score]:
        """The scores on labels, with the task's main score first."""
        return [accuracy, self._by_class("f1", macro_f1, groups)]

    def _agreements(self, groups: Sequence[int]) -> list[Score]:
        return [_against_itself(self._share(Score("agreement", is_share=True), self._agreement))]

    def _accuracy_score(self) -> Score:
        score, total = Score("accuracy", is_share=True, uses_labels=True), self._accuracy.total
        if not total:
            return score
        low, high = drop_interval(self._lost / total, self._gained / total, self._trials(total))
        return replace(
            self._share(score, self._accuracy),
            reference_value=self._of_reference.share,
            drop=(self._lost - self._gained) / total,
            drop_low=low,
            drop_high=high,
        )

    def _trials(self, predictions: int) -> int:
        """The number of independent trials. The pixels or tokens of one sample count as one."""
        return min(predictions, self.samples)

    def _share(self, score: Score, matches: Matches) -> Score:
        if not matches.total:
            return score
        low, high = share_interval(matches.share, self._trials(matches.total))
        return replace(score, value=matches.share, low=low, high=high)

    def _by_class(
        self,
        name: str,
        figure: Callable[[Tensor], Tensor],
        groups: Sequence[int],
        sides: Sequence[Matches] = (),  # this model's and the reference's
    ) -> Score:
        sides = sides or (self._accuracy, self._of_reference)
        seen = {key for side in sides for counts in side.by_class() for key in counts}
        classes = sorted(filter(self._is_scored, seen))
        sums = torch.stack([side.by_group(classes, groups) for side in sides], 1)
        score = Score(name, is_share=True, uses_labels=True)
        return score_of(score, sums, figure, self._trials(sides[0].total))

    def _is_scored(self, key: int) -> bool:
        return key >= 0

    def _rare_agreement(
        self, name: str, matches: Matches, is_rare: Callable[[int], bool], groups: Sequence[int]
    ) -> Score:
        """The F1 against the reference on the rare classes, whose loss a common class hides."""
        seen = {key for counts in matches.by_class() for key in counts}
        counts = matches.by_group(sorted(filter(is_rare, seen)), groups)
        score, trials = Score(name, is_share=True), self._trials(int(counts[:, :2].sum()))
        if not trials:
            return replace(score, reason="neither model finds anything")
        sums = torch.stack([counts, torch.ones_like(counts)], 1)
        return _against_itself(score_of(score, sums, micro_f1, trials))

    @property
    def _labels(self) -> Counter[int]:
        return self._accuracy.by_class()[1]

    @property
    def _has_stray_label(self) -> bool:
        return self._classes is not None and max(self._labels, default=0) >= self._classes

    @property
    def _has_accuracy(self) -> bool:
        is_unmeasured = self.unfit or self._no_accuracy or self._has_stray_label
        return bool(self._accuracy.total and not is_unmeasured)

    @property
    def _labels_are_unfit(self) -> bool:
        """Whether the reference is no better than a guess, so that no model could show a drop."""
        is_enough = self._accuracy.total >= _GUESSING_LABELS and len(self._labels) > 1
        is_guess = is_enough and (self._of_reference.kappa or 0) < _GUESSING_KAPPA
        return self._has_accuracy and is_guess

    def _check_labels(self) -> str | None:
        """The reason why the labels give no accuracy, or None."""
        if not self._labels:
            return "all the labels were skipped, as negative, missing or ignored"
        self._check_shift()
        if self._has_stray_label:
            return (
                f"a label is {max(self._labels)}, but there are {self._classes} classes. Map the "
                "labels with `data.classes`, or skip one with `data.ignore_label`"
            )
        return None

    def _check_shift(self) -> None:
        """Refuses labels that are off by one, since they would give a wrong accuracy."""
        low, high, hits = min(self._labels), max(self._labels), self._reference_hits
        # An accurate model cannot fit both the labels and their neighbours.
        needed = max(_SHIFT_HITS, self._accuracy.total / 2, 4 * hits[0])
        if low >= 1 and (high == self._classes or hits[-1] >= needed):
            raise InputError(
                f"the labels run from {low} to {high} and seem to count from 1, but the model's "
                "classes count from 0. List the labels in the order of the model's outputs: "
                f"'data.classes={_listed(1, self._classes or high)}'."
            )
        is_from_minus_one = self._skipped and high > 0 and hits[1] > hits[0]
        if high + 2 == self._classes and (hits[1] >= needed or is_from_minus_one):
            raise InputError(
                "the model's predictions are one above the labels, as if −1 were a class, or the "
                "model's first output were a background class. List the labels in the order of "
                f"the model's outputs: 'data.classes={_listed(-1, high)}'."
            )

    def _lost_classes(self, least: float = 0) -> list[int]:
        _, expected, hits = self._agreement.by_class()
        common = (key for key, count in expected.items() if count >= max(least, _COMMON_CLASS))
        return sorted(
            key for key in common if self._is_scored(key) and 2 * hits[key] < expected[key]
        )

    def columns(self) -> Row:
        is_measured = self._agreement.total and not self.unfit
        return {
            "accuracy_kappa": self._accuracy.kappa if self._has_accuracy else None,
            "agreement_kappa": self._agreement.kappa if is_measured else None,
            "lost_classes": self._lost_classes(),
            "skipped_labels": self._skipped,
        }

    def doubts(self) -> Iterator[str]:
        own = self.columns()
        if (kappa := own["agreement_kappa"]) is not None and kappa < _LEAST_KAPPA:
            yield (
                "it agrees with the reference mostly on the commonest class: Cohen's kappa is only "
                f"{kappa:.2f}"
            )
        if lost := own["lost_classes"]:
            yield f"it misses most of the reference's predictions of {self.unit} {lost[0]}"

    def findings(self, model: str, reference: str) -> Iterator[Finding]:
        lost, gained = self._lost, self._gained
        if model == reference:
            yield from self._label_findings(reference)
        elif self._has_accuracy and not self._labels_are_unfit:
            drop = (lost - gained) / self._accuracy.total
            # McNemar's exact test keeps a few unlucky samples from raising an alarm.
            if drop > ALLOWED_DROP and bdtr(gained, gained + lost, 0.5) < _CHANCE:
                yield Finding(
                    code="accuracy_drop",
                    severity="warning",
                    model=model,
                    message=f"accuracy is {100 * drop:.1f} points below that of {reference}: "
                    f"{lost} right predictions became wrong, and {gained} wrong ones became right",
                    advice=FIND_THE_LAYERS,
                )

    def _label_findings(self, reference: str) -> Iterator[Finding]:
        why = self.unfit or self._no_accuracy or self._check_labels()
        if why and self.task.evidence.data.labelled:
            message = f"accuracy was not measured, although the data has labels: {why}"
            yield Finding(code="labels_unused", severity="warning", message=message)
        elif self._labels_are_unfit:
            yield Finding(
                code="labels_unfit",
                severity="warning",
                message=f"{reference} itself has an accuracy of {self._accuracy.share:.1%}, which "
                "is no better than a guess, so a drop in accuracy means nothing",
                advice="Check the model's checkpoint, and that `data.classes` and "
                "`data.preprocess` match its training. If it has several outputs, choose the one "
                "to score with `output`.",
            )


def _unmeasured(score: Score, reason: str) -> Score:
    return Score(score.metric, is_share=True, uses_labels=score.uses_labels, reason=reason)


def _against_itself(score: Score) -> Score:
    """Fills in an agreement's drop. The reference agrees with itself, so the drop is 1 − value."""
    if score.value is None:
        return score
    low, high = (None if it is None else 1 - it for it in (score.high, score.low))
    return replace(score, reference_value=1.0, drop=1 - score.value, drop_low=low, drop_high=high)


def _listed(first: int, last: int) -> str:
    labels = list(map(str, range(first, last + 1)))
    return f"[{','.join(labels if len(labels) <= 40 else [*labels[:3], '...', labels[-1]])}]"
