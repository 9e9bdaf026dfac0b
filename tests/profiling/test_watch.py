import mmap
import threading

import pytest
import torch

from pipeline.profiling.memory import gauges
from pipeline.profiling.memory.gauges import (
    Gauge,
    Mark,
    Watch,
    gauge_of,
    method_of,
    resetting_peaks,
)
from pipeline.runtimes.torch.memory import FromGauge

MB = 1_000_000


class Device:
    def __init__(self):
        self.level = self.highest = 0
        self.gauge = Gauge("fake", lambda: self.level, Mark(lambda: self.highest, self.reset))

    def reset(self):
        self.highest = self.level

    def go(self, *levels):
        self.level, self.highest = levels[-1], max(self.highest, *levels)


@resetting_peaks()
def test_an_inner_watch_hides_no_spike_from_an_outer_one():
    device = Device()
    device.go(900, 10)
    with Watch(device.gauge) as outer:
        device.go(500, 20)
        with Watch(device.gauge) as inner:
            device.go(70, 30)
    assert (outer.start_bytes, outer.peak_bytes, outer.end_bytes) == (10, 500, 30)
    assert (inner.start_bytes, inner.peak_bytes, inner.rise_bytes) == (20, 70, 50)


@resetting_peaks()
def test_watches_may_overlap_and_keep_to_their_own_device():
    one, other = Device(), Device()
    first, apart = Watch(one.gauge).start(), Watch(other.gauge).start()
    one.go(40, 0)
    second = Watch(one.gauge).start()
    first.stop()
    one.go(60, 0)
    second.stop()
    apart.stop()
    assert (first.peak_bytes, second.peak_bytes, apart.peak_bytes) == (40, 60, 0)


def test_by_default_the_mark_is_read_and_never_reset():
    device = Device()
    device.go(900, 10)
    with Watch(device.gauge) as lower:
        device.go(500, 20)
    assert (device.highest, lower.peak_bytes, lower.is_sampled) == (900, 20, True)
    with Watch(device.gauge) as higher:
        device.go(950, 30)
    assert (device.highest, higher.peak_bytes, higher.is_sampled) == (950, 950, False)


def test_a_gauge_without_a_mark_is_sampled_and_says_so():
    levels, seen = [5, 80], threading.Event()

    def in_use():
        if not levels:
            seen.set()
        return levels.pop(0) if levels else 7

    with Watch(Gauge("fake", in_use, None)) as watch:
        assert seen.wait(30)
    assert (watch.rise_bytes, watch.end_bytes, method_of(watch.gauge)) == (75, 7, "fake, sampled")


@pytest.mark.skipif(gauge_of("cpu").mark is None, reason="needs Linux's high-water mark")
@resetting_peaks()
def test_the_resident_set_shows_a_spike_that_is_over():
    with Watch(gauge_of("cpu")) as watch, mmap.mmap(-1, 40 * MB) as pages:
        for start in range(0, len(pages), mmap.PAGESIZE):
            pages[start] = 1
    assert watch.rise_bytes == pytest.approx(40 * MB, rel=0.1)
    assert watch.end_bytes - watch.start_bytes < 4 * MB


@resetting_peaks()
def test_a_system_without_the_mark_falls_back_on_sampling(monkeypatch, tmp_path):
    monkeypatch.setattr(gauges, "_CLEAR_REFS", tmp_path / "absent" / "clear_refs")
    gauge = gauges._resident()
    assert method_of(gauge) == "resident set, sampled"
    assert gauge.in_use() == pytest.approx(gauge_of("cpu").in_use(), rel=0.05)


@resetting_peaks()
def test_mps_is_sampled_where_torch_keeps_no_statistics(monkeypatch):
    def refuse():
        raise RuntimeError("Allocator for mps is not a DeviceAllocator")

    monkeypatch.setattr(torch.accelerator, "max_memory_allocated", refuse)
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: 123)
    gauge = gauges._mps()
    assert (method_of(gauge), gauge.in_use()) == ("MPS allocator, sampled", 123)


@pytest.mark.parametrize(("has_mark", "inside"), [(True, (70, 45)), (False, (None, None))])
@resetting_peaks()
def test_layers_on_a_gpu_count_from_the_start_of_the_run(has_mark, inside):
    device = Device()
    device.go(1000)  # the weights
    meter = FromGauge(device.gauge if has_mark else Gauge("fake", device.gauge.in_use, None))

    def call():
        with meter.range("first"):
            device.go(1070, 1040)
        device.go(1030)  # a release between layers
        with meter.range("second"):
            device.go(1045)

    assert meter.run(call) == {"first": (40, inside[0]), "second": (45, inside[1])}
