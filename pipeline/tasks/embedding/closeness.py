"""The error of a model's vectors, relative to the spread of the reference's vectors.

Some models put all texts in a narrow cone, where even a ruined vector has a cosine of 0.9.
"""

from __future__ import annotations

import torch
from torch import Tensor

from pipeline.core.results import RUINED_DB
from pipeline.metrics.error_sums import decibels

_CONSTANT = 1e-12  # variance over energy


def cosines(found: Tensor, expected: Tensor) -> Tensor:
    """The cosines along the last axis. Equal vectors give exactly 1."""
    own = torch.cosine_similarity(found.double(), expected.double(), -1, 1e-30)
    return own.clamp(-1, 1).masked_fill((found == expected).all(-1), 1)


class Closeness:
    def __init__(self) -> None:
        self._errors: dict[int, float] = {}  # by sample
        self._total, self._energy = torch.zeros((), dtype=torch.float64), 0.0

    def add(self, found: Tensor, expected: Tensor, indices: list[int]) -> None:
        found, expected = found.double(), expected.double()
        self._errors.update(zip(indices, (found - expected).square().sum(1).tolist(), strict=True))
        self._total = self._total + expected.sum(0)
        self._energy += float(expected.square().sum())

    @property
    def is_exact(self) -> bool:
        return not any(self._errors.values())

    @property
    def sqnr_db(self) -> float | None:
        """The SQNR, or None if there is no error or the reference's vectors are all the same."""
        if self.is_exact or not self._spread:
            return None
        return decibels(sum(self._errors.values()) / len(self._errors) / self._spread)

    @property
    def ruined(self) -> list[int]:
        """The samples whose vectors are under RUINED_DB, the worst first."""
        most = self._spread * 10 ** (-RUINED_DB / 10)
        found = (index for index, error in self._errors.items() if error > most > 0)
        return sorted(found, key=lambda index: -self._errors[index])

    @property
    def _spread(self) -> float:
        """The mean squared distance of the reference's vectors from their mean."""
        count = len(self._errors)
        variation = self._energy - float(self._total.square().sum()) / count
        return variation / count if variation > _CONSTANT * self._energy else 0.0
