"""Imports OpenVINO without its telemetry, and reads and runs models."""

from __future__ import annotations

import copy
import functools
import importlib
import sys
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import chdir, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx

from pipeline.core.errors import InputError, describe
from pipeline.models.runtime_names import require_installed

if TYPE_CHECKING:
    from pipeline.models.onnx.files import OnnxFile
    from pipeline.profiling.timing.timers import Call
    from pipeline.runtimes.taps import Session

_TELEMETRY = "openvino_telemetry"


@functools.cache
def openvino() -> Any:
    """Import OpenVINO with its telemetry module hidden. Otherwise the import sends an event,
    whatever the environment says."""
    require_installed("openvino")
    loaded, sys.modules[_TELEMETRY] = sys.modules.get(_TELEMETRY), None  # type: ignore[assignment]
    try:
        return importlib.import_module("openvino")
    finally:
        del sys.modules[_TELEMETRY]
        sys.modules.update({_TELEMETRY: loaded} if loaded else {})


@functools.cache
def core() -> Any:
    return openvino().Core()


@contextmanager
def refusing(action: str) -> Iterator[None]:
    """Turn OpenVINO's errors into an InputError, without the source locations that they start
    with."""
    try:
        yield
    except Exception as error:
        lines = (line.strip() for line in str(error).splitlines())
        own = [it for it in lines if it and not it.startswith(("Exception from ", "Check '"))]
        said = textwrap.shorten(" ".join(own) or describe(error), 400, placeholder=" ...")
        raise InputError(f"OpenVINO cannot {action}: {said}") from error


@functools.singledispatch
def read(file: OnnxFile) -> Any:
    library = core()
    file.require_unchanged()
    # For a model in memory, OpenVINO looks for side files in the working folder and follows no
    # link.
    with refusing("read the model"), chdir(file.path.parent) if file.path else nullcontext():
        return library.read_model(_keeping_names(file.proto).SerializeToString())


def _keeping_names(proto: onnx.ModelProto) -> onnx.ModelProto:
    """Put an Identity before each Dropout, since OpenVINO would otherwise rename the Dropout's
    input."""
    places = [n for n, node in enumerate(proto.graph.node) if node.op_type == "Dropout"]
    proto = copy.deepcopy(proto) if places else proto
    for place in reversed(places):
        node = proto.graph.node[place]
        source, node.input[0] = node.input[0], f"{node.output[0]}::kept"
        proto.graph.node.insert(place, onnx.helper.make_node("Identity", [source], node.input[:1]))
    return proto


def reshaped(model: Any, feed: Mapping[str, np.ndarray]) -> Any:
    """Fix the input shapes. OpenVINO's own `reshape` would also rewrite operations."""
    with refusing("fix the shapes"):
        for port in model.inputs:
            port.get_node().set_partial_shape(openvino().PartialShape(_array(port, feed).shape))
        model.validate_nodes_and_infer_types()
    return model


def session(model: Any) -> Session:
    request, count = model.create_infer_request(), len(model.outputs)

    def run(feed: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        bound_call(request, feed)()
        return [request.get_output_tensor(n).data.copy() for n in range(count)]

    return run


def bound_call(request: Any, feed: Mapping[str, np.ndarray]) -> Call:
    """The inputs are set beforehand, so the call copies neither them nor the outputs."""
    for name, array in feed.items():
        if array.dtype == np.int64 and (array != array.astype(np.int32)).any():
            raise InputError(
                f"OpenVINO computes integers in 32 bits, and the input '{name}' has larger values"
            )
    with refusing("take the batch"):
        for port in request.model_inputs:
            request.set_tensor(port, openvino().Tensor(np.array(_array(port, feed), order="C")))

    def call() -> Any:
        try:
            return request.infer(share_outputs=True)
        except Exception:  # wrapping the run itself in `refusing` would add to its time
            with refusing("run the batch"):
                raise

    return call


def _array(port: Any, feed: Mapping[str, np.ndarray]) -> np.ndarray:
    return next(feed[name] for name in port.names if name in feed)


def provider(model: Any) -> str:
    """The device and the precision that the model was really compiled for, such as `CPU f32`."""
    return f"CPU {model.get_property('INFERENCE_PRECISION_HINT').get_type_name()}"
