"""The facts about the machine that the manifest gets from torch and onnxruntime."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pipeline.report.store.environment import tool_output

# The instructions by which runtimes choose their int8 and float kernels, under torch's names.
_X86_FLAGS = (
    *("ssse3", "sse4_1", "avx", "avx2", "fma3", "avx_vnni", "avx_vnni_int8", "avx_vnni_int16"),
    *("avx512_f", "avx512_bw", "avx512_vnni", "avx512_bf16", "avx512_fp16", "avx10_1", "avx10_2"),
    *("amx_int8", "amx_bf16", "amx_fp16"),
)
_ARM_FLAGS = ("neon", "dot", "i8mm", "fp16_arith", "bf16", "sve", "sve2", "sme", "sme2")


def runtime_facts(threads: int) -> dict[str, Any]:
    """torch only counts the GPUs. Asking it for more would start CUDA in a run on the CPU."""
    import torch

    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    return {
        "threads": threads,
        "processor_flags": _processor_flags(getattr(torch.cpu, "get_capabilities", dict)()),
        "devices": ["cpu", *gpus, *["mps"] * torch.backends.mps.is_available()],
        "gpus": _nvidia_gpus() if gpus and not torch.version.hip else None,
        "cuda": torch.version.cuda,
        "rocm": torch.version.hip,
        "onnxruntime_providers": _providers(),
    }


def _processor_flags(capabilities: Mapping[str, Any]) -> list[str] | None:
    flags = [flag for flag in (*_X86_FLAGS, *_ARM_FLAGS) if capabilities.get(flag)]
    return flags if capabilities else None


def _nvidia_gpus() -> list[dict[str, str]] | None:
    """The name and driver version of each of the host's GPUs."""
    listed = tool_output("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader")
    if not listed:
        return None
    pairs = (line.rpartition(",") for line in listed.splitlines())
    return [{"name": name.strip(), "driver": driver.strip()} for name, _, driver in pairs]


def _providers() -> list[str] | None:
    try:
        import onnxruntime
    except ImportError:  # a broken install fails the stages that need it, and no others
        return None
    return list(onnxruntime.get_available_providers())
