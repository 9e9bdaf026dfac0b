"""OpenVINO behind the runtime interface."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pipeline.core.errors import InputError
from pipeline.models.onnx.files import OnnxFile
from pipeline.models.runtime_names import require_installed
from pipeline.profiling.timing.settings import Launch
from pipeline.profiling.timing.timers import Call, Subject
from pipeline.runtimes.base import FileRuntime
from pipeline.runtimes.openvino import library
from pipeline.runtimes.openvino.support import SUPPORT
from pipeline.runtimes.openvino.xml_model import XmlFile, XmlModel, XmlTapper
from pipeline.runtimes.taps import Session, Tapper

_PRECISIONS = "f32", "bf16", "f16"


@dataclass(frozen=True)
class OpenVino(FileRuntime):
    name = "openvino"
    forms = ("onnx", "xml")
    support = SUPPORT

    precision: str = "f32"  # of the layers that compute on floats
    static_shapes: bool = False  # to be timed, a model is compiled for the shape of its batch
    properties: Mapping[str, Any] = field(default_factory=dict)  # of `compile_model`

    def __post_init__(self) -> None:
        if self.precision not in _PRECISIONS:
            raise InputError(f"runtime.precision is one of {_PRECISIONS}, not {self.precision!r}")

    def require_device(self, device: str) -> None:
        require_installed(self.name)
        super().require_device(device)

    def read(self, path: Path, trust_pickle: bool = False) -> XmlModel:
        model = XmlModel(XmlFile.read(path)).with_runtime(self)
        model.read_from = path.absolute()
        return model

    def tapper(self, file: OnnxFile, device: str) -> Tapper:
        return (XmlTapper if isinstance(file, XmlFile) else Tapper)(self.load, file, device)

    def compile(
        self,
        file: OnnxFile,
        threads: int | None = None,
        feed: Mapping[str, np.ndarray] | None = None,
        **properties: Any,
    ) -> Any:
        """`feed` is given where it is to be measured."""
        model = library.read_onnx(file)
        if feed and self.static_shapes:
            with library.refusing("fix the shapes"):
                model.reshape({name: list(array.shape) for name, array in feed.items()})
        threads = threads or torch.get_num_threads()
        return library.compiled(model, threads, self.precision, {**self.properties, **properties})

    def load(self, file: OnnxFile, device: str = "cpu", threads: int | None = None) -> Session:
        self.require_device(device)
        request = self.compile(file, threads).create_infer_request()
        count = len(file.proto.graph.output)

        def run(feed: Mapping[str, np.ndarray]) -> list[np.ndarray]:
            bound_call(request, feed)()
            return [request.get_output_tensor(n).data.copy() for n in range(count)]

        return run

    @contextmanager
    def timed_calls(
        self, package: OnnxFile, inputs: Sequence[Any], launch: Launch
    ) -> Iterator[Subject]:
        library.core()  # whose start is no part of a model's load
        start = time.perf_counter()
        model = self.compile(package, launch.threads, inputs[0])
        facts = {"load_ms": 1000 * (time.perf_counter() - start), "cuda_graph": False}
        yield Subject([bound_call(model.create_infer_request(), it) for it in inputs], facts=facts)


RUNTIME = OpenVino


def bound_call(request: Any, feed: Mapping[str, np.ndarray]) -> Call:
    """The inputs are set beforehand, so the call copies neither them nor the outputs."""
    with library.refusing("take the batch"):
        for port in request.model_inputs:
            name = next(name for name in port.names if name in feed)
            request.set_tensor(port, library.openvino().Tensor(np.array(feed[name], order="C")))

    def call() -> Any:
        with library.refusing("run the batch"):
            return request.infer(share_outputs=True)

    return call
