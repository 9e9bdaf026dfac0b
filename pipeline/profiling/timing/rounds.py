"""Times subjects in interleaved rounds, so that a slow spell of the machine hits them all alike."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from pipeline.models import devices
from pipeline.profiling.timing.figures import Rounds, Timing, is_settled, timings
from pipeline.profiling.timing.settings import Budget, Launch
from pipeline.profiling.timing.timers import Subject

POOL_BYTES = 512 * 2**20  # far more than any cache holds

_ROUNDS = 20
# For slow calls: the fewest rounds, and the rounds of a subject whose time is not to be quoted.
_FEWEST_ROUNDS, _ROUGH_ROUNDS = 6, 3
_WARMUP_CALLS, _WARMUP_SECONDS = 5, 0.1
_MOST_RUNS = 100_000  # the limit when only a time budget is given
_MOST_QUEUED = 1000  # calls between two waits for the device
_LONG_TURN = 3  # calls
_PAUSE_SECONDS, _MOST_PAUSES = 0.005, 40
_SECONDS_BETWEEN_SIGNS = 0.5
_SHORTEST_LOAD_SECONDS = 0.3  # the system counts in hundredths of a second
_SCHEDULER_STATISTICS = Path("/proc/thread-self/schedstat")


def pool_size_for(wanted: int, bytes_each: int) -> int:
    return min(wanted, math.ceil(POOL_BYTES / max(bytes_each, 1)))


def time_side_by_side(
    subjects: Mapping[str, Subject],
    budget: Budget,
    launch: Launch,
    announce: Callable[[str], None] = lambda name: None,
) -> dict[str, Timing]:
    """The first subject is the reference. `announce` is called with a subject's name when its turn
    begins, and periodically during a long turn."""
    turns = {name: _Turns(name, subject, announce) for name, subject in subjects.items()}
    before = load_counters()
    runtimes = {it.facts.get("runtime") for it in subjects.values()}
    rounds = _interleaved(turns, budget, len(runtimes) > 1 and launch.threads > 1)
    shared = load_since(before) | {"hardware": devices.hardware_name(launch.device)}
    shared |= {"device": launch.device, "threads": launch.threads, "cuda_graph": launch.replays}
    return timings(rounds, {name: shared | own.facts for name, own in turns.items()})


def load_counters() -> np.ndarray:
    """Three counters in seconds: the clock, other programs' CPU time, and this thread's core
    waits."""
    system = psutil.cpu_times()
    others = system.user + system.system + getattr(system, "nice", 0.0) - time.process_time()
    try:
        waited = int(_SCHEDULER_STATISTICS.read_text().split()[1]) / 1e9
    except OSError:  # not Linux
        waited = math.nan
    return np.array([time.perf_counter(), others, waited])


def load_since(before: np.ndarray) -> dict[str, Any]:
    """The cores that other programs kept busy, and the share of the time spent waiting for a core.
    A process can wait even while a core is free, if it is pinned to a busy one."""
    wall, others, waited = (load_counters() - before).tolist()
    if wall < _SHORTEST_LOAD_SECONDS:
        return {}
    return {"other_cores": max(others, 0.0) / wall, "core_wait": waited / wall}


class _Turns:
    """One subject's turns. Its first call is made at once, and timed separately by the host's
    clock."""

    def __init__(self, name: str, subject: Subject, announce: Callable[[str], None]) -> None:
        self._name, self._timer, self._announce = name, subject.timer, announce
        self.is_rough = subject.is_rough
        announce(name)
        with self._timer.active():
            self.pace = self._timer.on_host(subject.calls[0])  # the seconds of its latest call
        self.fastest = self.pace
        self._calls = subject.prepare(subject.calls)
        count = len(self._calls)
        self._places = itertools.cycle([*range(1, count), 0])
        # Each result is kept until its input is used again, so that the allocator cannot give every
        # call the same block, still warm in the cache.
        self._results = [None] * count
        self.facts = subject.facts | {"first_call_ms": 1000 * self.pace, "pool_size": count}
        self.facts |= {"timer": self._timer.name, "sync": self._timer.sync}

    def take(self, runs: int, seconds: float = math.inf, drops_one: bool = False) -> list[float]:
        """Time at least one call, and then as many more as fit both limits."""
        samples: list[float] = []
        spent = unannounced = 0.0
        self._announce(self._name)
        with self._timer.active():
            if drops_one:
                self._timer.time(self._call, 1)
            while len(samples) < runs and (not samples or spent + self.pace <= seconds):
                fitting = (seconds - spent) / self.pace if self.pace else 1
                most = int(min(runs - len(samples), fitting, _MOST_QUEUED))
                taken = self._timer.time(self._call, max(most, 1))
                samples += taken
                self.pace, elapsed = taken[-1], sum(taken)
                self.fastest = min(self.fastest, *taken)
                spent, unannounced = spent + elapsed, unannounced + elapsed
                if unannounced > _SECONDS_BETWEEN_SIGNS:
                    unannounced = 0.0
                    self._announce(self._name)
        return samples

    def _call(self) -> None:
        place = next(self._places)
        self._results[place] = None
        self._results[place] = self._calls[place]()


def _wait_for_idle_threads() -> None:
    """A runtime's threads keep spinning after a call, on the cores that the next runtime needs."""
    for _ in range(_MOST_PAUSES):
        before = time.process_time()
        time.sleep(_PAUSE_SECONDS)
        if time.process_time() - before < _PAUSE_SECONDS / 4:
            return


def _interleaved(
    subjects: Mapping[str, _Turns], budget: Budget, waits: bool = False
) -> dict[str, Rounds]:
    warmup = (_WARMUP_CALLS, _WARMUP_SECONDS) if budget.warmup is None else (budget.warmup,)
    for subject in subjects.values():
        subject.take(*warmup)
    runs, seconds = budget.runs or _MOST_RUNS, budget.max_seconds or math.inf

    def is_slow() -> bool:
        return max(subject.fastest for subject in subjects.values()) * _ROUNDS > seconds

    count = min(budget.slow_rounds if is_slow() else _ROUNDS, runs)
    rounds: dict[str, Rounds] = {name: [] for name in subjects}
    taking = subjects
    for number in range(count):
        if number == _ROUGH_ROUNDS and is_slow():
            reference = next(iter(subjects))
            taking = {n: it for n, it in subjects.items() if n == reference or not it.is_rough}
        share = len(range(number, runs, count))
        for name, subject in list(taking.items())[:: -1 if number % 2 else 1]:
            is_long = min(share, seconds / count / (subject.pace or 1e-9)) >= _LONG_TURN
            # The other subjects have filled the caches, so the turn's first call is not kept.
            drops_one = len(taking) > 1 and budget.warmup != 0 and is_long
            if waits:
                _wait_for_idle_threads()
            rounds[name].append(subject.take(share, seconds / count, drops_one))
        if number + 1 >= _FEWEST_ROUNDS and is_slow() and is_settled([rounds[n] for n in taking]):
            break
    return rounds
