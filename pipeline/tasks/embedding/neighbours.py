"""The similarity of vectors, and the search for nearest neighbours."""

from __future__ import annotations

import torch
from torch import Tensor

NEIGHBOURS = 5
_ROWS_AT_ONCE = 512
_DISTANCES = {"euclidean": 2.0, "manhattan": 1.0}


def similarities(one: Tensor, other: Tensor, kind: str) -> Tensor:
    """The similarity of each row of `one` to each row of `other`. `cosine` expects unit vectors."""
    if kind in _DISTANCES:
        return -torch.cdist(one, other, _DISTANCES[kind])
    return one @ other.mT


def nearest(vectors: Tensor, kind: str) -> Tensor:
    """For each row, the numbers of the most similar other rows, the nearest first."""
    count, found = min(NEIGHBOURS, len(vectors) - 1), []
    for start in range(0, len(vectors), _ROWS_AT_ONCE):
        part = similarities(vectors[start : start + _ROWS_AT_ONCE], vectors, kind)
        part.diagonal(start).fill_(-torch.inf)
        found.append(part.topk(count).indices)
    return torch.cat(found)
