"""Checks that a device is available, and waits for its queued work."""

from __future__ import annotations

import platform
from collections.abc import Callable
from contextlib import suppress

import torch

from pipeline.core.errors import DeviceAbsentError
from pipeline.models.device_names import AUTO, device_index, device_type
from pipeline.report.store.environment import processor_name


def resolve(device: str) -> str:
    """For `auto`, the first GPU that works, or else the CPU. torch calls a ROCm GPU `cuda` too."""
    if device != AUTO:
        return device
    for gpu in ("cuda", "mps"):
        with suppress(DeviceAbsentError):
            require_torch_device(gpu)
            return gpu
    return "cpu"


def require_torch_device(device: str) -> None:
    kind = device_type(device)
    if kind == "cuda":
        _require_cuda(device)
    elif kind == "mps" and not torch.backends.mps.is_available():
        on_mac = platform.system() == "Darwin"
        cause = "torch finds no Metal GPU" if on_mac else "it needs macOS"
        raise DeviceAbsentError(f"mps is not available: {cause}")


def same_device(one: str, other: str) -> bool:
    """Whether two names mean the same device. A bare `cuda` means the current GPU."""

    def numbered(device: str) -> str:
        return f"cuda:{torch.cuda.current_device()}" if device == "cuda" else device

    is_same_kind = torch.device(one).type == torch.device(other).type
    return is_same_kind and numbered(one) == numbered(other)


def synchronizer(device: str) -> Callable[[], None]:
    """A function that waits until torch's queued work on this one device is done."""
    kind = device_type(device)
    if kind == "cuda":
        return lambda: torch.cuda.synchronize(device)
    return torch.mps.synchronize if kind == "mps" else lambda: None


def hardware_name(device: str) -> str:
    if device_type(device) != "cuda":
        return processor_name()  # Apple's GPU is named after its chip
    if not torch.cuda.is_available():  # only onnxruntime has the GPU
        return "a GPU that torch does not see"
    return torch.cuda.get_device_name(device) + (" (ROCm)" if torch.version.hip else "")


def _require_cuda(device: str) -> None:
    if not torch.cuda.is_available():
        built = torch.backends.cuda.is_built()
        cause = "torch finds no GPU or no driver" if built else "torch was built without CUDA"
        raise DeviceAbsentError(f"{device} is not available: {cause}")
    if device_index(device) >= torch.cuda.device_count():
        count = torch.cuda.device_count()
        raise DeviceAbsentError(f"{device} is not available: torch finds {count} GPU(s)")
    try:
        # A driver can list a GPU on which this build of torch cannot run a kernel.
        torch.ones(1, device=device).add(1).item()
    except Exception as error:
        cause = str(error).strip().splitlines()[0]
        raise DeviceAbsentError(f"{device} failed to start: {cause}") from error
