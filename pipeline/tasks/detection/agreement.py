"""Pairs two models' detections by their overlap."""

from __future__ import annotations

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from pipeline.tasks.detection.boxes import Detections, iou

OVERLAP = 0.5
_FLICKER = 0.05  # how far below the threshold a box may be, and still be a match


def matches(one: Detections, other: Detections, worth: Tensor | float = 1) -> tuple[Tensor, Tensor]:
    """The row numbers of as many pairs as possible that share a class and have an IoU of 0.5 or
    more.
    """
    overlaps = iou(one.boxes, other.boxes)
    fits = (overlaps >= OVERLAP) & (one.classes[:, None] == other.classes)
    likeness = overlaps - (one.scores[:, None] - other.scores).abs().nan_to_num(1).clamp_max(1)
    gains = fits * (worth + likeness / (2 * min(len(one), len(other)) + 2))
    rows, columns = map(torch.from_numpy, linear_sum_assignment(gains.detach().cpu(), True))
    is_pair = fits[rows, columns]
    return rows[is_pair], columns[is_pair]


def agreement_counts(own: Detections, reference: Detections, threshold: float) -> list[int]:
    """Four counts: the model's detections, the reference's, and the matched ones of each."""
    sides = answered(own, reference, threshold)
    return [*(len(found) for found, _ in sides), *(int(has_match.sum()) for _, has_match in sides)]


def answered(
    own: Detections, reference: Detections, threshold: float
) -> list[tuple[Detections, Tensor]]:
    """For each model, its detections and a mask of those that the other model has too.

    Any quantization can move a score that is near the threshold across it. So a box just below the
    threshold is not a detection, but can still match one of the other model.
    """
    sides = [it.above(max(threshold - _FLICKER, threshold / 2)) for it in (own, reference)]
    counted = [(it.scores >= threshold).long() for it in sides]
    pairs = matches(sides[0], sides[1], counted[0][:, None] + counted[1])
    return [
        (side.above(threshold), torch.isin(counts.nonzero()[:, 0], rows))
        for side, counts, rows in zip(sides, counted, pairs, strict=True)
    ]
