"""Times the models of one runtime side by side, in the process that calls it."""

from __future__ import annotations

import gc
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from pipeline.core.errors import DeviceAbsentError, describe
from pipeline.data.batch import Batch
from pipeline.models import devices
from pipeline.models.base import Model
from pipeline.models.device_names import device_type
from pipeline.profiling import journal
from pipeline.profiling.isolation import AbandonedError, Loaders
from pipeline.profiling.timing import cuda, timed
from pipeline.profiling.timing.rounds import Subject
from pipeline.profiling.timing.settings import Budget, CudaLaunch
from pipeline.profiling.timing.timed import Record
from pipeline.profiling.timing.timers import Timer, WallTimer
from pipeline.runtimes.base import Launch
from pipeline.runtimes.onnxruntime.session_setup import DEFAULT_SETUP, SessionSetup


@dataclass(frozen=True)
class Setup:
    """What all the cases of one runtime share."""

    device: str
    budget: Budget
    cuda: CudaLaunch = field(default_factory=CudaLaunch)
    session: SessionSetup = DEFAULT_SETUP
    compile_options: Mapping[str, Any] | None = None  # None: not compiled


@dataclass
class Case:
    """One batch size and thread count. Each model ends up in one of the three mappings."""

    pool: Sequence[Batch]
    threads: int
    records: dict[str, Record] = field(default_factory=dict)
    absent: dict[str, str] = field(default_factory=dict)  # its device is not there, and why
    failed: dict[str, str] = field(default_factory=dict)


class Doing(NamedTuple):
    model: str | None
    in_a_case: bool


@dataclass(frozen=True)
class _Placed:
    model: Model
    load_seconds: float | None = None


def measure_here(models: Mapping[str, Model], cases: Sequence[Case], setup: Setup) -> list[Case]:
    return list(_Measurer({name: _Placed(m) for name, m in models.items()}, setup).run(cases))


def measure_there(loaders: Loaders, cases: Sequence[Case], setup: Setup) -> list[Case]:
    """The measuring process's task. Each case also goes into the journal as it ends."""
    loaded = {}
    for name, load in loaders.items():
        if any(name not in case.failed for case in cases):
            journal.doing(Doing(name, in_a_case=False))
            loaded[name] = _loaded(load)
    gc.collect()
    gc.freeze()  # or a collection would walk every imported object in the middle of a run
    # An error on a GPU can spoil its context for good, so the rest start again in a new process.
    done = []
    for case in _Measurer(loaded, setup, stops_at_failure=setup.device != "cpu").run(cases):
        done.append(replace(case, pool=()))
        journal.keep(done[-1])
    return done


def _announce(name: str) -> None:
    journal.doing(Doing(name, in_a_case=True))


def _loaded(load: Callable[[], Model]) -> _Placed:
    """A load that imports libraries is made again, so that its time is the model's own."""
    modules, start = len(sys.modules), time.perf_counter()
    model = load()
    if len(sys.modules) > modules and model.runtime == "torch":
        del model
        start = time.perf_counter()
        model = load()
    return _Placed(model, time.perf_counter() - start)


class _Measurer:
    def __init__(
        self, models: Mapping[str, _Placed], setup: Setup, stops_at_failure: bool = False
    ) -> None:
        self._models, self._setup, self._stops_at_failure = models, setup, stops_at_failure
        self._moved: dict[str, _Placed] = {}

    def run(self, cases: Sequence[Case]) -> Iterator[Case]:
        for case in cases:
            yield self._measure(replace(case, absent={}, failed=dict(case.failed)))

    def _measure(self, case: Case) -> Case:
        def note_failure(name: str, error: Exception) -> None:
            if self._stops_at_failure:
                raise AbandonedError(describe(error)) from error
            case.failed[name] = describe(error)

        with ExitStack() as stack:
            subjects = {}
            for name in (name for name in self._models if name not in case.failed):
                _announce(name)
                try:
                    subjects[name] = self._start(self._on_device(name), case, stack)
                except DeviceAbsentError as error:
                    case.absent[name] = str(error)
                except Exception as error:
                    note_failure(name, error)
            case.records = timed.finish(subjects, self._setup.budget, note_failure, _announce)
        return case

    def _on_device(self, name: str) -> _Placed:
        if name not in self._moved:
            loaded, device = self._models[name], self._setup.device
            model = loaded.model.with_options(**vars(self._setup.session))
            model.require_device(device)  # which starts the GPU: no part of a model's load
            start = time.perf_counter()
            model = model.on(device)
            if model.runtime == "torch":
                devices.synchronizer(device)()
            seconds = loaded.load_seconds and loaded.load_seconds + time.perf_counter() - start
            self._moved[name] = _Placed(model, seconds)
        return self._moved[name]

    def _start(self, placed: _Placed, case: Case, stack: ExitStack) -> tuple[Subject, Record]:
        setup, is_torch = self._setup, placed.model.runtime == "torch"
        replays = setup.cuda.graph and device_type(setup.device) == "cuda"
        timer, stream = (
            (timed.torch_timer(setup.device, setup.cuda), None) if is_torch else self._onnx_timer()
        )
        launch = Launch(case.threads, setup.device, setup.compile_options, stream, replays)
        model, backend = placed.model, placed.model.backend
        inputs = [backend.inputs(model, batch) for batch in case.pool]
        package = backend.package(model, setup.device)
        ready = stack.enter_context(backend.timed_calls(package, inputs, launch))
        subject, record = timed.started(ready.calls, timer, setup.device, replays and is_torch)
        ready.after_first_call()
        return subject, replace(
            record,
            cuda_graph=replays,
            load_seconds=placed.load_seconds if is_torch else ready.load_seconds,
            provider=ready.provider,
            provider_share=ready.provider_share,
        )

    def _onnx_timer(self) -> tuple[Timer, int | None]:
        """A run returns when its device is done, unless the session is lent a stream of ours."""
        launch, device = self._setup.cuda, self._setup.device
        if device_type(device) != "cuda" or (launch.stream, launch.sync) == ("default", "each"):
            return WallTimer(), None
        devices.require_torch_device(device)
        stream = cuda.stream_for("new" if launch.stream == "default" else launch.stream, device)
        return cuda.EventTimer(stream, launch.sync), stream.cuda_stream
