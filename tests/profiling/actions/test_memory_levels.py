import mmap
import pickle
import subprocess
import sys

import pytest
import torch

from pipeline import InputError
from pipeline.profiling import CpuMemoryProfiler, GpuMemoryProfiler
from pipeline.profiling.actions import gpu_memory
from pipeline.profiling.memory.gauges import Gauge, Mark, gauge_of
from tests.helpers import row

MIB = 2**20
linux = pytest.mark.skipif(sys.platform != "linux", reason="the exact peak is Linux's")


def resident(mebibytes):
    """Straight from the system, since malloc could hand out pages that are resident already."""
    block = mmap.mmap(-1, mebibytes * MIB)
    block[:: mmap.PAGESIZE] = b"x" * (mebibytes * MIB // mmap.PAGESIZE)
    return block


def figures(profiler, action, *columns):
    found = row(profiler.result(), "actions", action=action)
    return [found[f"{column}_bytes"] for column in columns]


@linux
def test_cpu_peak_and_growth_under_nesting():
    profiler, kept = CpuMemoryProfiler(reset_peaks=True), []
    with profiler.profile("outer"):
        resident(90).close()
        for _ in range(2):
            with profiler.profile("inner"):
                resident(40).close()
                kept.append(resident(10))

    for action, expected in {"outer": [90, 20], "inner": [40, 20]}.items():
        found = figures(profiler, action, "rise", "growth")
        assert [size / MIB for size in found] == pytest.approx(expected, abs=4)


@linux
def test_childrens_private_memory():
    profiler = CpuMemoryProfiler(children=True)
    with profiler.profile("before"):
        pass
    code = "block = b'x' * 2**26; print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as child:
        with profiler.profile("fetch"):
            child.stdout.readline()
        child.communicate(b"\n")

    (before,), (during,) = (figures(profiler, it, "children_peak") for it in ("before", "fetch"))
    assert 60 < (during - (before or 0)) / MIB < 64 + 20  # with the interpreter's own


def test_no_children_is_not_zero_bytes(monkeypatch):
    monkeypatch.setattr("psutil.Process.children", lambda *_, **__: [])
    profiler = CpuMemoryProfiler(children=True)
    with profiler.profile("fetch"):
        pass

    found = row(profiler.result(), "actions")
    assert found["children_peak_bytes"] is None and "no child" in found["reason"]


class Allocator:
    """Reserves what it needs and keeps it. As on CUDA, one reset serves both marks."""

    def __init__(self):
        self.used = self.reserved = self.most_used = self.most_reserved = 0
        self.recording = False

    def take(self, size):
        self.used += size
        self.reserved = max(self.reserved, self.used)
        self.most_used = max(self.most_used, self.used)
        self.most_reserved = max(self.most_reserved, self.reserved)

    def spike(self, size):
        self.take(size)
        self.take(-size)

    def reset(self):
        self.most_used, self.most_reserved = self.used, self.reserved


@pytest.fixture
def gpu(monkeypatch):
    it = Allocator()
    used = Gauge("fake", lambda: it.used, Mark(lambda: it.most_used, it.reset))
    reserved = Gauge("fake", lambda: it.reserved, Mark(lambda: it.most_reserved, it.reset))
    monkeypatch.setattr(gpu_memory, "_find_gpu", lambda name: ("cuda:0", None))
    monkeypatch.setattr(gpu_memory, "gauge_of", lambda device: used)
    monkeypatch.setattr(gpu_memory, "reserved_gauge_of", lambda device: reserved)
    monkeypatch.setattr(torch._C, "_cuda_isHistoryEnabled", lambda: it.recording, raising=False)
    monkeypatch.setattr(torch.cuda.memory, "_snapshot", lambda **_: it.used)
    monkeypatch.setattr(
        torch.cuda.memory,
        "_record_memory_history",
        lambda enabled, **_: setattr(it, "recording", bool(enabled)),
    )
    return it


def test_gpu_peaks_survive_the_reset_of_a_nested_action(gpu):
    profiler = GpuMemoryProfiler(reset_peaks=True)
    gpu.take(5)
    with profiler.profile("outer"):
        gpu.spike(100)
        gpu.reserved = gpu.used  # the cache is emptied
        with profiler.profile("inner"):
            gpu.spike(30)
            gpu.take(7)

    columns = "peak", "rise", "growth", "end", "reserved_peak", "reserved_growth"
    assert figures(profiler, "outer", *columns) == [105, 100, 7, 12, 105, 30]
    assert figures(profiler, "inner", *columns) == [35, 30, 7, 12, 35, 30]


def test_the_users_own_gpu_peak_is_left_alone_and_a_sampled_peak_says_so(gpu):
    profiler = GpuMemoryProfiler()
    gpu.spike(100)
    with profiler.profile("lower"):
        gpu.take(7)
    assert (gpu.most_used, gpu.most_reserved) == (100, 100)
    for _ in range(2):
        with profiler.profile("higher"):
            gpu.spike(200)

    rows = profiler.result().tables["actions"]
    assert [(it["peak_bytes"], it["sampled"]) for it in rows] == [(207, False), (7, True)]


@linux
def test_the_users_own_resident_peak_is_left_alone():
    import resource

    resident(120).close()
    before = gauge_of("cpu").mark.read(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    profiler = CpuMemoryProfiler()
    with profiler.profile("step"):
        kept = resident(20)

    after = gauge_of("cpu").mark.read(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    assert after == pytest.approx(before, abs=4 * MIB)
    assert figures(profiler, "step", "rise") == [pytest.approx(len(kept), abs=4 * MIB)]


def test_a_generator_is_not_charged_for_its_consumer(gpu):
    profiler = GpuMemoryProfiler()

    @profiler.profile
    def produce():
        for _ in range(2):
            gpu.take(10)
            yield
        gpu.take(-20)

    for _ in produce():
        gpu.take(1000)

    assert figures(profiler, "produce", "rise", "growth") == [20, 0]


def test_snapshots_of_the_highest_call_of_every_few_steps_and_of_running_out(gpu, tmp_path):
    options = {"snapshots": ["step"], "snapshot_every": 3, "step_on": "step", "worker": 1}
    with GpuMemoryProfiler(tmp_path, "fit", **options) as profiler:
        for change in (10, 40, -20):
            with profiler.profile("step"), profiler.profile("other"):
                gpu.take(change)
        assert gpu.recording
        with pytest.raises(torch.OutOfMemoryError), profiler.profile("other"):
            gpu.take(1)
            raise torch.OutOfMemoryError

    assert not gpu.recording
    assert {file.name: pickle.loads(file.read_bytes()) for file in tmp_path.glob("*.pickle")} == {
        "fit-rank1-step.pickle": 50,
        "fit-rank1-step3.pickle": 30,
        "fit-rank1-other-out_of_memory.pickle": 31,
    }


def test_the_users_own_history_goes_on(gpu, tmp_path):
    gpu.recording = True
    with GpuMemoryProfiler(tmp_path, snapshots=True) as profiler, profiler.profile("step"):
        pass

    assert gpu.recording


def test_snapshots_need_a_folder():
    with pytest.raises(InputError, match="give a `dirpath`"):
        GpuMemoryProfiler(snapshots=True)


@pytest.mark.parametrize(("device", "reason"), [("cuda:99", "not available"), ("cpu", "not a GPU")])
def test_without_a_gpu_the_figures_are_null(tmp_path, device, reason):
    profiler = GpuMemoryProfiler(tmp_path, device=device, snapshots=True, snapshot_every=1)
    with profiler, profiler.profile("step"):
        profiler.step()

    found = row(profiler.result(), "actions")
    assert {value for key, value in found.items() if key.endswith("_bytes")} == {None}
    assert reason in found["reason"] and not list(tmp_path.glob("*.pickle"))


@pytest.mark.cuda
def test_cuda_peaks_and_a_snapshot_that_torchs_viewer_reads(tmp_path):
    from torch.cuda._memory_viz import trace_plot

    def tensor(mebibytes):
        return torch.empty(mebibytes * MIB, dtype=torch.uint8, device="cuda")

    torch.cuda.empty_cache()
    profiler = GpuMemoryProfiler(tmp_path, snapshots=["inner"], reset_peaks=True)
    with profiler, profiler.profile("outer"):
        tensor(512)
        torch.cuda.empty_cache()
        with profiler.profile("inner"):
            kept = tensor(16)
            tensor(64)

    assert figures(profiler, "outer", "rise", "growth") == [512 * MIB, kept.numel()]
    assert figures(profiler, "inner", "rise", "growth") == [80 * MIB, kept.numel()]
    (outer,), (inner,) = (figures(profiler, it, "reserved_peak") for it in ("outer", "inner"))
    assert outer - inner >= (512 - 80) * MIB
    snapshot = pickle.loads((tmp_path / "gpu_memory-inner.pickle").read_bytes())
    events = [it for it in snapshot["device_traces"][0] if it["action"] == "alloc"]
    assert [it["size"] // MIB for it in events[-3:]] == [512, 16, 64]
    assert events[-1]["frames"][0]["name"] == "tensor" and "<html" in trace_plot(snapshot)
    assert not torch._C._cuda_isHistoryEnabled()


@pytest.mark.cuda
def test_running_out_of_cuda_memory_leaves_a_snapshot(tmp_path):
    profiler = GpuMemoryProfiler(tmp_path, snapshots=True)
    with pytest.raises(torch.OutOfMemoryError), profiler, profiler.profile("step"):
        torch.empty(2**40, dtype=torch.uint8, device="cuda")

    snapshot = pickle.loads((tmp_path / "gpu_memory-step-out_of_memory.pickle").read_bytes())
    assert [it["size"] for it in snapshot["device_traces"][0] if it["action"] == "oom"] == [2**40]
