"""What macOS lacks or denies, injected. `test_wheel` has a whole run without /proc."""

import ctypes
import platform
import re
import signal
import subprocess
import sys
import threading
from types import SimpleNamespace

import psutil
import pytest
import torch

from pipeline.cli import watchdog_process
from pipeline.core.processes.system import stop_families
from pipeline.models.layer_graph import Kind
from pipeline.models.patterns import fold_batch_norm
from pipeline.profiling import CpuMemoryProfiler
from pipeline.profiling.memory.heap import large_blocks_from_the_system
from tests.helpers import row


def denied(*arguments):
    raise psutil.AccessDenied


def profiled_child(monkeypatch, memory_info):
    child = SimpleNamespace(pid=-1, memory_full_info=denied, memory_info=memory_info)
    monkeypatch.setattr(psutil.Process, "children", lambda *_, **__: [child])
    profiler = CpuMemoryProfiler(children=True)
    with profiler.profile("fetch"):
        pass
    return profiler.result()


def test_a_child_whose_pages_are_hidden_counts_with_its_resident_set(monkeypatch):
    result = profiled_child(monkeypatch, lambda: SimpleNamespace(rss=123))

    assert row(result, "actions")["children_peak_bytes"] == 123
    assert re.search("pages.*share", result.summary["method"])


def test_a_child_that_shows_nothing_is_not_zero_bytes(monkeypatch):
    found = row(profiled_child(monkeypatch, denied), "actions")

    assert found["children_peak_bytes"] is None and "does not allow" in found["reason"]


def test_the_measuring_process_ends_though_its_own_child_may_not_be_killed(monkeypatch):
    stubborn = SimpleNamespace(kill=denied, is_running=denied)
    monkeypatch.setattr(psutil.Process, "children", lambda *_, **__: [stubborn])

    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as child:
        stop_families([child.pid], 0)

        assert child.wait() == -signal.SIGKILL


def test_the_watchdog_insists_where_there_is_no_sigkill(monkeypatch):
    sent = []
    monkeypatch.delattr(signal, "SIGKILL")
    monkeypatch.setattr(watchdog_process.os, "kill", lambda pid, number: sent.append(number))

    watchdog_process._insist(0, signal.SIGINT, 0, threading.Event())

    assert sent == [signal.SIGINT, signal.SIGTERM]


def test_no_other_c_library_is_taken_for_glibc(monkeypatch):
    loaded = []
    monkeypatch.setattr(platform, "libc_ver", lambda: ("", ""))
    monkeypatch.setattr(ctypes, "CDLL", loaded.append)

    with large_blocks_from_the_system():
        assert loaded == []


class OnMps(torch.Tensor):
    """Refuses float64, as MPS does, until it is moved to the CPU."""

    def cpu(self):
        return self.as_subclass(torch.Tensor)

    def double(self):
        raise TypeError("Cannot convert a MPS Tensor to float64 dtype")


def test_a_batch_norm_is_folded_on_a_device_without_float64():
    def on_mps(value):
        return torch.tensor(value).as_subclass(OnMps)

    norm = {"mean": on_mps([1.0]), "var": on_mps([4.0]), "weight": on_mps([6.0])}

    weight, bias, _ = fold_batch_norm(Kind.LINEAR, on_mps([[2.0]]), on_mps([5.0]), norm, eps=0.0)

    assert (weight.item(), bias.item()) == pytest.approx((2 * 6 / 2, (5 - 1) * 6 / 2))
