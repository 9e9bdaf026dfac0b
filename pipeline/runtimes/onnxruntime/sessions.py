"""Starts onnxruntime sessions, on the execution provider that serves a device."""

from __future__ import annotations

import json
import platform
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, cast

import onnx
import onnxruntime
import torch

from pipeline.core import telemetry
from pipeline.core.errors import DeviceAbsentError, InputError, describe, did_you_mean
from pipeline.models.base import Model
from pipeline.models.device_names import device_index, device_type
from pipeline.models.onnx import ops
from pipeline.models.onnx.files import OnnxFile
from pipeline.runtimes.onnxruntime.session_setup import SessionSetup, as_entry

telemetry.switch_off()  # again, since builds that trace through Windows ignore the variable

_SUFFIX = "ExecutionProvider"
CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
PROVIDERS = {"cpu": CPU, "cuda": CUDA, "mps": "CoreMLExecutionProvider"}
RECORD_ASSIGNMENT = "session.record_ep_graph_assignment_info"

_ON_ROCM = ("MIGraphXExecutionProvider", "ROCMExecutionProvider")
_TENSORRT = ("TensorrtExecutionProvider", "NvTensorRTRTXExecutionProvider")
ON_NVIDIA = (CUDA, *_TENSORRT)
# Any other provider is fed from the host's memory, and so goes with `cpu`.
_DEVICE_OF = {name: device for device, name in PROVIDERS.items()} | dict.fromkeys(
    _ON_ROCM + _TENSORRT, "cuda"
)
# These providers take "True" and may refuse "1". CoreML reads anything but "1" as false, and CUDA
# takes both. The sources are onnxruntime_pybind_state.cc, parse_string.h and the providers'
# factories.
_READ_TRUE_AS_A_WORD = ("Tensorrt", "NvTensorRTRTX", "OpenVINO", "Dml", "ACL", "MIGraphX")
_ERRORS_ONLY = 3
SIDE_FILE_FOLDER = "session.model_external_initializers_file_folder_path"


def require_provider(device: str, chosen: str | None = None) -> str:
    """The provider's full name. Raises DeviceAbsentError when this onnxruntime lacks it."""
    available = onnxruntime.get_available_providers()
    provider = _full_name(chosen) if chosen else _default_for(device, available)
    if provider not in available:
        missing = chosen or device
        raise DeviceAbsentError(f"{missing} is not available: this onnxruntime has no {provider}")
    if (own := _DEVICE_OF.get(provider, "cpu")) != device_type(device):
        raise InputError(f"{provider} needs the device {own}, not {device}. Set device={own}.")
    return provider


def runtime_prefers_uint8(device: str) -> bool:
    return device == "cpu" and platform.machine().lower() in ("x86_64", "amd64")


def provider_list(device: str, setup: SessionSetup) -> list[tuple[str, dict[str, Any]]]:
    """The providers to start a session with, the wanted one first."""
    provider = require_provider(device, setup.provider)
    on_gpu = {"device_id": device_index(device)} if device_type(device) == "cuda" else {}
    as_text = str if provider.removesuffix(_SUFFIX) in _READ_TRUE_AS_A_WORD else as_entry
    own = on_gpu | {key: as_text(value) for key, value in setup.provider_options.items()}
    # What TensorRT cannot take should stay on the GPU.
    return [(provider, own), *([(CUDA, on_gpu)] if provider in _TENSORRT else [])]


def assigned_nodes(session: Any) -> list[tuple[str, str]]:
    """Each node's name and provider. Empty before onnxruntime 1.24, which keeps no record."""
    parts: list[Any] = getattr(session, "get_provider_graph_assignment_info", list)()
    return [(node.name, part.ep_name) for part in parts for node in part.get_nodes()]


def _default_for(device: str, available: list[str]) -> str:
    if device_type(device) == "cuda" and torch.version.hip:
        return next((name for name in _ON_ROCM if name in available), _ON_ROCM[0])
    return PROVIDERS[device_type(device)]


def _full_name(chosen: str) -> str:
    known = {*onnxruntime.get_all_providers(), *onnxruntime.get_available_providers(), *_DEVICE_OF}
    for name in known:
        if chosen.lower() in (name.lower(), name.removesuffix(_SUFFIX).lower()):
            return name
    hint = did_you_mean(chosen.removesuffix(_SUFFIX), (n.removesuffix(_SUFFIX) for n in known))
    raise InputError(f"onnxruntime has no provider '{chosen}'. {hint}")


