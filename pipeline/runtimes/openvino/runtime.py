"""OpenVINO behind the runtime interface."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from pipeline.core.errors import DeviceAbsentError, InputError
from pipeline.models.onnx.files import OnnxFile
from pipeline.models.runtime_names import require_installed
from pipeline.profiling.timing.settings import Launch
from pipeline.profiling.timing.timers import Subject
from pipeline.runtimes.base import FileRuntime
from pipeline.runtimes.openvino import inexact, kernels, library, memory, profile
from pipeline.runtimes.openvino.support import SUPPORT
from pipeline.runtimes.openvino.taps import OnnxTapper
from pipeline.runtimes.openvino.xml_model import XmlFile, XmlModel, XmlTapper
from pipeline.runtimes.taps import Session, Tapper

# Each with the processor capability that it needs.
_PRECISIONS = {"f32": "FP32", "bf16": "BF16", "f16": "FP16"}
_OPTIONS = {"INFERENCE_PRECISION_HINT": "runtime.precision", "INFERENCE_NUM_THREADS": "threads"}


@dataclass(frozen=True)
class OpenVino(FileRuntime):
    name = "openvino"
    forms = ("onnx", "xml")
    support = SUPPORT

    kernels = staticmethod(kernels.kernels)
    inexact_kernels = staticmethod(inexact.inexact_kernels)
    profile = staticmethod(profile.profile)
    memory = staticmethod(memory.memory)

    precision: str = "f32"  # for the layers that compute in float
    # Whether a model is compiled for its batch's shape when it is measured.
    static_shapes: bool = False
    properties: Mapping[str, Any] = field(default_factory=dict)  # passed to `compile_model`

    def __post_init__(self) -> None:
        if self.precision not in _PRECISIONS:
            raise InputError(f"runtime.precision must be f32, bf16 or f16, not {self.precision!r}")
        # Otherwise the report would state the wrong value.
        for key in _OPTIONS.keys() & self.properties:
            raise InputError(f"set `{_OPTIONS[key]}` instead of the property {key}")

    @property
    def computes_in_half(self) -> bool:
        return self.precision != "f32"

    def require_device(self, device: str) -> None:
        require_installed(OpenVino.name)
        super().require_device(device)
        offered = library.core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        if _PRECISIONS[self.precision] not in offered:  # it would silently compute in f32
            raise DeviceAbsentError(
                f"OpenVINO cannot compute in {self.precision} on this processor"
            )

    def read(self, path: Path, trust_pickle: bool = False) -> XmlModel:
        model = XmlModel(XmlFile.read(path)).with_runtime(self)
        model.read_from = path.absolute()
        return model

    def tapper(self, file: OnnxFile, device: str) -> Tapper:
        return (XmlTapper if isinstance(file, XmlFile) else OnnxTapper)(self.load, file, device)

    def compile(self, file: OnnxFile, threads: int | None = None, feed: Any = None) -> Any:
        """`feed` is given if the model will be measured."""
        return self.compiled(library.read(file), threads, feed)

    def compiled(self, model: Any, threads: int | None = None, feed: Any = None, **own: Any) -> Any:
        """Compile with two defaults turned off. OpenVINO would compute in 16 bits where the
        processor can, and would quantize the inputs of weight-only layers."""
        self.require_device("cpu")
        if feed and self.static_shapes:
            library.reshaped(model, feed)
        settings = {
            "INFERENCE_PRECISION_HINT": self.precision,
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": threads or torch.get_num_threads(),
            "ENABLE_CPU_PINNING": False,  # it would pin the caller's thread too
        }
        with library.refusing("compile the model"):
            return library.core().compile_model(
                model, "CPU", {**settings, **self.properties, **own}
            )

    def load(self, file: OnnxFile, device: str = "cpu", threads: int | None = None) -> Session:
        self.require_device(device)
        return library.session(self.compile(file, threads))

    @contextmanager
    def timed_calls(
        self, package: OnnxFile, inputs: Sequence[Any], launch: Launch
    ) -> Iterator[Subject]:
        library.core()  # starting the library must not count as loading the model
        start = time.perf_counter()
        model = self.compile(package, launch.threads, inputs[0])
        facts = {"load_ms": 1000 * (time.perf_counter() - start), "cuda_graph": False}
        calls = [library.bound_call(model.create_infer_request(), it) for it in inputs]
        yield Subject(calls, facts={**facts, "provider": library.provider(model)})


RUNTIME = OpenVino
