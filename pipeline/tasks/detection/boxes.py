"""Detections, and the geometry of their boxes."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

_BLOCK = 128  # boxes that NMS compares with the kept ones at once


@dataclass(frozen=True)
class Detections:
    """The detections in one image, in its own pixels.

    The task's predictions are a list of these.
    """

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
    """Converts boxes to left, top, right and bottom."""
    first, second = boxes[..., :2], boxes[..., 2:4]
    if box_format == "cxcywh":
        first, second = first - second / 2, first + second / 2
    elif box_format == "xywh":
        second = first + second
    elif box_format == "yxyx":
        first, second = first.flip(-1), second.flip(-1)
    return torch.cat([first, second], -1)


def iou(one: Tensor, other: Tensor) -> Tensor:
    """The IoU of each box in `one` with each in `other`. Equal boxes give 1, even with no area."""
    one, other = one[:, None].double(), other[None].double()
    near, far = one[..., :2].maximum(other[..., :2]), one[..., 2:].minimum(other[..., 2:])
    both = (far - near).clamp_min(0).prod(-1)
    areas = [(it[..., 2:] - it[..., :2]).clamp_min(0).prod(-1) for it in (one, other)]
    shares = (both / (areas[0] + areas[1] - both)).nan_to_num(0)
    return shares.masked_fill((one == other).all(-1), 1)


def nms(found: Detections, overlap: float, most: int) -> Detections:
    """Drops each box that overlaps a better one of its class by more than `overlap`."""
    found = found.best(len(found))
    kept = torch.zeros(0, dtype=torch.long)
    for block in torch.arange(len(found)).split(_BLOCK):
        if len(kept) >= most:
            break
        rows = torch.cat([kept, block])
        covers = iou(found.boxes[rows], found.boxes[block]) > overlap
        covers &= (found.classes[rows, None] == found.classes[block]) & (rows[:, None] < block)
        is_dropped = covers[: len(kept)].any(0).numpy()
        for number, covered in enumerate(covers[len(kept) :].numpy()):
            if not is_dropped[number]:
                is_dropped |= covered
        kept = torch.cat([kept, block[~is_dropped]])
    return found[kept[:most]]
