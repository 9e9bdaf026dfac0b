"""Counts how two sets of classes match, which is all that accuracy, F1, IoU and kappa need."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from pipeline.metrics.intervals import GROUPS

NAN_CLASS = -(2**10)  # predicted where the scores hold a NaN


class Matches:
    """How often each class is predicted, is the target, and is both."""

    def __init__(self) -> None:
        self._counts: list[Counter[int]] = [Counter() for _ in range(3)]  # by class and group

    def add(self, predicted: Tensor, target: Tensor, groups: Tensor) -> None:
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
        """The counts, in shape (groups, 3, classes). Axis 1 is predicted, target, and both."""
        places = {key: place for place, key in enumerate(classes)}
        table = torch.zeros(GROUPS, 3, len(classes), dtype=torch.float64).numpy()
        for kind, counter in enumerate(self._counts):
            for key, count in counter.items():
                if key // GROUPS in places:
                    table[key % GROUPS, kind, places[key // GROUPS]] = count
        return torch.from_numpy(table)[list(groups)]

    @property
    def kappa(self) -> float | None:
        """Cohen's kappa: 1 for full agreement, and 0 for guessing or for a constant answer."""
        chance = self._hits_by_chance() / self.total
        return None if chance == 1 else (self.share - chance) / (1 - chance)

    def _hits_by_chance(self) -> float:
        predicted, target, _ = self.by_class()
        return sum(count * target[key] for key, count in predicted.items()) / self.total


# Each of these takes counts of shape (predicted or target or both, classes). A class that is
# neither predicted nor a target gives 0 / 0, and so does not count.


def macro_f1(counts: Tensor) -> Tensor:
    return (2 * counts[2] / (counts[0] + counts[1])).nanmean()


def micro_f1(counts: Tensor) -> Tensor:
    return 2 * counts[2].sum() / counts[:2].sum()


def mean_iou(counts: Tensor) -> Tensor:
    return (counts[2] / (counts[0] + counts[1] - counts[2])).nanmean()
