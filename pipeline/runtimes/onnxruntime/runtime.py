"""onnxruntime behind the runtime interface."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from pipeline.models.onnx.files import OnnxFile
from pipeline.profiling.timing.settings import Launch
from pipeline.profiling.timing.timers import Subject
from pipeline.runtimes.base import FileRuntime
from pipeline.runtimes.onnxruntime import memory, profile, providers, sessions
from pipeline.runtimes.onnxruntime.kernels import inexact, layers
from pipeline.runtimes.onnxruntime.session_setup import SessionSetup
from pipeline.runtimes.onnxruntime.taps import OrtTapper
from pipeline.runtimes.onnxruntime.timed_calls import bound_calls
from pipeline.runtimes.taps import Session


@dataclass(frozen=True)
class OnnxRuntime(SessionSetup, FileRuntime):
    name = "onnxruntime"

    kernels = staticmethod(layers.kernels)
    inexact_kernels = staticmethod(inexact.inexact_kernels)
    profile = staticmethod(profile.profile)
    memory = staticmethod(memory.memory)

    def with_options(self, **options: Any) -> OnnxRuntime:
        return replace(self, **{key: value for key, value in options.items() if value})

    def require_device(self, device: str) -> None:
        providers.require_provider(device, self.provider)

    def load(self, file: OnnxFile, device: str = "cpu", threads: int | None = None) -> Session:
        session = sessions.start_session(file, device, threads, self, sessions.without_pools)
        names = [value.name for value in file.proto.graph.output]  # it may list one twice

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
        yield bound_calls(package, self, inputs, launch)


RUNTIME = OnnxRuntime
