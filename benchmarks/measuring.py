"""Runs one job of a benchmark in a process of its own, which gives it its own peak of memory."""

from __future__ import annotations

import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil


class Cost(NamedTuple):
    cpu: float
    wall: float
    peak_bytes: float


def report_cost(work: Callable[[], object]) -> None:
    """The job's last act. The peak is the whole process's, with its imports and its models."""
    cpu, wall = time.process_time(), time.perf_counter()
    work()
    cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
    print(json.dumps(Cost(cpu, wall, peak_bytes())))


def peak_bytes() -> int:
    """On Linux, `ru_maxrss` starts at that of the parent."""
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def cost_of(*command: object) -> Cost:
    """On one thread, since a waiting thread spins and would count as CPU time."""
    settings = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "ORT_DISABLE_TELEMETRY": "1"}
    done = subprocess.run(
        list(map(str, command)), env=os.environ | settings, capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stderr}")
    return Cost(*json.loads(done.stdout.splitlines()[-1]))


def peaks(command: list[str]) -> tuple[int, int]:
    """Resident and anonymous bytes, of the process and its children together."""
    most = np.zeros(2, np.int64)
    with psutil.Popen(command) as process:
        while process.poll() is None:
            try:
                held = [it.memory_info() for it in (process, *process.children(recursive=True))]
            except psutil.NoSuchProcess:
                continue
            most = np.maximum(most, np.sum([(it.rss, it.rss - it.shared) for it in held], 0))
            time.sleep(0.05)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return int(most[0]), int(most[1])


def show(label: str, cost: Cost, against: str, other: Cost) -> None:
    cpu, wall, peak = (one / base for one, base in zip(cost, other, strict=True))
    print(
        f"  {label}: {cpu:.2f}× the CPU time, {wall:.2f}× the wall time and {peak:.2f}× the peak "
        f"memory of {against} ({cost.cpu:.1f} s, {cost.peak_bytes / 2**30:.2f} GiB)",
        flush=True,
    )
