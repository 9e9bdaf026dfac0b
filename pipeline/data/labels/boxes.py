"""The labelled boxes of an image."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace

import torch
from torch import Tensor

Box = tuple[Sequence[float], int, bool]  # its corners, its category, and whether it is a crowd


@dataclass(frozen=True)
class Categories:
    """The categories of a set of labels, by their ids."""

    names: Mapping[int, str]  # empty where the labels have none
    used: Set[int]  # the ids that at least one box has
    are_positions: bool = False  # the ids count a model's classes from 0


@dataclass(frozen=True)
class BoxLabels:
    boxes: Tensor  # (k, 4): left, top, right and bottom, in the pixels of the upright image
    classes: Tensor  # (k,): the ids of their categories
    is_crowd: Tensor  # (k,): a region of many objects, in which a detection counts for nothing
    categories: Categories

    @staticmethod
    def of(boxes: Sequence[Box], categories: Categories) -> BoxLabels:
        return BoxLabels(
            torch.tensor([it[0] for it in boxes], dtype=torch.float64).reshape(-1, 4),
            torch.tensor([it[1] for it in boxes], dtype=torch.long),
            torch.tensor([it[2] for it in boxes], dtype=torch.bool),
            categories,
        )

    def numbered(self, classes: Mapping[int, int]) -> BoxLabels:
        """These boxes with their categories mapped by `classes`. Unmapped boxes are left out."""
        own = torch.tensor([classes.get(it, -1) for it in self.classes.tolist()], dtype=torch.long)
        kept = own >= 0
        return replace(
            self, boxes=self.boxes[kept], classes=own[kept], is_crowd=self.is_crowd[kept]
        )
