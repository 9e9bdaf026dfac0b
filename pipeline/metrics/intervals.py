"""A metric's value and its drop from the reference's, with their 95% intervals."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import stdtrit

from pipeline.core.results import LAST_BIT

GROUPS = 50
_Z = 1.96

Figure = Callable[[int | None], float]  # a metric on all samples (None), or on all but one group


@dataclass(frozen=True)
class Score:
    """One metric of one model. `drop` is positive when the model is worse than the reference."""

    metric: str
    higher_is_better: bool = True
    is_share: bool = False
    uses_labels: bool = False
    bounds: tuple[float, float] = (0.0, 1.0)  # the range of a share
    value: float | None = None
    low: float | None = None
    high: float | None = None
    reference_value: float | None = None
    drop: float | None = None
    drop_low: float | None = None
    drop_high: float | None = None
    reason: str | None = None  # why a figure is None
    trials: int | None = None  # what its interval counted, which may be pairs of samples
    tolerance: float | None = None  # how far `diff` lets it move. None: the default for its unit

    def without_drop(self, reason: str) -> Score:
        return replace(self, drop=None, drop_low=None, drop_high=None, reason=reason)


def share_interval(share: float, trials: int) -> tuple[float, float]:
    """Wilson's 95% interval for a share. It keeps a width at 0% and at 100%."""
    weight = _Z**2 / trials
    centre = share + weight / 2
    margin = _Z * math.sqrt((share * (1 - share) + weight / 4) / trials)
    low, high = (centre - margin) / (1 + weight), (centre + margin) / (1 + weight)
    return max(min(low, share), 0.0), min(max(high, share), 1.0)


def drop_interval(lost: float, gained: float, trials: int) -> tuple[float, float]:
    """Bonett and Price's 95% interval for a paired drop, from the shares lost and gained."""
    down, up = ((share * trials + 1) / (trials + 2) for share in (lost, gained))
    margin = _Z * math.sqrt((down + up - (down - up) ** 2) / (trials + 2))
    return max(down - up - margin, -1.0), min(down - up + margin, 1.0)


def standard_error(score: Score, samples: int) -> float:
    """The standard error of the drop, from the changes that were seen.

    It is 0 if there were none.
    """
    if score.drop_low is None or score.drop_high is None:
        return 0.0
    unseen = _unseen(score, score.trials or samples) if score.is_share or not score.drop else 0.0
    return math.sqrt(max(((score.drop_high - score.drop_low) / 2) ** 2 - unseen**2, 0)) / _Z


def _unseen(score: Score, samples: int) -> float:
    """The margin for changes that this sample happened to miss.

    As Bonett and Price do, it counts one more sample as lost and one as gained.
    """
    size = 1 if score.is_share else abs(score.reference_value or 0)
    return _Z * math.sqrt(2) / (samples + 2) * size


def sample_groups(samples: int) -> list[int]:
    """Each sample's jackknife group. Groups are random, since data is often sorted by class."""
    return (np.random.default_rng(0).permutation(samples) % GROUPS).tolist()


def jackknifed(score: Score, own: Figure, reference: Figure, groups: int, samples: int) -> Score:
    """Computes a score and its intervals by the jackknife, leaving out one group at a time.

    Unlike the bootstrap, this needs few calls of a metric, and never passes it one sample twice.
    """
    value, expected = own(None), reference(None)
    if not math.isfinite(value) or not math.isfinite(expected):
        known = [it if math.isfinite(it) else None for it in (value, expected)]
        reason = f"it is {value:g} for this model, and {expected:g} for the reference"
        return replace(score, value=known[0], reference_value=known[1], reason=reason)
    drop = expected - value if score.higher_is_better else value - expected
    score = replace(score, value=value, reference_value=expected, drop=drop, trials=samples)
    parts = np.array([[own(it), reference(it)] for it in range(groups if groups > 1 else 0)])
    if not len(parts) or not np.isfinite(parts).all():
        return replace(score, reason="no interval, since it is undefined when samples are left out")
    factor = float(stdtrit(groups - 1, 0.975)) * math.sqrt(groups - 1)
    margin, paired = (factor * float(it.std()) for it in (parts[:, 0], parts[:, 1] - parts[:, 0]))
    unseen = _unseen(score, samples)
    if score.is_share or (own is not reference and paired <= LAST_BIT * unseen):
        paired = math.hypot(paired, unseen)
    least, most = -math.inf, math.inf
    if score.is_share:
        margin, (least, most) = math.hypot(margin, unseen), score.bounds
    low, high = _around(value, margin, least, most)
    is_best = not score.uses_labels and expected == (most if score.higher_is_better else least)
    drop_low, drop_high = _around(drop, paired, 0.0 if is_best else least - most, most - least)
    return replace(score, low=low, high=high, drop_low=drop_low, drop_high=drop_high)


def _around(value: float, margin: float, least: float, most: float) -> tuple[float, float]:
    """The interval, clipped to the bounds.

    A user's metric that lies outside them is not clipped.
    """
    if not least - LAST_BIT <= value <= most + LAST_BIT:
        return value - margin, value + margin
    return max(value - margin, least), min(value + margin, most)
