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

from pipeline.analysis.scores.options import ShowSamples
from pipeline.core.configs import Options
from pipeline.core.configs.wording import Called
from pipeline.core.errors import InputError, did_you_mean, with_home
from pipeline.core.limits import Limits
from pipeline.models.device_names import DeviceName
from pipeline.models.runtime_names import RuntimeEntry
from pipeline.report.store.names import folder_name
from pipeline.report.views.junit import require_writable
from pipeline.stages.base import Product
from pipeline.stages.registry import KINDS
from pipeline.tasks.options import ScoreMetrics, TaskOption


def _as_entry(device: Any) -> Any:
    return {"name": device} if isinstance(device, str) else device


class Device(Options):
    name: DeviceName


class Settings(Options):
    """These keys are at the root of the config, and apply to the whole run.

    - A `load_model` or `load_data` with no `path` or `factory` takes its group's entry, and its
      own options merge over that.
    - Factories are seeded with `seed`. Other stages are seeded from `seed` and their own id.
    - Config files end in `.yaml` or `.yml`, and are UTF-8 or UTF-16. A file may have 5 MB, 32
      levels and 50,000 values, and an experiment 1,000 stages. A `config.yaml` under
      `--config-dir` is read only with `--config-name config`.
    - Hydra's values resolve, as in `${hydra:runtime.cwd}`. `hydra.run.dir` is refused.
    - A secret is a value under a key such as `token`, `api_key`, `password` or `auth`, or a URL's
      password or signature. `max_new_tokens` and `pad_token` are not secrets. A secret of under 8
      characters is not masked in tables, where it could be a layer's name. A stored config that
      holds `***` is refused until you give that value again.
    - To keep a library's telemetry, set `ORT_DISABLE_TELEMETRY` or `HF_HUB_DISABLE_TELEMETRY` to 0.
    - If your directory has its own `pipeline` module, run `quantscope`, not `python -m pipeline`.
    """

    name: Annotated[str, AfterValidator(folder_name)] = Field(
        description="The report's folder under `output_root`. By default it is the name of the "
        "experiment's file"
    )
    output_root: str = Field("outputs", min_length=1, description="Where reports go")
    seed: int = Field(
        0,
        ge=0,
        lt=2**32,
        description="Seeds the random generators. On the same machine and thread count, one seed "
        "gives the same figures, apart from timings",
    )
    threads: PositiveInt | None = Field(
        None,
        description="How many threads torch and onnxruntime use. Null: one for each physical core",
    )
    cache: bool = Field(
        True,
        description="Reuse the models that earlier runs made. False: neither read nor write the "
        "[cache](ci.md#the-cache)",
    )
    cache_dir: str | None = Field(
        None,
        min_length=1,
        description="The cache's folder, which several output roots may share. Null: `.cache` in "
        "`output_root`",
    )
    cache_limit_gb: float = Field(
        10.0,
        gt=0,
        allow_inf_nan=False,
        description="The cache's size. Beyond it, the least recently used entries are removed",
    )
    fail_on: Literal["never", "error", "warning"] = Field(
        "never", description="Exit with status 3 if there is a finding of at least this severity"
    )
    junit: str | None = Field(
        None,
        min_length=1,
        description="A file for the stages and gates as JUnit XML. A failed gate is a `failure`, "
        "and a failed stage or an unfinished or refused run is an `error`",
    )
    device: Annotated[Device, BeforeValidator(_as_entry), Called("device")] = Field(
        Device(name="cpu"),
        description="[Where](runtimes.md#devices) time and memory are measured. Models are always "
        "made on the CPU",
    )
    runtime: RuntimeEntry = Field(
        {"name": "onnxruntime"},
        description="[What runs](runtimes.md) the ONNX models, by its `name`, with its options",
    )
    # Checked against the stages that it names.
    profiler: Annotated[Any, Called("mapping")] = Field(
        None, description="[A profiler](#profilers) for chosen stages"
    )
    # These are checked as part of the stages that take them.
    model: dict[str, Any] = Field(
        default_factory=dict,
        description="Options of [`load_model`](#load_model), for a stage with neither `path` "
        "nor `factory`",
    )
    data: dict[str, Any] = Field(
        default_factory=dict,
        description="Options of [`load_data`](#load_data), for a stage with neither",
    )
    task: TaskOption = "auto"
    metrics: ScoreMetrics = Field(default_factory=list)
    show_samples: ShowSamples = False
    recipe: str | dict[str, Any] = Field(
        "default", description="The [recipe](#recipe) of stages that name none"
    )
    target: str | dict[str, Any] = Field(
        "example",
        description="The [target](runtimes.md#will-it-run-on-my-chip) of stages that name none. "
        "`example` shows "
        "`bpu_bayes`, with no warnings",
    )
    stages: dict[Any, Any] = Field(
        default_factory=dict, description="The stages by id, each with its `kind` and options"
    )
    # Declared after `stages`, since its validator reads them.
    limits: Limits | None = Field(
        None, description="[Figures](#limits) that the model must meet, or exit 3"
    )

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

    @field_validator("cache_dir")
    @classmethod
    def _have_a_home(cls, path: str | None) -> str | None:
        if path is not None:
            with_home(path)
        return path

    @field_validator("junit")
    @classmethod
    def _name_a_file(cls, path: str | None) -> str | None:
        if path is not None:
            require_writable(Path(path))
        return path


def _is_model(stage: Any) -> bool:
    """Whether a stage may give a model. An unknown kind counts, and is reported elsewhere."""
    kind = str(stage.get("kind")) if isinstance(stage, Mapping) else ""
    if kind not in KINDS:
        return "." not in kind
    return KINDS[kind].product(stage) not in (Product.RESULT, Product.DATA)
