"""A detector's error for ranking layers: that of the reference's boxes, and of false boxes."""

from __future__ import annotations

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn import functional

from pipeline.tasks.detection.boxes import Candidates

LEAST_SCORE = 0.1  # thousands of empty anchors lie below it, and would outweigh the objects
_TIE = 1e-3  # a small weight on distance, which pairs the boxes that both models score low


def ranked_parts(own: Candidates, reference: Candidates, is_ordered: bool) -> tuple[Tensor, Tensor]:
    """The scores and the boxes that count, in shapes that depend only on the reference.

    A box has two scores: that of the reference's class, and that of the best other class. Its edges
    are measured relative to the reference's box, as in IoU, and weighted by that box's score.
    """
    own, reference = _padded(own, reference), _padded(reference, None, own.scores.shape[2])
    count = reference.scores.shape[1]
    if not is_ordered:
        order = matching_order(own, reference)[..., None]
        own = Candidates(own.boxes.take_along_dim(order, 1), own.scores.take_along_dim(order, 1))
    best, classes = reference.scores.max(2, keepdim=True)
    # An untrained model, or an empty image, has only low scores.
    floor = (best.amax(1, keepdim=True) / 2).clamp_max(LEAST_SCORE)

    def two_scores(scores: Tensor) -> Tensor:
        others = scores.scatter(2, classes, 0).amax(2, keepdim=True)
        return torch.cat([scores.gather(2, classes), others], 2)

    wanted, found = two_scores(reference.scores), two_scores(own.scores[:, :count])
    is_found = wanted > floor
    # A score that the reference has below the floor counts only by how far it rises over it.
    scores = found.where(is_found, (found - floor).clamp_min(0))
    surplus = (own.scores[:, count:].amax(2, keepdim=True) - floor).clamp_min(0)
    surplus = torch.linalg.vector_norm(surplus, dim=1, keepdim=True)
    scores = torch.cat([scores, functional.pad(surplus, (1, 0))], 1)
    shifts = _shifts(own.boxes[:, :count], reference.boxes)
    boxes = (best * (0.5 + shifts)).where(is_found[..., :1], 0)
    return scores, functional.pad(boxes, (0, 0, 0, 1))


@torch.no_grad()
def matching_order(own: Candidates, reference: Candidates) -> Tensor:
    """For each sample, the order of the model's rows that best matches the reference's rows.

    Queries can swap roles, and sorted boxes can swap places. `own` must have at least as many rows.
    """
    orders = []
    for sample in range(len(own.scores)):
        boxes, wanted = own.boxes[sample].float(), reference.boxes[sample].float()
        scores, expected = own.scores[sample].double(), reference.scores[sample].double()
        weights = expected.amax(1, keepdim=True).square() + _TIE
        cost = weights * _shifts(boxes[None], wanted[:, None]).square().sum(2)
        cost += torch.cdist(expected, scores).square()
        # A row that is left over is compared with no box, so it costs its own score.
        unpaired = scores.square().sum(1).expand(len(boxes) - len(wanted), -1)
        cost = torch.cat([cost, unpaired]).nan_to_num(1e6, 1e6).cpu()
        cost += 1e-9 * (1 - torch.eye(len(boxes)))  # equal rows stay where they are
        orders.append(torch.from_numpy(linear_sum_assignment(cost.numpy())[1]))
    return torch.stack(orders).to(own.scores.device)


def _shifts(boxes: Tensor, reference: Tensor) -> Tensor:
    """Each edge's shift relative to the box's size. It is capped at 1, where the box is lost."""
    size = (reference[..., 2:] - reference[..., :2]).abs().clamp_min(1e-6)
    return ((boxes - reference) / torch.cat([size, size], -1)).clamp(-1, 1)


def _padded(side: Candidates, other: Candidates | None, classes: int = 0) -> Candidates:
    """Pads to at least one row, and to as many rows and classes as `other` has."""
    rows, columns = other.scores.shape[1:] if other else (1, classes)
    rows = max(0, max(rows, 1) - side.scores.shape[1])
    columns = max(0, columns - side.scores.shape[2])
    if not rows and not columns:
        return side
    boxes = functional.pad(side.boxes, (0, 0, 0, rows))
    return Candidates(boxes, functional.pad(side.scores, (0, columns, 0, rows)))
