"""Scores a detector's boxes against the labels and the reference's boxes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from pipeline.core.results import Finding, Row
from pipeline.data.labels.boxes import BoxLabels
from pipeline.metrics.intervals import GROUPS, Score, jackknifed
from pipeline.tasks.base import FIND_THE_LAYERS, Answer, Scorer, score_of
from pipeline.tasks.detection.agreement import agreement_counts
from pipeline.tasks.detection.boxes import Detections
from pipeline.tasks.detection.categories import class_pairs
from pipeline.tasks.detection.coco_map import MeanAveragePrecision

if TYPE_CHECKING:
    from pipeline.tasks.detection.task import Detection

_LEAST_MAP = 0.05  # below it, even a model that finds nothing would not fall by 5 points
_PAIRS_TO_JUDGE = 10
_LOW_AGREEMENT, _RUINED_AGREEMENT = 0.9, 0.5


class BoxScorer(Scorer):
    task: Detection

    def __init__(self, task: Detection) -> None:
        super().__init__(task)
        self._counts = torch.zeros(GROUPS, 4, dtype=torch.float64)  # see `agreement_counts`
        self._labelled: list[tuple[Detections, Detections, BoxLabels, int]] = []
        self._is_reference = True
        self._unfit: str | None = None  # why the labels cannot be used to score these models
        self._agreement = Score("detection_agreement", is_share=True)

    def add(self, own: Answer, reference: Answer, groups: Tensor) -> None:
        self.samples += len(own.batch)
        self._is_reference &= own is reference
        sides = own.predictions, reference.predictions
        counts = [agreement_counts(*it, self.task.threshold) for it in zip(*sides, strict=True)]
        self._counts.index_add_(0, groups, torch.tensor(counts, dtype=torch.float64))
        if labels := self.task.targets(own.batch):
            self._labelled += zip(*sides, labels, groups.tolist(), strict=True)

    def scores(self, groups: Sequence[int]) -> list[Score]:
        counts = self._counts[list(groups)]
        if counts[:, 1].any():
            sums = torch.stack([counts, counts[:, [1, 1, 1, 1]]], 1)
            self._agreement = score_of(
                self._agreement, sums, lambda it: it[2:].sum() / it[:2].sum(), self.samples
            )
        else:
            self._agreement = replace(self._agreement, reason=self._nothing_found)
        return [self._map(groups), self._agreement]

    def _map(self, groups: Sequence[int]) -> Score:
        score = Score("map", is_share=True, uses_labels=True)
        if not self._labelled:
            return replace(score, reason="the data has no labelled boxes")
        own, reference, labels, own_groups = zip(*self._labelled, strict=True)
        if all(it.is_crowd.all() for it in labels):
            self._unfit = "none of these images has a labelled box"
            return replace(score, reason=self._unfit)
        pairs = class_pairs(reference, labels, self.task.threshold)
        if pairs.total() >= _PAIRS_TO_JUDGE:
            same = sum(count for (found, wanted), count in pairs.items() if found == wanted)
            if 2 * same < pairs.total():
                found, wanted = next(it for it, _ in pairs.most_common() if it[0] != it[1])
                self._unfit = (
                    f"the reference finds {pairs.total()} of the labelled boxes, but only {same} "
                    f"with their class: it gives class {found} where the labels mean {wanted}. "
                    "List the labels' classes in the order of its outputs, in `data.classes`"
                )
                return replace(score, reason=self._unfit)
        numbers = [list(groups).index(it) for it in own_groups]
        of_reference = MeanAveragePrecision(reference, labels, numbers)
        of_own = of_reference if self._is_reference else MeanAveragePrecision(own, labels, numbers)
        score = jackknifed(score, of_own.without, of_reference.without, len(groups), self.samples)
        if of_reference.value >= _LEAST_MAP:
            return score
        self._unfit = (
            f"the reference itself has a map of {of_reference.value:.1%}, so a drop means nothing. "
            "Check its checkpoint, `data.preprocess`, the task's `box_format`, and that the labels "
            "are those of these images"
        )
        return score.without_drop(self._unfit)

    @property
    def _nothing_found(self) -> str:
        return f"the reference finds nothing with a score of {self.task.threshold:g} or more"

    def columns(self) -> Row:
        own, reference, _, kept = self._counts.sum(0).long().tolist()
        return {"detections": own, "reference_detections": reference, "kept_detections": kept}

    def doubts(self) -> Iterator[str]:
        if self._agreement.value is None:
            yield f"{self._nothing_found}, so these images do not show whether it still detects"
        for name in self.task.unjudged[:1]:
            yield f"only its boxes are scored, and not its output '{name}'"

    def ruins(self) -> Iterator[str]:
        if (high := self._agreement.high) is not None and high < _RUINED_AGREEMENT:
            yield f"it loses most detections: {self._changes}"

    @property
    def _changes(self) -> str:
        own, reference, confirmed, kept = self._counts.sum(0).long().tolist()
        return f"it finds {kept} of the reference's {reference}, and {own - confirmed} others"

    def findings(self, model: str, reference: str) -> Iterator[Finding]:
        if model != reference:
            if (high := self._agreement.high) is not None and high < _LOW_AGREEMENT:
                yield Finding(
                    code="detections_changed",
                    severity="warning",
                    model=model,
                    message=f"its detections differ from those of {reference}: {self._changes}",
                    advice=FIND_THE_LAYERS,
                )
        elif self._unfit:
            yield Finding(code="labels_unfit", severity="warning", message=self._unfit)
        elif self._agreement.value is None:
            yield Finding(
                code="no_detections",
                severity="warning",
                message=f"{self._nothing_found} in {self.samples} images, so the models' "
                "detections cannot be compared",
                advice="Check `data.preprocess`, score on images that show the model's classes, or "
                "lower the task's `threshold`.",
            )
