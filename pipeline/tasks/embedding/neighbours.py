"""How similar vectors are, and which are each one's nearest."""

from __future__ import annotations

import torch
from torch import Tensor

NEIGHBOURS = 5
_SPARE = 15  # they move up when a group is left out
_ROWS_AT_ONCE = 512
_DISTANCES = {"euclidean": 2.0, "manhattan": 1.0}


def similarities(one: Tensor, other: Tensor, kind: str) -> Tensor:
    """Of each row of one with each of the other. For `cosine` they have unit length already."""
    if kind in _DISTANCES:
        return -torch.cdist(one, other, _DISTANCES[kind])
    return one @ other.mT


def nearest(vectors: Tensor, kind: str) -> Tensor:
    """For each row, the other rows that are most like it, from the nearest on."""
    count, found = min(NEIGHBOURS + _SPARE, len(vectors) - 1), []
    for start in range(0, len(vectors), _ROWS_AT_ONCE):
        part = similarities(vectors[start : start + _ROWS_AT_ONCE], vectors, kind)
        part.diagonal(start).fill_(-torch.inf)
        found.append(part.topk(count).indices)
    return torch.cat(found)


def overlap(one: Tensor, other: Tensor, kept: Tensor) -> float:
    """The mean share of neighbours that two results of `nearest` have in common.

    A row that is not `kept` neither has neighbours nor is one, as if it were not in the data.
    """
    tops = []
    for ranked in (one[kept], other[kept]):
        order = (~kept[ranked]).to(torch.uint8).argsort(dim=1, stable=True)
        tops.append(ranked.gather(1, order[:, :NEIGHBOURS]))
    return float((tops[0].unsqueeze(2) == tops[1].unsqueeze(1)).any(2).double().mean())
