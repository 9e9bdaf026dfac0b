"""What is known of one timed subject, and the steps that models and callables share."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from pipeline.models import devices
from pipeline.models.device_names import device_type
from pipeline.profiling.timing import cuda
from pipeline.profiling.timing.figures import Verdict, figures, noise, speedup
from pipeline.profiling.timing.load import CoreWait, OtherLoad
from pipeline.profiling.timing.rounds import Rounds, Subject, time_interleaved
from pipeline.profiling.timing.settings import Budget, CudaLaunch
from pipeline.profiling.timing.timers import Call, Timer, WallTimer

POOL_BYTES = 512 * 2**20  # far more than any cache holds


@dataclass
class Record:
    """The raw outcome. It crosses from the measuring process to its parent."""

    rounds: Rounds = field(default_factory=list)
    first_call_seconds: float | None = None
    load_seconds: float | None = None
    pool_size: int = 1
    timer: str = WallTimer.name
    sync: str | None = None
    cuda_graph: bool = False
    hardware: str | None = None
    provider: str | None = None
    provider_share: float | None = None
    other_cores: float | None = None
    core_wait: float | None = None


@dataclass(frozen=True)
class Timing:
    """The figures of one subject. Times are for one call."""

    device: str
    threads: int
    runs: int
    median_ms: float
    mean_ms: float
    min_ms: float
    p90_ms: float
    p99_ms: float
    iqr_ms: float
    first_call_ms: float | None
    reference: str | None
    speedup: float | None
    speedup_low: float | None
    speedup_high: float | None
    verdict: Verdict | None
    noise: str | None
    other_cores: float | None
    pool_size: int
    timer: str
    sync: str | None
    cuda_graph: bool
    hardware: str | None
    samples_ms: list[float] = field(repr=False)


def timings(
    records: Mapping[str, Record], device: str, threads: int
) -> Iterator[tuple[str, Timing]]:
    """Of subjects that were timed side by side. The first is the reference of the rest."""
    first = next(iter(records), "")
    for name, record in records.items():
        own = figures(record.rounds)
        gain = None if name == first else speedup(records[first].rounds, record.rounds)
        timing = Timing(
            device=device,
            threads=threads,
            first_call_ms=milliseconds(record.first_call_seconds),
            reference=None if name == first else first,
            speedup=gain.ratio if gain else None,
            speedup_low=gain.low if gain else None,
            speedup_high=gain.high if gain else None,
            verdict=gain.verdict if gain else None,
            noise=noise(
                own["median_ms"], own["iqr_ms"], record.other_cores, threads, record.core_wait
            ),
            other_cores=record.other_cores,
            pool_size=record.pool_size,
            timer=record.timer,
            sync=record.sync,
            cuda_graph=record.cuda_graph,
            hardware=record.hardware,
            samples_ms=[1000 * seconds for each in record.rounds for seconds in each],
            **own,
        )
        yield name, timing


def milliseconds(seconds: float | None) -> float | None:
    return None if seconds is None else 1000 * seconds


def torch_timer(device: str, launch: CudaLaunch) -> Timer:
    if device_type(device) == "cuda":
        return cuda.EventTimer(cuda.stream_for(launch.stream, device), launch.sync)
    return WallTimer(None if device == "cpu" else devices.synchronizer(device))


def started(
    calls: Sequence[Call], timer: Timer, device: str, capture: bool
) -> tuple[Subject, Record]:
    """Make the first call, which is timed apart and always by the host's clock."""
    wall = WallTimer(devices.synchronizer(device) if timer.sync else None)
    with timer.active():
        (first_call,) = wall.time(calls[0], 1)
    if capture:
        calls = cuda.captured(calls, device)
    subject = Subject([*calls[1:], calls[0]], timer)
    subject.pace = first_call
    return subject, Record(
        first_call_seconds=first_call,
        pool_size=len(calls),
        timer=timer.name,
        sync=timer.sync,
        cuda_graph=capture,
        hardware=devices.hardware_name(device),
    )


def pool_size_for(wanted: int, bytes_each: int) -> int:
    return min(wanted, math.ceil(POOL_BYTES / max(bytes_each, 1)))


def _raise(name: str, error: Exception) -> None:
    raise error


def finish(
    subjects: Mapping[str, tuple[Subject, Record]],
    budget: Budget,
    on_failure: Callable[[str, Exception], None] = _raise,
    on_turn: Callable[[str], None] = lambda name: None,
) -> dict[str, Record]:
    """Warm up and time the started subjects. One whose `on_failure` returns is left out."""
    load, wait = OtherLoad(), CoreWait()
    own = {name: subject for name, (subject, _) in subjects.items()}
    rounds = time_interleaved(own, budget, on_failure, on_turn)
    other_cores, core_wait = load.cores(), wait.share()
    return {
        name: replace(
            subjects[name][1], rounds=rounds[name], other_cores=other_cores, core_wait=core_wait
        )
        for name in rounds
    }
