"""95% intervals for shares of predictions."""

from __future__ import annotations

import math

_Z = 1.96


def share_interval(share: float, trials: int) -> tuple[float, float]:
    """Wilson's, which stays honest at 0 and at 100%."""
    weight = _Z**2 / trials
    centre = share + weight / 2
    margin = _Z * math.sqrt((share * (1 - share) + weight / 4) / trials)
    low, high = (centre - margin) / (1 + weight), (centre + margin) / (1 + weight)
    return max(min(low, share), 0.0), min(max(high, share), 1.0)


def drop_interval(lost: float, gained: float, trials: int) -> tuple[float, float]:
    """Bonett and Price's, for the shares of the same predictions that were lost and gained."""
    down, up = ((share * trials + 1) / (trials + 2) for share in (lost, gained))
    margin = _Z * math.sqrt((down + up - (down - up) ** 2) / (trials + 2))
    return max(down - up - margin, -1.0), min(down - up + margin, 1.0)
