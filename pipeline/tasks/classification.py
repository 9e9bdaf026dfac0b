"""Classification of samples, pixels or tokens: the prediction is the class that scores highest."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from scipy.special import bdtr
from torch import Tensor
from torch.nn import functional

from pipeline.core.errors import InputError
from pipeline.core.results import Finding, Row
from pipeline.metrics.intervals import GROUPS, Score, drop_interval, share_interval
from pipeline.metrics.padding import Padding
from pipeline.tasks.base import ALLOWED_DROP, Answer, Scorer, Task, score_of
from pipeline.tasks.class_scores import sign_of_classes
from pipeline.tasks.evidence import Evidence, UnclearError

_GUESSING_KAPPA, _GUESSING_LABELS = 0.05, 30
_LEAST_KAPPA = 0.8  # where one class is common, always answering it agrees often
_COMMON_CLASS = 20  # predictions of the reference
_SHIFT_HITS = 8  # fewer may fit shifted labels by chance
_CHANCE = 0.01


class Classification(Task):
    name = "classification"
    loss_name = "cross_entropy"

    @classmethod
    def guess(cls, evidence: Evidence) -> str | None:
        output, labels = evidence.output, evidence.batch.labels
        if evidence.class_axis is None and evidence.path in evidence.features:
            raise UnclearError(f"{evidence.names[evidence.path]} is an embedding, not class scores")
        if why := _why_no_classes(output, labels, evidence.axis_of(output, labels)):
            raise UnclearError(why)
        if labels is not None:
            return "the labels are classes"
        return sign_of_classes(evidence)

    def loss(self, output: Tensor, labels: Tensor) -> Tensor:
        if output.ndim > 1 and output.shape[1] == 1 and output.numel() == labels.numel():
            raise InputError(
                "the model gives one value per sample, not class scores. Set `loss`, such as "
                "torch.nn.BCEWithLogitsLoss for one logit, or mse."
            )
        if labels.is_floating_point() and labels.shape == output.shape:
            return functional.cross_entropy(output, labels)
        if labels.shape == (len(labels), 1) and output.ndim == 2:
            labels = labels[:, 0]
        if labels.shape != output.shape[:1] + output.shape[2:]:
            if labels.shape != output.shape[:-1]:
                raise InputError(
                    f"labels of shape {list(labels.shape)} do not fit an output of shape "
                    f"{list(output.shape)}. Set `loss`."
                )
            output = output.movedim(-1, 1)
        if (label := int(labels.max())) >= output.shape[1]:
            raise InputError(f"a label is {label}, but the model has {output.shape[1]} classes")
        return functional.cross_entropy(output, labels.long().clamp_min(-1), ignore_index=-1)

    def scorer(self) -> Scorer:
        return Predictions(self)


class Matches:
    """How often each class is predicted, is the target, and is both."""

    def __init__(self) -> None:
        self._counts: list[Counter[int]] = [Counter() for _ in range(3)]  # by class and group

    def add(self, predicted: Tensor, target: Tensor, groups: Tensor | int = 0) -> None:
        one, other = (side.long() * GROUPS + groups for side in (predicted, target))
        for counter, side in zip(self._counts, (one, other, one[one == other]), strict=True):
            keys, counts = side.unique(return_counts=True)
            counter.update(dict(zip(keys.tolist(), counts.tolist(), strict=True)))

    @property
    def total(self) -> int:
        return self._counts[0].total()

    @property
    def share(self) -> float:
        return self._counts[2].total() / self.total

    def by_class(self) -> list[Counter[int]]:
        totals: list[Counter[int]] = [Counter() for _ in range(3)]
        for total, counter in zip(totals, self._counts, strict=True):
            for key, count in counter.items():
                total[key // GROUPS] += count
        return totals

    def by_group(self, classes: Sequence[int], groups: Sequence[int]) -> Tensor:
        """Of shape (groups, predicted or target or both, classes)."""
        places = {key: place for place, key in enumerate(classes)}
        table = torch.zeros(GROUPS, 3, len(classes), dtype=torch.float64).numpy()
        for kind, counter in enumerate(self._counts):
            for key, count in counter.items():
                if key // GROUPS in places:
                    table[key % GROUPS, kind, places[key // GROUPS]] = count
        return torch.from_numpy(table)[list(groups)]

    @property
    def kappa(self) -> float | None:
        """Cohen's: 1 when all are equal, and 0 for a guess, or for one answer to everything."""
        predicted, target, _ = self.by_class()
        by_chance = sum(count * target[key] for key, count in predicted.items())
        if by_chance == self.total**2:
            return None
        chance = by_chance / self.total**2
        return (self.share - chance) / (1 - chance)


