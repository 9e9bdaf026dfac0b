import ctypes

import numpy as np
import pytest
import torch
from torch import nn

import pipeline
from pipeline.profiling import TorchProfiler, peak_memory
from pipeline.profiling.memory import peak as peaks
from pipeline.profiling.memory.gauges import Gauge, gauge_of
from pipeline.runtimes.torch.memory import bytes_of

MB = 1_000_000
needs_mark = pytest.mark.skipif(gauge_of("cpu").mark is None, reason="needs Linux's mark")


def spike(x, *, copies):
    return x.repeat(copies).max()


def test_a_temporary_counts_and_the_arguments_do_not():
    found = peak_memory(spike, (torch.ones(MB),), {"copies": 5})
    assert found.peak_bytes == pytest.approx(20 * MB, abs=64)
    assert (found.device, found.method, found.reason) == ("cpu", "torch allocator", None)


def test_a_tiny_call_is_not_zero():
    found = peak_memory(torch.ones, (10,))
    assert (found.peak_bytes, found.resident_bytes) == (40, None)


def test_what_is_freed_in_between_is_not_added_up():
    def steps():
        for _ in range(20):
            torch.ones(MB)

    assert peak_memory(steps).peak_bytes == 4 * MB


def test_freeing_an_earlier_result_does_not_hide_a_new_one():
    kept = [torch.ones(1000)]

    def replace():
        kept.clear()
        kept.append(torch.ones(1000))

    assert [peak_memory(replace, warmup=0).peak_bytes for _ in range(2)] == [4000, 4000]


@needs_mark
def test_memory_from_outside_torch_is_seen_whatever_the_heap_holds():
    def outside():
        return float(np.ones(2 * MB).sum())  # 16 MB, gone at the end

    first = peak_memory(outside, reset_peaks=True)
    blocks = [np.ones(MB) for _ in range(20)]
    del blocks[::2], blocks[1:7]  # holes, with their pages still resident
    for found in (first, peak_memory(outside, reset_peaks=True)):
        assert found.peak_bytes == pytest.approx(16 * MB, rel=0.08)
        assert found.method == "resident set"


@needs_mark
def test_wandering_through_the_heap_is_not_taken_for_need():
    libc = ctypes.CDLL(None)
    libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    peak_memory(int)  # from here on, blocks of these sizes come from the heap
    sizes = range(4 * MB, 14 * MB, MB)
    blocks = [(libc.malloc(size + 4096), libc.malloc(200_000)) for size in sizes]
    for hole, _ in blocks:
        libc.free(hole)

    def one_at_a_time():
        for size in sizes:
            torch.ones(size, dtype=torch.uint8)

    found = peak_memory(one_at_a_time, reset_peaks=True)
    for _, wall in blocks:
        libc.free(wall)
    assert found.peak_bytes == 13 * MB
    assert found.resident_bytes == pytest.approx(13 * MB, rel=0.1)


@needs_mark
def test_the_users_own_peak_is_left_alone():
    np.ones(20 * MB)
    before = gauge_of("cpu").mark.read()
    found = peak_memory(np.ones, (2 * MB,))
    assert gauge_of("cpu").mark.read() >= before - MB
    assert found.peak_bytes == pytest.approx(16 * MB, rel=0.08)
    assert found.method == "resident set, sampled"


def test_what_no_meter_sees_is_null_with_the_reason():
    found = peak_memory(sum, ([1, 2],))
    assert (found.peak_bytes, found.method) == (None, None)
    assert "no allocation on cpu" in found.reason


def test_warm_up_leaves_out_what_is_set_up_once():
    def make_call():
        cache = []
        return lambda: cache.append(None if cache else torch.ones(5 * MB)) or torch.ones(10)

    assert peak_memory(make_call()).peak_bytes == 40
    assert peak_memory(make_call(), warmup=0).peak_bytes == pytest.approx(20 * MB, rel=0.08)


@needs_mark
def test_under_another_profiler_the_resident_set_stands_in():
    with torch.profiler.profile() as other:
        large, small = peak_memory(torch.ones, (5 * MB,)), peak_memory(torch.ones, (10,))
    assert large.peak_bytes == pytest.approx(20 * MB, rel=0.08)
    assert small.peak_bytes is None
    assert "cannot be read" in small.reason
    assert any(event.name == "aten::ones" for event in other.events())


def test_a_profiler_that_is_still_warming_up_is_left_alone():
    with TorchProfiler(schedule={"warmup": 1}) as profiler:
        assert peak_memory(torch.ones, (10,)).peak_bytes is None
        profiler.step()
        torch.ones(10)
        profiler.step()
    assert profiler.result().summary["steps"] == 1


def test_a_failing_call_raises_and_leaves_the_meters_usable():
    calls = iter([1, 1, 0])
    with pytest.raises(ZeroDivisionError):
        peak_memory(lambda: 1 / next(calls))
    assert peak_memory(torch.ones, (10,)).peak_bytes == 40


@pytest.mark.parametrize(
    ("arguments", "options", "words"),
    [
        ((3,), {}, "needs a function"),
        ((abs, torch.ones(2)), {}, r"\(x,\)"),
        ((abs,), {"warmup": -1}, "warmup"),
        ((abs,), {"device": "tpu"}, "unknown device"),
    ],
)
def test_bad_input_is_refused(arguments, options, words):
    with pytest.raises(pipeline.InputError, match=words):
        peak_memory(*arguments, **options)


def test_an_absent_device_gives_no_figure():
    with pytest.raises(pipeline.DeviceAbsentError):
        peak_memory(torch.ones, (10,), device="cuda:99")


def test_an_injected_mps_without_statistics_is_labelled_as_sampled(monkeypatch):
    held = []
    gauge = Gauge("MPS allocator", lambda: 1000 + sum(held), None)
    monkeypatch.setattr(peaks, "gauge_of", lambda device: gauge)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "synchronize", lambda: None)
    found = peak_memory(held.append, (512,), device="mps")
    assert (found.device, found.peak_bytes, found.method) == ("mps", 512, "MPS allocator, sampled")
    assert peak_memory(torch.ones, (10,), device="mps").peak_bytes is None  # that is on the CPU


def test_bytes_count_once_and_as_stored():
    whole = torch.ones(100)
    assert bytes_of([whole, whole.view(10, 10), whole[:5]]) == 400
    assert bytes_of(whole[:5]) == 20
    assert bytes_of(torch.ones(3).expand(1000, 3)) == 12
    assert bytes_of(torch.eye(100).to_sparse()) == 100 * (4 + 2 * 8)
    assert bytes_of({"module": nn.Linear(9, 9), "none": None}) == 0


@pytest.mark.cuda
def test_a_temporary_on_cuda():
    x = torch.ones(2**20, device="cuda")
    torch.ones(2**26, device="cuda")  # an earlier and higher peak
    torch.cuda.empty_cache()
    found = peak_memory(spike, (x,), {"copies": 8}, device="cuda", reset_peaks=True)
    assert found.peak_bytes == pytest.approx(2**25, abs=2**16)
    assert (found.device, found.method) == ("cuda", "CUDA allocator")
