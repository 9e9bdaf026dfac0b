"""Timing logic, on a clock and a device that the tests control."""

import math

import pytest

from pipeline.profiling import load
from pipeline.profiling.timing import Schedule, Timed, figures, speedup, time_interleaved


class QueueingDevice:
    """Like a GPU: a call returns at once, and the time passes when someone waits for it."""

    def __init__(self):
        self.now, self.queued, self.log = 0.0, 0.0, []

    def subject(self, name, seconds, first=None):
        def call():
            self.queued += first if first and name not in self.log else seconds
            self.log.append(name)

        return Timed(call, self.synchronize)

    def synchronize(self):
        self.now, self.queued = self.now + self.queued, 0.0

    def time(self, subjects, **schedule):
        schedule = Schedule(**{"warmup": 0, "runs": 20, "max_seconds": math.inf, **schedule})
        return time_interleaved(subjects, schedule, clock=lambda: self.now)


def test_queued_work_is_waited_for_and_warm_up_is_left_out():
    device = QueueingDevice()

    samples = device.time({"a": device.subject("a", 2.0, first=500.0)}, warmup=3, runs=25)

    assert [seconds for own in samples["a"] for seconds in own] == [2.0] * 25
    assert len(device.log) == 28


def test_models_take_turns_and_the_order_alternates():
    device = QueueingDevice()

    device.time({name: device.subject(name, 1.0) for name in "ab"}, runs=4)

    assert "".join(device.log) == "abbaabba"


def test_a_slow_model_stops_at_its_time_budget():
    device = QueueingDevice()

    samples = device.time({"a": device.subject("a", 1.0)}, runs=1000, max_seconds=30)

    assert [len(own) for own in samples["a"]] == [3] * 10


def test_figures_of_known_samples():
    milliseconds = list(range(1, 102))  # 1 to 101

    found = figures([[value / 1000 for value in milliseconds]], batch_size=4)

    assert found == pytest.approx(
        {
            "runs": 101,
            "median_ms": 51,
            "mean_ms": 51,
            "p90_ms": 91,
            "p99_ms": 100,
            "iqr_ms": 50,
            "sample_ms": 12.75,
            "fps": 4000 / 51,
        }
    )


def test_the_speedup_interval_comes_from_the_spread_between_rounds():
    # The rounds' ratios are 1, 2 and 4: their logs have a deviation of ln 2, and t(2) is 4.303.
    ratio, low, high = speedup([[1.0], [2.0], [4.0]], [[1.0], [1.0], [1.0]])

    factor = 2 ** (4.303 / math.sqrt(3))
    assert (ratio, low, high) == pytest.approx((2, 2 / factor, 2 * factor), rel=1e-3)
    assert speedup([[2.0]], [[1.0]]) == (2, None, None)


@pytest.mark.parametrize(
    ("others", "threads", "contended"),
    [(None, 4, False), (0.2, 4, False), (1.0, 4, True), (3.0, 1, False)],
)
def test_other_programs_only_matter_when_they_take_a_needed_core(
    others, threads, contended, monkeypatch
):
    monkeypatch.setattr(load.psutil, "cpu_count", lambda: 4)

    assert load.is_contended(others, threads) == contended
