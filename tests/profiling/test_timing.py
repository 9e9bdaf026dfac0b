"""Timing logic, on a clock and a device that the tests control."""

import itertools
import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

import pipeline
from pipeline.analysis.speed.batches import input_pool
from pipeline.profiling.timing import rounds as timing
from pipeline.profiling.timing.figures import is_settled, speedup, timings
from pipeline.profiling.timing.rounds import time_side_by_side
from pipeline.profiling.timing.settings import Budget, Launch
from pipeline.profiling.timing.timers import Subject, Timer


class QueueingDevice:
    """Like a GPU: a call returns at once, and the time passes when someone waits for it."""

    def __init__(self):
        self.now, self.queued, self.log = 0.0, 0.0, []

    def subject(self, name, *seconds, first=None):
        paces = itertools.cycle(seconds)

        def call():
            self.queued += first if first and name not in self.log else next(paces)
            self.log.append(name)

        return Subject([call], Timer(self.synchronize, lambda: self.now))

    def synchronize(self):
        self.now, self.queued = self.now + self.queued, 0.0

    def time(self, subjects, warmup=0, runs=20, max_seconds=None):
        return time_side_by_side(subjects, Budget(warmup, runs, max_seconds), Launch(1))


def timing_of(rounds, **facts):
    return timings({"m": rounds}, {"m": {"device": "cpu", "threads": 1, **facts}})["m"]


def test_queued_work_is_waited_for_and_the_first_call_and_warm_up_are_left_out():
    device = QueueingDevice()

    found = device.time({"a": device.subject("a", 2.0, first=500.0)}, warmup=3, runs=25)["a"]

    assert (found.first_call_ms, found.samples_ms) == (500_000, [2000] * 25)
    assert len(device.log) == 1 + 3 + 25


@pytest.mark.parametrize(("seconds", "calls"), [(1 / 1024, 5), (1 / 32, 3), (1.0, 1)])
def test_slow_calls_warm_up_sooner(seconds, calls):
    device = QueueingDevice()

    device.time({"a": device.subject("a", seconds)}, warmup=None, runs=1)

    assert len(device.log) == 1 + calls + 1


def test_models_take_turns_and_the_order_alternates():
    device = QueueingDevice()

    device.time({name: device.subject(name, 1.0) for name in "ab"}, runs=4)

    assert "".join(device.log) == "ab" + "abbaabba"


def test_a_long_turn_begins_with_a_call_that_is_not_kept():
    device = QueueingDevice()

    found = device.time({name: device.subject(name, 1.0) for name in "ab"}, warmup=1, runs=60)

    assert [len(own) for own in found["a"].rounds_ms] == [3] * 20
    assert "".join(device.log).startswith("ab" + "ab" + "aaaa" + "bbbb" + "bbbb" + "aaaa")


@pytest.mark.parametrize(
    ("runs", "max_seconds", "rounds"),
    [(1000, 60, [3] * 20), (None, 60, [3] * 20), (1000, 5, [1] * 6), (40, None, [2] * 20)],
)
def test_timing_ends_at_the_runs_or_the_time_budget(runs, max_seconds, rounds):
    device = QueueingDevice()

    found = device.time({"a": device.subject("a", 1.0)}, 1, runs, max_seconds)

    assert [len(own) for own in found["a"].rounds_ms] == rounds


@pytest.mark.parametrize(
    ("seconds", "rounds"),
    [((0.5, 0.51, 0.49), 6), ((1.0, 1.001), 6), ((0.3, 0.5, 0.7), 10), ((0.95, 1.0, 1.05), 10)],
    ids=["clearly faster", "clearly the same", "faster by how much", "a close call"],
)
def test_slow_models_get_more_rounds_only_while_those_would_tell_more(seconds, rounds):
    device = QueueingDevice()
    subjects = {"a": device.subject("a", 1.0), "b": device.subject("b", *seconds)}

    assert len(device.time(subjects, 1, 1000, 2)["b"].rounds_ms) == rounds


