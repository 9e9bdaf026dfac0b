"""The root of the config."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PositiveInt,
    ValidationInfo,
    field_validator,
)

from pipeline.configs import Options
from pipeline.errors import InputError, did_you_mean
from pipeline.report.gates import Limits
from pipeline.report.junit import require_writable
from pipeline.report.names import folder_name
from pipeline.stages.base import DeviceName, Product
from pipeline.stages.registry import KINDS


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
    junit: str | None = Field(None, min_length=1)
    device: Annotated[Device, BeforeValidator(_as_entry)] = Device(name="cpu")
    profiler: Any = None  # checked against the stages that it names
    # These are checked as part of the stages that take them.
    model: dict[str, Any] = Field(default_factory=dict)
    data: dict[str, Any] = Field(default_factory=dict)
    recipe: str | dict[str, Any] = "default"
    target: str | dict[str, Any] = "bpu_bayes"
    stages: dict[Any, Any] = Field(default_factory=dict)
    limits: Limits | None = None  # after `stages`, which its check reads

    @field_validator("limits")
    @classmethod
    def _name_a_model(cls, limits: Limits | None, info: ValidationInfo) -> Limits | None:
        models = [
            str(key) for key, stage in info.data.get("stages", {}).items() if _is_model(stage)
        ]
        if limits and limits.model is not None and limits.model not in models:
            hint = did_you_mean(limits.model, models)
            raise InputError(f"`model` is '{limits.model}', which no stage makes. {hint}")
        return limits

    @field_validator("junit")
    @classmethod
    def _name_a_file(cls, path: str | None) -> str | None:
        if path is not None:
            require_writable(Path(path))
        return path


def _is_model(stage: Any) -> bool:
    """A stage of no known kind may be one. Its own fault is reported elsewhere."""
    kind = str(stage.get("kind")) if isinstance(stage, Mapping) else ""
    if kind not in KINDS:
        return "." not in kind
    return KINDS[kind].product(stage) not in (Product.RESULT, Product.DATA)
