"""onnxruntime behind the runtime interface."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import onnxruntime

from pipeline.core.errors import DeviceAbsentError, InputError, describe
from pipeline.models import devices
from pipeline.models.device_names import device_index
from pipeline.models.onnx.files import OnnxFile
from pipeline.profiling.timing.settings import Launch
from pipeline.profiling.timing.timers import Call, EventTimer, Subject, Timer, stream_for
from pipeline.runtimes.base import FileRuntime
from pipeline.runtimes.onnxruntime import memory, profile, sessions
from pipeline.runtimes.onnxruntime.kernels import inexact, layers
from pipeline.runtimes.onnxruntime.session_setup import SessionSetup
from pipeline.runtimes.onnxruntime.taps import OrtTapper
from pipeline.runtimes.taps import Session

_CALLS_TO_CAPTURE = 3  # the runtime records a graph only after some ordinary runs


@dataclass(frozen=True)
class OnnxRuntime(SessionSetup, FileRuntime):
    name = "onnxruntime"

    kernels = staticmethod(layers.kernels)
    inexact_kernels = staticmethod(inexact.inexact_kernels)
    profile = staticmethod(profile.profile)
    generation_peaks = staticmethod(memory.generation_peaks)
    memory = staticmethod(memory.memory)

    def with_options(self, **options: Any) -> OnnxRuntime:
        return replace(self, **{key: value for key, value in options.items() if value})

    def require_device(self, device: str) -> None:
        sessions.require_provider(device, self.provider)

    def provider_of(self, model: Any) -> tuple[str, float | None]:
        provider = sessions.require_provider(model.device, self.provider)
        if provider == sessions.CPU:
            return provider, 1.0
        session = sessions.start_session(model.file, model.device, None, self)
        return provider, _share_of(provider, session)

    def load(self, file: OnnxFile, device: str = "cpu", threads: int | None = None) -> Session:
        session = sessions.start_session(file, device, threads, self, sessions.without_pools)
        names = [value.name for value in file.proto.graph.output]  # a file may list an output twice

        def run(feed: Mapping[str, Any]) -> list[Any]:
            arrays = sessions.run_session(session, [*dict.fromkeys(names)], feed)
            return [arrays[name] for name in names]

        return run

    def tapper(self, file: OnnxFile, device: str) -> OrtTapper:
        return OrtTapper(self.load, file, device)

    @contextmanager
    def timed_calls(
        self, package: OnnxFile, inputs: Sequence[Any], launch: Launch
    ) -> Iterator[Subject]:
        """A run returns when its device is done, so the host's clock times it. A session that is
        given our CUDA stream is timed by events instead."""
        device, timer = launch.device, Timer()
        provider = sessions.require_provider(device, self.provider)
        own: dict[str, Any] = {"enable_cuda_graph": True} if launch.replays else {}
        entries = {}
        if launch.on_cuda and (launch.stream, launch.sync) != ("default", "each"):
            devices.require_torch_device(device)
            stream = stream_for("new" if launch.stream == "default" else launch.stream, device)
            timer, own["user_compute_stream"] = EventTimer(stream, launch.sync), stream.cuda_stream
            entries["disable_synchronize_execution_providers"] = "1"
        if own and provider != sessions.CUDA:
            raise InputError(
                f"`stream`, `sync` and `cuda_graph` need {sessions.CUDA}. For {provider}, set its "
                "own equivalents in `provider_options`."
            )
        setup = replace(self, provider_options={**own, **self.provider_options})
        start = time.perf_counter()
        session = sessions.start_session(package, device, launch.threads, setup)
        facts = {"load_ms": 1000 * (time.perf_counter() - start), "provider": provider}
        facts["provider_share"] = 1.0 if provider == sessions.CPU else _share_of(provider, session)
        place = ("cuda", device_index(device)) if provider in sessions.ON_NVIDIA else ("cpu", 0)
        calls = []
        # A CUDA graph holds addresses, so each batch needs its own.
        for number, feed in enumerate(inputs, 1):
            graph = {"gpu_graph_id": str(number)} if launch.replays else {}
            calls.append(_BoundCall(session, feed, place, entries | graph))
        yield Subject(calls, timer, _recorded if launch.replays else list, facts)


RUNTIME = OnnxRuntime


def _recorded(calls: Sequence[Call]) -> Sequence[Call]:
    for call in [*calls] * _CALLS_TO_CAPTURE:
        call()
    return calls


def _share_of(provider: str, session: Any) -> float | None:
    counts = Counter(own for _, own in sessions.assigned_nodes(session))
    if counts and not counts[provider]:
        raise DeviceAbsentError(
            f"{provider} took none of the model's nodes, so the figures would be those of "
            f"{' and '.join(counts)}"
        )
    return counts[provider] / counts.total() if counts else None


class _BoundCall:
    """Inputs and outputs are bound beforehand, so a call copies neither."""

    def __init__(self, session: Any, feed: Any, memory: Any, entries: Mapping[str, str]) -> None:
        self._session, self._binding = session, session.io_binding()
        self._options = onnxruntime.RunOptions()
        self._inputs = [  # kept alive here, since the binding only points to them
            onnxruntime.OrtValue.ortvalue_from_numpy(a.copy(), *memory) for a in feed.values()
        ]
        for name, value in zip(feed, self._inputs, strict=True):
            self._binding.bind_ortvalue_input(name, value)
        for output in session.get_outputs():  # the first run allocates it, and later ones reuse it
            self._binding.bind_output(output.name, *memory)
        for key, text in entries.items():
            self._options.add_run_config_entry(key, text)

    def __call__(self) -> Any:
        try:
            self._session.run_with_iobinding(self._binding, self._options)
        except Exception as error:  # its errors share no base class
            raise InputError(f"onnxruntime cannot run the batch: {describe(error)}") from error
        return self._binding