@pytest.mark.parametrize("spread", [0.01, 0.04, 0.15])
@pytest.mark.parametrize("true", [1.0, 1.5])
@pytest.mark.slow
def test_an_interval_that_ends_early_still_holds_the_truth_19_times_in_20(spread, true):
    random, misses = np.random.default_rng(0), 0
    for _ in range(300):
        pair = random.lognormal(0, spread, (2, 10, 1)) * np.array([true, 1])[:, None, None]
        count = next((n for n in range(6, 10) if is_settled(pair[:, :n])), 10)
        found = speedup(*pair[:, :count])
        misses += not found["speedup_low"] <= true <= found["speedup_high"]

    assert misses <= 15 + 2 * 3.8  # the mean and two deviations of 300 draws at 5%


def test_a_slow_simulation_stops_after_three_rounds_and_is_paired_with_those():
    device = QueueingDevice()
    subjects = {
        "a": device.subject("a", 1.0),
        "b": replace(device.subject("b", 2.0), is_rough=True),
    }

    found = device.time(subjects, 1, 1000, 2)

    assert (found["a"].runs, found["b"].runs, found["b"].speedup) == (6, 3, 0.5)


def test_a_slow_first_call_cuts_no_runs():
    device = QueueingDevice()

    found = device.time({"a": device.subject("a", 1 / 1024, first=60.0)}, 0, 40, 2)

    assert found["a"].runs == 40


def test_figures_of_known_samples():
    found = timing_of([[value / 1000 for value in range(1, 102)]])  # 1 to 101 ms

    expected = {"runs": 101, "median_ms": 51, "mean_ms": 51, "min_ms": 1}
    expected |= {"p90_ms": 91, "p99_ms": 100, "iqr_ms": 50}
    assert {name: getattr(found, name) for name in expected} == pytest.approx(expected)


def test_the_speedup_interval_comes_from_the_spread_between_rounds():
    # The rounds' ratios are 1, 2 and 4: their logs have a deviation of ln 2, and t(2) is 4.303.
    found = speedup([[1.0], [2.0], [4.0]], [[1.0], [1.0], [1.0]])

    factor = math.exp(math.hypot(math.log(2) * 4.303 / math.sqrt(3), 0.03))
    assert (found["speedup"], found["speedup_low"], found["speedup_high"]) == pytest.approx(
        (2, 2 / factor, 2 * factor), 1e-3
    )
    assert speedup([[2.0]], [[1.0]]) == {"speedup": 2}


def test_one_disturbed_round_does_not_hide_a_speedup():
    found = speedup([[2.0]] * 10, [[1.0]] * 9 + [[50.0]])

    assert (found["speedup_low"], found["speedup_high"]) == pytest.approx(
        (2 / math.exp(0.03), 2 * math.exp(0.03))
    )
    assert found["verdict"] == "faster"


def test_a_change_of_the_machine_s_pace_is_no_speedup():
    # It halves its speed in the middle of a round, so the two medians fall on either side.
    found = speedup([[1.0]] * 11 + [[2.0]] * 10, [[1.0]] * 10 + [[2.0]] * 11)

    assert (found["speedup"], found["verdict"]) == (0.5, "same")
    assert found["speedup_low"] <= 0.5 < 1 < found["speedup_high"]


def test_equal_models_under_heavy_noise_rarely_leave_the_interval():
    random = np.random.default_rng(0)

    def rounds(pace):  # each round has a level of its own, and some calls are held up
        return pace * random.lognormal(0, 0.15, (20, 1)) * (1 + random.pareto(3, (20, 10)))

    paces = random.lognormal(0, 0.3, (1000, 20, 1))
    found = [speedup(rounds(pace), rounds(pace)) for pace in paces]

    assert sum(not each["speedup_low"] <= 1 <= each["speedup_high"] for each in found) <= 1000 / 20


