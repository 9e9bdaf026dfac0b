"""Times calls in interleaved rounds, and reduces the samples to figures."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import stdtrit

ROUNDS = 10
Rounds = list[list[float]]  # seconds for each call, round by round


@dataclass(frozen=True)
class Schedule:
    warmup: int
    runs: int
    max_seconds: float  # for each call's timed runs. Every round still gets one.


@dataclass(frozen=True)
class Timed:
    call: Callable[[], Any]
    synchronize: Callable[[], None]  # waits for the device that `call` runs on


def time_interleaved(
    subjects: Mapping[str, Timed],
    schedule: Schedule,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, Rounds]:
    """Every round times every subject, so a slow spell of the machine hits them all alike."""
    for subject in subjects.values():
        for _ in range(schedule.warmup):
            subject.call()
    round_count = min(ROUNDS, schedule.runs)
    samples: dict[str, Rounds] = {name: [] for name in subjects}
    for number in range(round_count):
        runs = len(range(number, schedule.runs, round_count))
        for name in list(subjects)[:: -1 if number % 2 else 1]:
            samples[name].append(
                _round(subjects[name], runs, schedule.max_seconds / round_count, clock)
            )
    return samples


def _round(subject: Timed, runs: int, budget: float, clock: Callable[[], float]) -> list[float]:
    seconds: list[float] = []
    while len(seconds) < runs and (not seconds or math.fsum(seconds) < budget):
        subject.synchronize()  # work queued earlier is not this call's
        start = clock()
        subject.call()
        subject.synchronize()
        seconds.append(clock() - start)
    return seconds


def figures(rounds: Rounds, batch_size: int) -> dict[str, float]:
    milliseconds = np.concatenate(rounds) * 1000
    first_quartile, median, third_quartile, p90, p99 = np.percentile(
        milliseconds, [25, 50, 75, 90, 99]
    )
    return {
        "runs": len(milliseconds),
        "median_ms": float(median),
        "mean_ms": float(milliseconds.mean()),
        "p90_ms": float(p90),
        "p99_ms": float(p99),
        "iqr_ms": float(third_quartile - first_quartile),
        "sample_ms": float(median / batch_size),
        "fps": float(1000 * batch_size / median),
    }


def speedup(reference: Rounds, candidate: Rounds) -> tuple[float, float | None, float | None]:
    """The ratio of medians, with a 95% t-interval from how that ratio varies between rounds."""
    ratio = float(np.median(np.concatenate(reference)) / np.median(np.concatenate(candidate)))
    logs = [
        math.log(np.median(a) / np.median(b)) for a, b in zip(reference, candidate, strict=True)
    ]
    if len(logs) < 2:
        return ratio, None, None
    margin = stdtrit(len(logs) - 1, 0.975) * np.std(logs, ddof=1) / math.sqrt(len(logs))
    return ratio, ratio * math.exp(-margin), ratio * math.exp(margin)
