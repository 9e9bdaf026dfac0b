"""Collects the facts about the machine and the software that go into a manifest."""

from __future__ import annotations

import importlib.metadata
import os
import platform
import re
import subprocess
from pathlib import Path
from typing import Any

import psutil

from pipeline.core.redaction import is_secret_variable, redact

_PACKAGES = (
    "quantscope",
    "torch",
    "torchao",
    "onnx",
    "onnxscript",
    "onnxruntime",
    "numpy",
    "hydra-core",
    "onnx-ir",
)
# These are listed if they are installed, because they affect a model, its data or how it runs.
_OPTIONAL_PACKAGES = (
    *("timm", "transformers", "tokenizers", "torchvision", "safetensors", "pillow"),
    *("soundfile", "soxr", "jiwer", "pycocotools", "scikit-learn", "triton", "tensorrt"),
)
# Each of these installs the module `onnxruntime`, in place of the plain package.
_ONNXRUNTIME_BUILDS = tuple(
    f"onnxruntime-{build}" for build in ("gpu", "openvino", "directml", "rocm", "migraphx", "qnn")
)
_CPUINFO = Path("/proc/cpuinfo")
_PLAIN_VALUE = re.compile(r"(?i)true|false|[\d.e-]+")
_TOOL_SECONDS = 10


def environment() -> dict[str, Any]:
    return {
        "python": platform.python_version(),
        "host": platform.node(),
        "platform": platform.platform(),
        "machine": platform.machine(),
        "processor": processor_name(),
        "cpus": os.cpu_count(),
        "memory_bytes": psutil.virtual_memory().total,
        "packages": _packages(),
        "git": git_state(),
    }


def plain_variables(config: str) -> dict[str, Any]:
    """The numbers and switches that a stored config takes from the environment, so that `diff`
    sees them change."""
    values = {name: os.environ.get(name, "") for name in re.findall(r"oc\.env:\s*(\w+)", config)}
    plain = {
        name: value
        for name, value in values.items()
        if _PLAIN_VALUE.fullmatch(value) and redact(value) == value and not is_secret_variable(name)
    }
    return {"variables": plain} if plain else {}


def _packages() -> dict[str, str | None]:
    versions = {name: _version(name) for name in _PACKAGES}
    return versions | versions_of(*_ONNXRUNTIME_BUILDS, *_OPTIONAL_PACKAGES)


def versions_of(*packages: str) -> dict[str, str]:
    """The versions of the packages that are installed, without importing any of them."""
    return {name: version for name in packages if (version := _version(name))}


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def processor_name() -> str:
    if platform.system() == "Darwin":
        return tool_output("sysctl", "-n", "machdep.cpu.brand_string") or platform.machine()
    lines = _CPUINFO.read_text(errors="replace").splitlines() if _CPUINFO.is_file() else []
    pairs = (line.partition(":") for line in reversed(lines))  # so the first core's values win
    facts = {key.strip(): value.strip() for key, _, value in pairs}
    if "model name" in facts:
        return facts["model name"]
    if "CPU implementer" in facts and "CPU part" in facts:  # all that Linux says of a 64-bit Arm
        return (
            f"{platform.machine()} (implementer {facts['CPU implementer']}, "
            f"part {facts['CPU part']})"
        )
    return platform.processor() or platform.machine()


def git_state() -> dict[str, Any] | None:
    """The working directory's commit. Untracked files, such as reports, do not make it dirty."""
    commit = tool_output("git", "rev-parse", "--verify", "HEAD")
    if not commit:
        return None
    edits = tool_output("git", "--no-optional-locks", "status", "--porcelain", "-uno")
    return {"commit": commit, "dirty": None if edits is None else bool(edits)}


def tool_output(*command: str) -> str | None:
    """A command's output, or None if it is missing, fails or hangs. No run depends on it."""
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TOOL_SECONDS,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace").strip()
