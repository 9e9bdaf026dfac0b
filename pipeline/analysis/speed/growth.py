"""How fast a figure grows with a length: 1 is linear and 2 quadratic."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np


def exponent(points: Sequence[tuple[int, float | None]]) -> float | None:
    """The slope of the least-squares line through (length, figure), both on a log scale."""
    known = [(length, figure) for length, figure in points if figure]
    if len(known) < 2:
        return None
    lengths, figures = np.log(np.array(known, dtype=float)).T
    return float(np.polyfit(lengths, figures, deg=1)[0])