class Predictions(Scorer):
    """One model's classes, against the labels and against the reference's."""

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.unfit: str | None = None  # why the output holds no classes
        self._accuracy, self._of_reference, self._agreement = Matches(), Matches(), Matches()
        self._lost = self._gained = 0  # right for the reference alone, and for this model alone
        self._skipped = 0
        self._classes: int | None = None
        self._no_accuracy: str | None = None
        self._reference_hits = dict.fromkeys((-1, 0, 1), 0)  # with each shift of the labels

    def add(self, own: Answer, reference: Answer, groups: Tensor) -> None:
        output, wanted, batch = own.output, reference.output, own.batch
        labels, axis = batch.labels, self.task.evidence.axis_of(wanted, batch.labels)
        if labels is not None and labels.is_floating_point():
            labels = labels.nan_to_num(-1)  # a missing label
        self.unfit = self.unfit or _why_no_classes(output, labels, axis)
        if self.unfit:
            return
        self.samples += len(batch)
        self._classes = output.shape[axis] if output.is_floating_point() else None
        predicted, expected = _classes(output, axis, -1), _classes(wanted, axis, -2)
        counted = Padding(batch).real_positions(wanted)
        if counted is None or counted.shape != predicted.shape or (axis + 1) % wanted.ndim:
            counted = torch.ones_like(predicted, dtype=torch.bool)
        self._agreement.add(predicted[counted], expected[counted])
        if (folders := self.task.evidence.data.source.assumed_classes) and output[
            0
        ].numel() != folders:
            self._no_accuracy = f"the output is not a score for each of {folders} folders"
        elif labels is None:
            self._no_accuracy = "the data has no labels"
        elif labels.numel() != predicted.numel():
            shape = list(labels.shape[1:])
            self._no_accuracy = f"labels of shape {shape} are not one class for each prediction"
        else:
            groups = groups.repeat_interleave(labels[0].numel()).reshape(predicted.shape)
            labels = labels.reshape(predicted.shape).long()
            self._skipped += int((counted & (labels < 0)).sum())
            counted = counted & (labels >= 0)
            self._add_labels(*(it[counted] for it in (predicted, expected, labels, groups)))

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
        accuracy, f1 = (Score(name, is_share=True, uses_labels=True) for name in ("accuracy", "f1"))
        agreement = Score("agreement", is_share=True)
        if reason := self.unfit or (None if self._agreement.total else "the output is empty"):
            return [replace(it, reason=reason) for it in (accuracy, f1, agreement)]
        own = self._share(agreement, self._agreement)
        assert own.value is not None and own.low is not None and own.high is not None
        drops = {"drop": 1 - own.value, "drop_low": 1 - own.high, "drop_high": 1 - own.low}
        agreement = replace(own, reference_value=1.0, **drops)  # type: ignore[arg-type]
        if reason := self._no_accuracy or self._check_labels():
            return [replace(accuracy, reason=reason), replace(f1, reason=reason), agreement]
        total = self._accuracy.total
        low, high = drop_interval(self._lost / total, self._gained / total, self._trials(total))
        accuracy = replace(
            self._share(accuracy, self._accuracy),
            reference_value=self._of_reference.share,
            drop=(self._lost - self._gained) / total,
            drop_low=low,
            drop_high=high,
        )
        scores = [accuracy, self._f1(f1, groups)]
        if self._labels_are_unfit:
            reason = "the reference is no better than a guess on these labels"
            scores = [it.without_drop(reason) for it in scores]
        return [*scores, agreement]

    def _trials(self, predictions: int) -> int:
        """One sample's pixels or tokens rise and fall together, so they count as one trial."""
        return min(predictions, self.samples)

    def _share(self, score: Score, matches: Matches) -> Score:
        low, high = share_interval(matches.share, self._trials(matches.total))
        return replace(score, value=matches.share, low=low, high=high)

    def _f1(self, score: Score, groups: Sequence[int]) -> Score:
        sides = self._accuracy, self._of_reference
        seen = {key for side in sides for counts in side.by_class() for key in counts if key >= 0}
        sums = torch.stack([side.by_group(sorted(seen), groups) for side in sides], 1)
        # 0 / 0 for a class that is neither predicted nor a label, which so does not count.
        return score_of(
            score,
            sums,
            lambda it: (2 * it[2] / (it[0] + it[1])).nanmean(),
            self._trials(self._accuracy.total),
        )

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
        """Whether the reference only guesses at them, so that no model can fall below it."""
        is_enough = self._accuracy.total >= _GUESSING_LABELS and len(self._labels) > 1
        is_guess = is_enough and (self._of_reference.kappa or 0) < _GUESSING_KAPPA
        return self._has_accuracy and is_guess

    def _check_labels(self) -> str | None:
        """Why they give no accuracy. Labels that are off by one would give a wrong one."""
        if not self._labels:
            return "every label is one to skip"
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
                "the model's predictions are one above the labels, as if −1 were a class, or its "
                "first output a background. List the labels in the order of its outputs: "
                f"'data.classes={_listed(-1, high)}'."
            )
        if self._has_stray_label:
            return (
                f"a label is {high}, but there are {self._classes} classes. Map the labels with "
                "data.classes, or skip one with data.ignore_label"
            )
        return None

    def columns(self) -> Row:
        _, expected, hits = self._agreement.by_class()
        common = (key for key, count in expected.items() if count >= _COMMON_CLASS and key >= 0)
        return {
            "accuracy_kappa": self._accuracy.kappa if self._has_accuracy else None,
            "agreement_kappa": None if self.unfit else self._agreement.kappa,
            "lost_classes": sorted(key for key in common if 2 * hits[key] < expected[key]),
            "skipped_labels": self._skipped,
        }

    def doubts(self) -> Iterator[str]:
        own = self.columns()
        if (kappa := own["agreement_kappa"]) is not None and kappa < _LEAST_KAPPA:
            yield f"it agrees mostly on the commonest class: Cohen's kappa is {kappa:.2f}"
        if lost := own["lost_classes"]:
            yield f"it misses most of the reference's predictions of class {lost[0]}"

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
                    f"{lost} predictions were lost and {gained} gained",
                    advice="In featuremap_similarity, start with the layers of lowest local SQNR.",
                )

    def _label_findings(self, reference: str) -> Iterator[Finding]:
        if self._has_stray_label:
            message = f"the labels gave no accuracy: {self._check_labels()}"
            yield Finding(code="labels_unused", severity="warning", message=message)
        elif self._labels_are_unfit:
            yield Finding(
                code="labels_unfit",
                severity="warning",
                message=f"{reference} itself has an accuracy of {self._accuracy.share:.1%}, which "
                "is no better than a guess, so a drop in accuracy means nothing",
                advice="Check its checkpoint, and that data.classes and data.preprocess are those "
                "that it was trained with.",
            )


def _why_no_classes(output: Tensor, labels: Tensor | None, axis: int) -> str | None:
    if output.is_complex():
        return "the output holds complex numbers, not class scores"
    if output.is_floating_point() and (output.ndim < 2 or output.shape[axis] < 2):
        return "the output holds one value per sample, not class scores"
    if (
        labels is not None
        and labels.is_floating_point()
        and not labels.allclose(labels.round(), 0, 0, equal_nan=True)
    ):
        return "the labels are not whole numbers, so the outputs are not class scores"
    return None


def _classes(output: Tensor, axis: int, for_nan: int) -> Tensor:
    """`for_nan` where the scores hold a NaN, which argmax would otherwise take for the winner."""
    if not output.is_floating_point():
        return output
    return torch.where(output.isnan().any(axis), for_nan, output.argmax(axis))


def _listed(first: int, last: int) -> str:
    labels = list(map(str, range(first, last + 1)))
    return f"[{','.join(labels if len(labels) <= 40 else [*labels[:3], '...', labels[-1]])}]"