def start_session(
    file: OnnxFile,
    device: str,
    threads: int | None = None,
    setup: SessionSetup = SessionSetup(),  # noqa: B008
    adjust: Callable[[Any], None] | None = None,
) -> Any:
    """Start a session with default optimisations, so that it runs the kernels that users get,
    unless `setup` says otherwise.

    `threads` is given for a session that will be timed. `adjust` is applied to the options last.
    """
    file.require_unchanged()
    chosen = provider_list(device, setup)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or torch.get_num_threads()
    # Idle threads would keep spinning after each run, and slow whatever runs next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.log_severity_level = _ERRORS_ONLY  # it warns of every unused tensor in a file
    if file.path is not None:
        options.add_session_config_entry(SIDE_FILE_FOLDER, str(file.path.parent))
    # Without prepacking, sessions share the weights. Quantized weights need prepacking to get the
    # kernels that users get.
    if file.path is not None and threads is None and not _is_quantized(file.proto.graph):
        options.add_session_config_entry("session.disable_prepacking", "1")
    provider = chosen[0][0]
    options.add_session_config_entry(RECORD_ASSIGNMENT, "1")
    setup.apply(options)
    if adjust is not None:
        adjust(options)
    content = file.proto.SerializeToString()
    try:
        return _session_on(chosen, content, options)
    except Exception as error:  # its errors share no base class
        if provider != CPU:
            _require_loadable(device, setup)
        given = ", ".join(f"{key}={chosen[0][1][key]}" for key in setup.provider_options)
        under = f" on {provider} with the options {given}" if given else ""
        raise InputError(f"onnxruntime cannot load the model{under}: {describe(error)}") from error


def _is_quantized(graph: onnx.GraphProto) -> bool:
    inner = (it.g for node in graph.node for it in node.attribute if it.HasField("g"))
    own = (ops.involves_quantization(cast(Any, node)) for node in graph.node)
    return any(own) or any(map(_is_quantized, inner))


def _session_on(chosen: list[tuple[str, dict[str, Any]]], content: bytes, options: Any) -> Any:
    """Raise if the provider fails. By default, onnxruntime only logs that and runs on the CPU."""
    session = onnxruntime.InferenceSession(content, options, providers=chosen, enable_fallback=0)
    if session.get_providers()[0] != chosen[0][0]:
        raise InputError(f"{chosen[0][0]} did not start")
    session.disable_fallback()
    return session


def _require_loadable(device: str, setup: SessionSetup) -> None:
    """A provider is absent only if it also fails on the simplest model, with no options."""
    bare = provider_list(device, SessionSetup(setup.provider))
    simplest = onnx.parser.parse_model(
        '<ir_version: 7, opset_import: ["": 13]> g (float[1] x) => (float[1] y) { y = Relu(x) }'
    )
    try:
        _session_on(bare, simplest.SerializeToString(), onnxruntime.SessionOptions())
    except Exception as error:
        raise DeviceAbsentError(
            f"{setup.provider or device} is not available: {bare[0][0]} failed to load. "
            + describe(error)
        ) from error


def without_pools(options: Any) -> None:
    """Allocate tensors with malloc. An arena would hold its session's peak until the session
    ends."""
    options.enable_cpu_mem_arena = False
    options.enable_mem_pattern = False


def profile_into(folder: Path, options: Any) -> None:
    options.enable_profiling, options.profile_file_prefix = True, str(folder / uuid.uuid4().hex)


def end_profile(session: Any) -> list[dict[str, Any]]:
    """End the session's profiling, and return its Chrome trace events."""
    text = Path(session.end_profiling()).read_text(encoding="utf-8", errors="replace")
    return list(json.loads(text))


def run_session(session: Any, names: list[str], feed: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return dict(zip(names, session.run(names, feed), strict=True))
    except Exception as error:
        raise InputError(f"onnxruntime cannot run the batch: {describe(error)}") from error


def setup_of(model: Model) -> SessionSetup:
    """The provider and options of a model that runs on onnxruntime."""
    return cast(SessionSetup, model.backend)
