"""Reduces rounds of samples to figures, and to a speed-up with its interval."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import psutil
from scipy.special import stdtrit

Rounds = list[list[float]]  # seconds for each call, round by round
Verdict = Literal["faster", "slower", "same"]

_TRIMMED = 0.2  # the share of the rounds that is dropped at each end
# Two copies of one model differ steadily, depending on where their memory lies. Rounds cannot show
# that, so the interval allows for it. benchmarks/timing_trust.py measures it.
_BETWEEN_COPIES = 0.03
_LEAST_DIFFERENCE = 0.05
_WIDEST_SETTLED = 0.1
_NOISY_SPREAD = 0.25  # interquartile range over median
_NOISY_WAIT = 0.2  # the share of the time spent waiting for a core


@dataclass(frozen=True, kw_only=True)
class Timing:
    """The timing of one function or model, with the columns of a `timings` row.

    Times are for one call. `samples_ms` has every timed call.
    """

    device: str
    threads: int
    runs: int
    median_ms: float
    mean_ms: float
    p90_ms: float
    p99_ms: float
    iqr_ms: float
    other_cores: float | None = None
    reference: str | None = None
    speedup: float | None = None
    speedup_low: float | None = None
    speedup_high: float | None = None
    verdict: Verdict | None = None
    # The speed-up against the first subject of all. Set only if several runtimes were timed.
    common_reference: str | None = None
    common_speedup: float | None = None
    common_speedup_low: float | None = None
    common_speedup_high: float | None = None
    noise: str | None = None  # why it should not be quoted
    min_ms: float
    first_call_ms: float | None = None
    load_ms: float | None = None
    hardware: str | None = None
    provider: str | None = None
    provider_share: float | None = None  # the share of the graph's nodes that it took
    pool_size: int = 1
    timer: str = "wall"
    sync: str | None = None
    cuda_graph: bool = False
    rounds_ms: list[list[float]] = field(repr=False)

    @property
    def samples_ms(self) -> list[float]:
        return [sample for own in self.rounds_ms for sample in own]


def timings(
    rounds: Mapping[str, Rounds], facts: Mapping[str, Mapping[str, Any]]
) -> dict[str, Timing]:
    """The Timings of subjects that were timed side by side. `facts` holds each subject's other
    fields, with `core_wait` and `runtime`."""
    first, found = next(iter(rounds)), {}
    references = {facts[name].get("runtime"): name for name in reversed(list(rounds))}
    for name, own in rounds.items():
        ms = np.concatenate(own) * 1000
        low, median, high, p90, p99 = np.percentile(ms, [25, 50, 75, 90, 99]).tolist()
        fields = {"runs": len(ms), "mean_ms": float(ms.mean()), "min_ms": float(ms.min())}
        fields |= {"median_ms": median, "p90_ms": p90, "p99_ms": p99, "iqr_ms": high - low}
        given: dict[str, Any] = {**fields, **facts[name]}
        given["noise"] = _noise(given, given.pop("core_wait", 0.0))
        if name != (reference := references[given.pop("runtime", None)]):
            given |= {"reference": reference, **speedup(rounds[reference], own)}
        if name != first and len(references) > 1:
            common = {"reference": first, **speedup(rounds[first], own)}
            given |= {f"common_{key}": it for key, it in common.items() if key != "verdict"}
        found[name] = Timing(**given, rounds_ms=[[1000 * s for s in each] for each in own])
    return found


def speedup(reference: Rounds, candidate: Rounds) -> dict[str, Any]:
    """The ratio of medians, with a 95% interval from how that ratio varies between rounds.

    The result is empty if a call is too short for the clock.
    """
    medians = _medians([reference[: len(candidate)], candidate])
    if not medians.all():
        return {}
    ratio = float(np.median(np.concatenate(reference)) / np.median(np.concatenate(candidate)))
    if len(candidate) < 2:
        return {"speedup": ratio}
    centre, margin = _trimmed_mean(np.log(medians[0] / medians[1]))
    margin = math.hypot(margin, _BETWEEN_COPIES)
    # If the machine changes speed, the two medians can fall on either side of the change. So the
    # interval is built around the paired rounds, and then widened to include the ratio.
    low, high = min(ratio, math.exp(centre - margin)), max(ratio, math.exp(centre + margin))
    is_slower = high < 1 and ratio < 1 - _LEAST_DIFFERENCE
    is_faster = low > 1 and 1 / ratio < 1 - _LEAST_DIFFERENCE
    verdict = "slower" if is_slower else "faster" if is_faster else "same"
    return {"speedup": ratio, "speedup_low": low, "speedup_high": high, "verdict": verdict}


def is_settled(subjects: Sequence[Rounds]) -> bool:
    """Whether more rounds would add little. Each interval must be as narrow as two copies of a
    model allow, or else be within a tenth and far from 1. A single subject's time must be known
    within a tenth."""
    medians = _medians(subjects)
    if not medians.all():
        return False
    if len(medians) == 1:
        return _trimmed_mean(np.log(medians[0]))[1] <= _WIDEST_SETTLED
    return all(
        margin <= max(_BETWEEN_COPIES, min(_WIDEST_SETTLED, abs(centre) / 3))
        for centre, margin in map(_trimmed_mean, np.log(medians[0] / medians[1:]))
    )


def _medians(subjects: Sequence[Rounds]) -> np.ndarray:
    return np.array([list(map(statistics.median, own)) for own in subjects])


def _trimmed_mean(values: np.ndarray) -> tuple[float, float]:
    """The trimmed mean and its 95% margin, after Tukey and McLaughlin. One bad round moves
    neither."""
    count = len(values)
    cut = int(_TRIMMED * count)
    kept = np.sort(values)[cut : count - cut]
    squares = np.var(np.clip(values, kept[0], kept[-1])) * count
    error = math.sqrt(squares / (len(kept) * (len(kept) - 1)))
    return float(kept.mean()), float(stdtrit(len(kept) - 1, 0.975) * error)


def _noise(fields: Mapping[str, Any], core_wait: float) -> str | None:
    median, spread, others = fields["median_ms"], fields["iqr_ms"], fields.get("other_cores")
    spare_cores = max((psutil.cpu_count() or 1) - fields["threads"], 0)
    if others is not None and others >= spare_cores + 0.5:
        return f"other programs kept {others:.1f} core(s) busy during the timing"
    if core_wait > _NOISY_WAIT:  # NaN if the system does not report it
        return f"the timing spent {core_wait:.0%} of its time waiting for a core"
    if median and spread > _NOISY_SPREAD * median:
        return (
            f"the timings vary widely: their middle half spans {spread / median:.0%} of the median"
        )
    return None
