"""Imports OpenVINO without its telemetry, and compiles models with their precision stated."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pipeline.core.errors import InputError, describe
from pipeline.models.onnx.files import OnnxFile
from pipeline.models.runtime_names import require_installed

_TELEMETRY = "openvino_telemetry"


@functools.cache
def openvino() -> Any:
    """Its import sends an event, whatever the environment says, unless that module is missing."""
    require_installed("openvino")
    is_blocked = sys.modules.setdefault(_TELEMETRY, None) is None  # type: ignore[arg-type]
    try:
        return importlib.import_module("openvino")
    finally:
        if is_blocked:
            del sys.modules[_TELEMETRY]


@functools.cache
def core() -> Any:
    return openvino().Core()


@contextmanager
def refusing(action: str) -> Iterator[None]:
    """Its errors share no base class, and lead with places in its source."""
    try:
        yield
    except Exception as error:
        lines = (line.strip() for line in str(error).splitlines())
        own = [it for it in lines if it and not it.startswith(("Exception from ", "Check '"))]
        raise InputError(f"OpenVINO cannot {action}: {' '.join(own) or describe(error)}") from error


@functools.singledispatch
def read_onnx(file: OnnxFile) -> Any:
    library = core()
    file.require_unchanged()
    with refusing("read the model"):
        return library.read_model(file.proto.SerializeToString())


def compiled(model: Any, threads: int, precision: str, properties: Mapping[str, Any]) -> Any:
    """Left to itself it computes in bfloat16 or float16 where the processor has them, and rounds
    the inputs of layers of which the file quantizes only the weights."""
    settings = {
        "INFERENCE_PRECISION_HINT": precision,
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_CPU_PINNING": False,  # it would pin the caller's thread too
    }
    with refusing("compile the model"):
        return core().compile_model(model, "CPU", settings | dict(properties))
