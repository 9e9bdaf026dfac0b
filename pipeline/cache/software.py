"""What a model depends on besides its inputs: the software, and the processor that computes."""

from __future__ import annotations

import os
import platform
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipeline.cache.files import FileState, NoFingerprintError, file_sha256, folder_sha256, state_of
from pipeline.cache.user_code import OWN_PACKAGE
from pipeline.core import caller_code
from pipeline.report.store.environment import processor_name

# The variables by which torch's math libraries choose their kernels or their precision.
_KERNEL_VARIABLES = (
    "ATEN_CPU_CAPABILITY",
    "MKL_CBWR",
    "MKL_ENABLE_INSTRUCTIONS",
    "OPENBLAS_CORETYPE",
    *(f"{lib}_{name}" for lib in ("ONEDNN", "DNNL") for name in ("MAX_CPU_ISA", "CPU_ISA_HINTS")),
    *(f"{lib}_DEFAULT_FPMATH_MODE" for lib in ("ONEDNN", "DNNL")),
)


class Software:
    """The software as it was when a run began. Python keeps running what it has imported."""

    def __init__(self) -> None:
        self._own_files, self._packages = _own_files(), _packages()
        self._own_sha256: str | None = None

    def facts(self) -> dict[str, Any]:
        import torch

        if self._own_files != _own_files() or self._packages != _packages():
            raise NoFingerprintError("quantscope or a package has changed since the run began")
        # Hash the source, since an editable install changes without a new version.
        self._own_sha256 = self._own_sha256 or folder_sha256(OWN_PACKAGE, self._own_files)
        return {
            "quantscope": self._own_sha256,
            "python": sys.version,
            "torch": [str(torch.__version__), torch.version.git_version],
            "packages": self._packages,
            "arithmetic": _arithmetic(),
            # A notebook's code has no source file to hash.
            "caller_code": [file_sha256(file) for file in caller_code.stored_files()],
        }


def _arithmetic() -> dict[str, Any]:
    """Each of these changes the order or the precision of sums, and so the last bits."""
    import torch

    abilities: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    matmul = getattr(torch.backends.mkldnn, "matmul", None)
    return {
        "processor": [platform.machine(), processor_name()],
        "instructions": sorted(name for name, has in abilities.items() if has is True),
        "kernels": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "default_dtype": str(torch.get_default_dtype()),
        "matmul_precision": getattr(matmul, "fp32_precision", None),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "onednn": bool(torch.backends.mkldnn.enabled),
        "variables": {name: os.environ.get(name) for name in _KERNEL_VARIABLES},
    }


def _own_files() -> dict[Path, FileState | None]:
    return {file: state_of(file) for file in OWN_PACKAGE.rglob("*.py")}


def _packages() -> list[str]:
    """Every installed package with its version, since a model's code may call any of them."""
    found = set()
    for record in _install_records():
        origin = ""
        with suppress(OSError):  # one that came from a repository has its commit here
            origin = (record / "direct_url.json").read_text(encoding="utf-8")
        found.add(record.name + (origin if "commit_id" in origin else ""))
    return sorted(found)


def _install_records() -> Iterator[Path]:
    for folder in sys.path:
        with suppress(OSError):
            paths = Path(folder).iterdir()
            yield from (path for path in paths if path.suffix in (".dist-info", ".egg-info"))