@pytest.mark.parametrize(
    ("samples", "batch_size", "expected"),
    [
        (8, 2, [[0, 1], [2, 3], [4, 5]]),
        (3, 3, [[0, 1, 2], [1, 2, 0], [2, 0, 1]]),
        (2, 3, [[0, 1, 0], [1, 0, 1], [0, 1, 0]]),
    ],
)
def test_the_pool_holds_different_batches(samples, batch_size, expected):
    data = pipeline.load_data(torch.arange(float(samples))[:, None])

    pool = input_pool(data, batch_size, 3)

    assert [batch.inputs[0].flatten().tolist() for batch in pool] == expected


def test_the_pool_keeps_to_the_first_batch_s_length():
    data = pipeline.load_data([torch.full((1, n), float(i)) for i, n in enumerate([5, 9, 5, 9])])

    pool = input_pool(data, 1, 2)

    assert [batch.inputs[0].tolist() for batch in pool] == [[[0.0] * 5], [[2.0] * 5]]


@pytest.mark.parametrize(
    ("others", "threads", "contended"),
    [(None, 4, False), (0.2, 4, False), (1.0, 4, True), (3.0, 1, False)],
)
def test_other_programs_only_matter_when_they_take_a_needed_core(
    others, threads, contended, monkeypatch
):
    monkeypatch.setattr(psutil, "cpu_count", lambda: 4)

    assert bool(timing_of([[1.0]], other_cores=others, threads=threads).noise) == contended


@pytest.mark.parametrize(
    ("seconds", "waited_ns", "noise"),
    [
        (2.0, 1_500_000_000, True),
        (2.0, 100_000_000, False),
        (0.01, 5_000_000, False),  # one time slice given away, which a median does not show
        (2.0, None, False),  # no such file
    ],
)
def test_steady_times_are_noisy_if_the_thread_kept_waiting_for_a_core(
    seconds, waited_ns, noise, monkeypatch, tmp_path
):
    statistics, clock = tmp_path / "schedstat", iter([10.0, 10.0 + seconds])
    monkeypatch.setattr(timing, "_SCHEDULER_STATISTICS", statistics)
    monkeypatch.setattr(
        timing, "time", SimpleNamespace(perf_counter=clock.__next__, process_time=float)
    )
    statistics.write_text("900 7000 3\n")
    before = timing.load_counters()
    if waited_ns is None:
        statistics.unlink()
    else:
        statistics.write_text(f"5000 {7000 + waited_ns} 40\n")

    load = timing.load_since(before) | {"other_cores": 0.0}

    assert bool(timing_of([[0.008] * 5] * 4, **load).noise) == noise


def test_each_runtime_has_its_own_reference_and_all_share_the_first():
    seconds = {"a": 8.0, "a8": 4.0, "b": 6.0, "b8": 1.0}
    rounds = {name: [[it]] * 10 for name, it in seconds.items()}
    facts = {name: {"device": "cpu", "threads": 1, "runtime": name[0]} for name in rounds}

    found = timings(rounds, facts).values()

    assert [(it.reference, it.speedup) for it in found] == [
        (None,) * 2,
        ("a", 2),
        (None,) * 2,
        ("b", 6),
    ]
    assert [it.common_speedup for it in found] == [None, 2, 8 / 6, 8]
    *_, last = found
    assert (last.common_reference, last.common_speedup_low) == (
        "a",
        pytest.approx(8 / 1.03045, 1e-4),
    )


@pytest.mark.parametrize(("other", "threads", "pauses"), [("b", 2, 8), ("b", 1, 0), ("a", 2, 0)])
def test_a_turn_waits_for_another_runtimes_threads(other, threads, pauses, monkeypatch):
    slept = []
    monkeypatch.setattr("time.sleep", slept.append)
    monkeypatch.setattr("time.process_time", lambda: 0.0)
    runtimes = {"first": "a", "second": other}
    subjects = {name: Subject([list], facts={"runtime": it}) for name, it in runtimes.items()}

    time_side_by_side(subjects, Budget(0, 4, None), Launch(threads))

    assert len(slept) == pauses  # before each of two turns in four rounds
