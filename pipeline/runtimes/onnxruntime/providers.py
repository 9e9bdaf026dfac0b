"""Which execution provider serves a device, and how much of a graph it really took."""

from __future__ import annotations

import platform
from typing import Any

import onnxruntime
import torch

from pipeline.core.errors import DeviceAbsentError, InputError, did_you_mean
from pipeline.models.device_names import device_index, device_type
from pipeline.runtimes.onnxruntime.session_setup import SessionSetup, as_entry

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
# These take "True" and may refuse "1". CoreML takes all but "1" for false, and CUDA takes both.
# Read in onnxruntime_pybind_state.cc, parse_string.h and the providers' own factories.
_READ_TRUE_AS_A_WORD = ("Tensorrt", "NvTensorRTRTX", "OpenVINO", "Dml", "ACL", "MIGraphX")


def require_provider(device: str, chosen: str | None = None) -> str:
    """The provider's full name. Raises DeviceAbsentError when this onnxruntime lacks it."""
    available = onnxruntime.get_available_providers()
    provider = _full_name(chosen) if chosen else _default_for(device, available)
    if provider not in available:
        missing = chosen or device
        raise DeviceAbsentError(f"{missing} is not available: this onnxruntime has no {provider}")
    if (own := _DEVICE_OF.get(provider, "cpu")) != device_type(device):
        raise InputError(f"{provider} goes with the device {own}, not {device}. Set device={own}.")
    return provider


def runtime_prefers_uint8(device: str) -> bool:
    return device == "cpu" and platform.machine().lower() in ("x86_64", "amd64")


def provider_list(device: str, setup: SessionSetup) -> list[tuple[str, dict[str, Any]]]:
    """What a session is started with, the wanted provider first."""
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
