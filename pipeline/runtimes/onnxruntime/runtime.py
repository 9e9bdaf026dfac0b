"""onnxruntime behind the runtime interface."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from pipeline.runtimes.base import FileRuntime, Launch, Ready, Session
from pipeline.runtimes.onnxruntime import providers, sessions
from pipeline.runtimes.onnxruntime.bound_calls import bound_calls
from pipeline.runtimes.onnxruntime.session_setup import SessionSetup

if TYPE_CHECKING:
    from pipeline.models.onnx.files import OnnxFile
    from pipeline.runtimes.taps import Tapper


@dataclass(frozen=True)
class OnnxRuntime(SessionSetup, FileRuntime):
    name = "onnxruntime"

    def with_options(self, **options: Any) -> OnnxRuntime:
        return replace(self, **{key: value for key, value in options.items() if value})

    def require_device(self, device: str) -> None:
        providers.require_provider(device, self.provider)

    def load(self, file: OnnxFile, device: str = "cpu", threads: int | None = None) -> Session:
        session = sessions.start_session(file, device, threads, self, sessions.without_pools)
        return partial(sessions.run_all, session, [value.name for value in file.proto.graph.output])

    def tapper(self, file: OnnxFile, device: str) -> Tapper:
        from pipeline.runtimes.onnxruntime.taps import OrtTapper

        return OrtTapper(self, file, device)

    @contextmanager
    def timed_calls(
        self, package: OnnxFile, inputs: Sequence[Any], launch: Launch
    ) -> Iterator[Ready]:
        yield bound_calls(package, launch.device, self, inputs, launch)


RUNTIME = OnnxRuntime
