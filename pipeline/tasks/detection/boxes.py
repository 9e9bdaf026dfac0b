"""Detections, and the geometry of their boxes."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Detections:
    """Those of one image. A task's predictions are a list of these, in each image's own pixels."""

    boxes: Tensor  # (k, 4): left, top, right, bottom
    scores: Tensor  # (k,)
    classes: Tensor  # (k,): as the model numbers them

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: Tensor) -> Detections:
        return Detections(self.boxes[rows], self.scores[rows], self.classes[rows])

    def above(self, threshold: float) -> Detections:
        return self[self.scores >= threshold]

    def best(self, count: int) -> Detections:
        return self[self.scores.argsort(descending=True, stable=True)[:count]]


@dataclass(frozen=True)
class Candidates:
    """A batch's boxes before any is dropped: one for each anchor or query. It keeps gradients."""

    boxes: Tensor  # (samples, k, 4): left, top, right, bottom, in any unit
    scores: Tensor  # (samples, k, classes): probabilities, with none for the background


def corners(boxes: Tensor, box_format: str) -> Tensor:
    """Left, top, right and bottom."""
    first, second = boxes[..., :2], boxes[..., 2:4]
    if box_format == "cxcywh":
        first, second = first - second / 2, first + second / 2
    elif box_format == "xywh":
        second = first + second
    elif box_format == "yxyx":
        first, second = first.flip(-1), second.flip(-1)
    return torch.cat([first, second], -1)


def iou(one: Tensor, other: Tensor) -> Tensor:
    """Of each box with each of the others. Equal boxes have 1, even with no area."""
    one, other = one[:, None].double(), other[None].double()
    near, far = one[..., :2].maximum(other[..., :2]), one[..., 2:].minimum(other[..., 2:])
    both = (far - near).clamp_min(0).prod(-1)
    areas = [(it[..., 2:] - it[..., :2]).clamp_min(0).prod(-1) for it in (one, other)]
    shares = (both / (areas[0] + areas[1] - both)).nan_to_num(0)
    return shares.masked_fill((one == other).all(-1), 1)


def nms(found: Detections, overlap: float, most: int) -> Detections:
    """Drops each box that overlaps a better one of its class by more than `overlap`."""
    found = found.best(len(found))
    left, kept = torch.arange(len(found)), []
    while len(left) and len(kept) < most:
        best, left = left[:1], left[1:]
        kept.append(int(best))
        rivals = (found.classes[left] == found.classes[best]).nonzero()[:, 0]
        is_left = torch.ones(len(left), dtype=torch.bool)
        is_left[rivals] = iou(found.boxes[best], found.boxes[left[rivals]])[0] <= overlap
        left = left[is_left]
    return found[torch.tensor(kept, dtype=torch.long)]
