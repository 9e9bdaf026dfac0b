"""The root of the config."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt

from pipeline.configs import Options
from pipeline.errors import InputError
from pipeline.report.gates import Limits
from pipeline.stages.base import DeviceName

_FOLDER_NAME = re.compile(r"\w[\w.-]{0,99}")


def folder_name(name: str) -> str:
    """Experiment names and stage ids become folders, and must stay inside the output root."""
    if not _FOLDER_NAME.fullmatch(name) or name == "index.html":
        raise InputError(
            f"{name!r} cannot name a folder. Use up to 100 letters, digits, '_', '-' and '.', "
            "and start with a letter or digit."
        )
    return name


def _as_entry(device: Any) -> Any:
    return {"name": device} if isinstance(device, str) else device


class Device(Options):
    name: DeviceName


class Settings(Options):
    name: Annotated[str, AfterValidator(folder_name)]
    output_root: str = Field("outputs", min_length=1)
    seed: int = Field(0, ge=0, lt=2**32)
    threads: PositiveInt | None = None
    cache: bool = True
    cache_dir: str | None = Field(None, min_length=1)
    cache_limit_gb: float = Field(10.0, gt=0, allow_inf_nan=False)
    fail_on: Literal["never", "error", "warning"] = "never"
    limits: Limits | None = None
    device: Annotated[Device, BeforeValidator(_as_entry)] = Device(name="cpu")
    profiler: Any = None  # checked against the stages that it names
    # These are checked as part of the stages that take them.
    model: dict[str, Any] = Field(default_factory=dict)
    data: dict[str, Any] = Field(default_factory=dict)
    recipe: str | dict[str, Any] = "default"
    target: str | dict[str, Any] = "bpu_bayes"
    stages: dict[Any, Any] = Field(default_factory=dict)
