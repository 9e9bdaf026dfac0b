"""Whether a timing moved by more than two runs of one model would differ."""

from __future__ import annotations

import math
from dataclasses import dataclass

from pipeline.report.decisions.readings import Timing
from pipeline.report.diff.changes import Move, Verdict, one_sided

_CONDITIONS = {
    "hardware": "hardware",
    "device": "device",
    "runtime": "runtime",
    "provider": "provider",
    "batch_size": "batch size",
    "threads": "threads",
    "sample_shapes": "input shape",
    "timer": "timer",
    "sync": "sync",
    "cuda_graph": "cuda_graph",
}
# A virtual machine changes its pace by up to about 1.7 without any sign of noise, and other
# programs can slow even the fastest call of a timing by nearly 4.
_BEYOND_DRIFT, _BEYOND_NOISE = 2.5, 5.0


@dataclass(frozen=True)
class Circumstances:
    """What the rest of the two reports says about one timing."""

    obstacle: str | None = None  # why the two cannot be compared
    # Whether what is timed may have changed. None: nothing shows it, nor rules it out.
    has_cause: bool | None = True
    reference_ratio: float | None = None  # its new time over its old one


def other_conditions(old: Timing, new: Timing) -> str | None:
    for name, words in _CONDITIONS.items():
        one, two = getattr(old, name), getattr(new, name)
        if one is not None and two is not None and one != two:
            return f"other {words}: {one} against {two}"
    return None


def speedup_move(old: Timing, new: Timing, tolerance: float, around: Circumstances) -> Move:
    """A ratio within one run, which the machine's pace hardly moves."""
    if old.speedup is None or new.speedup is None:
        return one_sided("speedup", old.speedup, new.speedup)
    low, high = sorted((old, new), key=lambda own: own.speedup or 0)
    assert low.speedup is not None and high.speedup is not None
    gap = (high.speedup_low or high.speedup) / (low.speedup_high or low.speedup)
    noise = new.speedup_noise or old.speedup_noise
    verdict: Verdict = "better" if high is new else "regression"
    reason = None
    if around.obstacle:
        verdict, reason = "not_comparable", around.obstacle
    elif high.speedup <= low.speedup * (1 + tolerance):
        verdict = "same"
    elif noise and not _shows_through_noise(high, low, gap, (1 + tolerance) ** 2, around):
        verdict, reason = "not_comparable", _noisy(noise)
    elif gap <= 1:
        verdict, reason = "same", "the intervals overlap"
    elif gap <= 1 + tolerance and high is old:
        verdict, reason = "worse", "the intervals are no further apart than two runs' may be"
    return Move("speedup", old.speedup, new.speedup, verdict, reason)


def _shows_through_noise(
    quick: Timing, slow: Timing, gap: float, factor: float, around: Circumstances
) -> bool:
    """A scheduler interrupts long calls more than short ones, which can triple a speed-up and leave
    its interval narrow. The fastest call escapes that, unless it needs several cores at once."""
    is_open = slow.threads == 1 and around.has_cause is not False
    return is_open and gap > factor and _best_moved(quick, slow, factor)


def time_move(old: Timing, new: Timing, tolerance: float, around: Circumstances) -> Move:
    """Milliseconds follow the machine's pace, so they need a wide gap and a cause."""
    quick, slow = sorted((old, new), key=lambda own: own.median_ms)
    verdict: Verdict = "better" if quick is new else "regression"
    reason = None
    if around.obstacle:
        verdict, reason = "not_comparable", around.obstacle
    elif slow.median_ms <= quick.median_ms * (1 + tolerance) or not quick.median_ms:
        verdict = "same"
    elif slow.noise:  # the quicker one's does not matter, since noise only adds time
        if around.has_cause is False or (slow.min_ms or 0) <= _BEYOND_NOISE * quick.median_ms:
            verdict, reason = "not_comparable", _noisy(slow.noise)
    elif _quartile(slow, -1) <= _quartile(quick, 1) * (1 + tolerance):
        verdict, reason = "same", "the calls spread too widely to tell them apart"
    elif reason := _drift(old, new, tolerance, around):
        verdict = "not_comparable"
    return Move("median_ms", old.median_ms, new.median_ms, verdict, reason)


def _drift(old: Timing, new: Timing, tolerance: float, around: Circumstances) -> str | None:
    """Why the gap is put down to the machine, if it is."""
    quick, slow = sorted((old, new), key=lambda own: own.median_ms)
    if around.has_cause or slow.median_ms >= _BEYOND_DRIFT * quick.median_ms:
        return None
    if around.has_cause is None and _best_moved(quick, slow, 1 + tolerance):
        return None
    if around.reference_ratio is None:
        return "a change in the machine's pace, since nothing changed that could explain it"
    shared = math.log(around.reference_ratio) / math.log(new.median_ms / old.median_ms)
    if shared > 0.5:
        return "a change in the machine's pace, since the unchanged reference moved with it"
    return None


def _best_moved(quick: Timing, slow: Timing, factor: float) -> bool:
    return bool(quick.min_ms and slow.min_ms and slow.min_ms > quick.min_ms * factor)


def _quartile(timing: Timing, side: int) -> float:
    return timing.median_ms + side * (timing.iqr_ms or 0) / 2


def _noisy(noise: str) -> str:
    return f"a noisy timing: {noise}"
