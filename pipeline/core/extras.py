"""The optional packages, and the message that says how to install a missing one."""

from __future__ import annotations

import importlib.util
import shlex
import subprocess
import sys

# As in pyproject.toml. A test checks that the two agree.
REQUIREMENTS = {
    "timm": "timm>=1.0",
    "transformers": "transformers>=4.45 mobius-onnx>=0.1,<0.2",
    "detection": "pycocotools>=2.0.8",
    "speech": "soundfile>=0.12 soxr>=0.4 jiwer>=4",
    "openvino": "openvino>=2026.5",
    "executorch": "executorch>=1.5.1,<1.6",
    "graph": "fast-sugiyama>=0.5.3,<0.6",
    "tensorboard": "tensorboard>=2.16",
    "joblib": "hydra-joblib-launcher>=1.2",
    "submitit": "hydra-submitit-launcher>=1.2",
    "memray": "memray>=1.13",
}
# The extra that provides each module that we import. Hydra imports the launchers itself.
MODULES = {
    **{name: name for name in ("timm", "transformers", "tensorboard", "memray")},
    **{name: name for name in ("openvino", "executorch")},
    **dict.fromkeys(("soundfile", "soxr", "jiwer"), "speech"),
    "mobius": "transformers",
    "pycocotools": "detection",
}


def missing(extra: str, what: str = "") -> str:
    """The message for a missing extra. `what` names the missing module, if that differs."""
    if extra == "memray" and sys.platform == "win32":
        return "memray does not run on Windows"
    return (
        f"{what or extra} is not installed. It is the extra quantscope[{extra}]. "
        f"Run: {install_command(extra)}"
    )


def install_command(extra: str) -> str:
    """The command names the packages, since a wheel's user has no checkout to install from. It
    also names this interpreter, since the `pip` on the PATH may belong to another one."""
    if importlib.util.find_spec("pip") is not None:
        installer = [sys.executable, "-m", "pip", "install"]
    else:  # uv puts no pip into its environments
        installer = ["uv", "pip", "install", "--python", sys.executable]
    packages = REQUIREMENTS[extra].split()
    if sys.platform == "win32":
        return " ".join([subprocess.list2cmdline(installer), *(f'"{it}"' for it in packages)])
    return shlex.join([*installer, *packages])
