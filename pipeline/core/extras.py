"""The optional packages, and how to tell a user who lacks one."""

from __future__ import annotations

import importlib.util
import shlex
import subprocess
import sys

# As in pyproject.toml. A test holds the two together.
REQUIREMENTS = {
    "timm": "timm>=1.0",
    "transformers": "transformers>=4.45",
    "tensorboard": "tensorboard>=2.16",
    "joblib": "hydra-joblib-launcher>=1.2",
    "submitit": "hydra-submitit-launcher>=1.2",
    "memray": "memray>=1.13",
}
# Those that code imports by the extra's own name. The launchers are Hydra's to find.
MODULES = ("timm", "transformers", "tensorboard", "memray")


def missing(extra: str, what: str = "") -> str:
    """The refusal for `what`, which is the extra itself unless it is named."""
    if extra == "memray" and sys.platform == "win32":
        return "memray does not run on Windows"
    return (
        f"{what or extra} is not installed. It is the extra quantscope[{extra}]. "
        f"Run: {install_command(extra)}"
    )


def install_command(extra: str) -> str:
    """It names the package, since a wheel's user has no checkout to install the extra from, and
    this Python, since the `pip` on the PATH may be another's."""
    if importlib.util.find_spec("pip") is not None:
        installer = [sys.executable, "-m", "pip", "install"]
    else:  # uv puts no pip into its environments
        installer = ["uv", "pip", "install", "--python", sys.executable]
    if sys.platform == "win32":
        return f'{subprocess.list2cmdline(installer)} "{REQUIREMENTS[extra]}"'
    return shlex.join([*installer, REQUIREMENTS[extra]])
