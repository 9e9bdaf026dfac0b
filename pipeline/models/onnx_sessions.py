"""Starts onnxruntime sessions, on the plain graph or on a copy with taps."""

from __future__ import annotations

import tempfile
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch

from pipeline.errors import DeviceAbsentError
from pipeline.models.device_names import device_index, device_type

FORCED_SUFFIX = "::forced"
PROVIDERS = {
    "cpu": "CPUExecutionProvider",
    "cuda": "CUDAExecutionProvider",
    "mps": "CoreMLExecutionProvider",
}
_ERRORS_ONLY = 3


def require_provider(device: str) -> str:
    provider = PROVIDERS[device_type(device)]
    if provider not in onnxruntime.get_available_providers():
        raise DeviceAbsentError(f"{device} is not available: this onnxruntime has no {provider}")
    return provider


def start_session(
    model: onnx.ModelProto, device: str, threads: int | None = None, optimized: Path | None = None
) -> Any:
    """A session with default optimisations, so that it runs the kernels users get."""
    provider = require_provider(device)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or torch.get_num_threads()
    # Idle threads would spin on after each run and slow whatever runs next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if optimized is not None:
        options.optimized_model_filepath = str(optimized)
        options.log_severity_level = _ERRORS_ONLY  # it warns that the file suits this CPU alone
    settings = {"device_id": device_index(device)} if device_type(device) == "cuda" else {}
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=[(provider, settings)]
    )
    # A provider that fails to load only logs, and the CPU runs in its place.
    if session.get_providers()[0] != provider:
        raise DeviceAbsentError(f"{device} is not available: {provider} failed to load")
    session.disable_fallback()
    return session


def kernel_counts(model: onnx.ModelProto, device: str) -> Counter[str]:
    """The operators of the graph that onnxruntime really runs."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "optimized.onnx"
        start_session(model, device, optimized=path)
        return Counter(node.op_type for node in onnx.load(path).graph.node)


def with_taps(
    model: onnx.ModelProto, tapped: Collection[str], forced: Mapping[str, int]
) -> onnx.ModelProto:
    """A copy that also returns the tapped tensors.

    `forced` maps tensor names to element types. Their readers get a new input in their place.
    """
    changed = onnx.ModelProto()
    changed.CopyFrom(model)
    graph = changed.graph
    outputs = {value.name for value in graph.output}
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in tapped if name not in outputs)
    known = {value.name: value for value in (*graph.value_info, *model.graph.output)}
    for name, element_type in forced.items():
        value = onnx.helper.make_tensor_value_info(name + FORCED_SUFFIX, element_type, None)
        if name in known:  # some fusions only fire when they know the rank
            value.type.CopyFrom(known[name].type)
        graph.input.append(value)
    for node in graph.node:
        node.input[:] = [name + FORCED_SUFFIX if name in forced else name for name in node.input]
    return changed
