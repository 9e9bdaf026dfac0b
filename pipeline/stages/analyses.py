"""The stages that analyse. Each hands its options to the function of the same name."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    ConfigDict,
    Field,
    PositiveInt,
    field_validator,
    model_validator,
)

from pipeline import plugins
from pipeline.analysis.metric_options import MAX_BINS, Threshold, bounds_of, user_metrics
from pipeline.analysis.placement.target import Target
from pipeline.errors import InputError, did_you_mean
from pipeline.results import Finding, Result
from pipeline.stages.base import (
    Context,
    DeviceName,
    NameOrUserCode,
    Outcome,
    Product,
    Stage,
    UserCode,
)


class Analysis(Stage):
    """Calls `function(models, data, **options)`, with the models by stage id."""

    takes: ClassVar = {"models": Product.MODEL, "data": Product.DATA}

    models: list[str] = Field(min_length=1)
    data: str

    def function_path(self) -> str:
        return f"pipeline.{self.kind}"

    def options(self, context: Context) -> dict[str, Any]:
        return {name: value for name, value in self if name not in ("kind", "models", "data")}

    def run(self, context: Context) -> Outcome:
        models: dict[str, Any] = {}
        for name in self.models:  # a model may be held against itself, as a control
            repeats = sum(key.partition("#")[0] == name for key in models)
            models[f"{name}#{repeats}" if repeats else name] = context.values[name]
        function = plugins.function_of(self.function_path())
        result = function(models, context.values[self.data], **self.options(context))
        if not isinstance(result, Result):
            found = type(result).__name__
            raise InputError(f"{self.function_path()} must return a pipeline.Result, not a {found}")
        return Outcome(_under_stage_ids(result) if len(models) > len(set(self.models)) else result)


def _under_stage_ids(result: Result) -> Result:
    """Rows and findings name the stage that made a model, also when it is listed twice."""

    def renamed(fields: dict[str, Any]) -> dict[str, Any]:
        named = (key for key in ("model", "reference") if isinstance(fields.get(key), str))
        return fields | {key: fields[key].partition("#")[0] for key in named}

    tables = {name: list(map(renamed, rows)) for name, rows in result.tables.items()}
    findings = [Finding(**renamed(dict(finding))) for finding in result.findings]
    return result.model_copy(update={"tables": tables, "findings": findings})


class UserAnalysis(Analysis):
    """A `kind` that is a dotted path. Its function checks its own options when it runs."""

    model_config = ConfigDict(extra="allow")

    @field_validator("kind")
    @classmethod
    def _is_importable(cls, kind: str) -> str:
        plugins.require_module(kind)
        return kind

    def function_path(self) -> str:
        return self.kind


class CheckShared(Analysis):
    is_leaf: UserCode | None = None


class CheckFused(Analysis):
    verify: bool = True


class CheckQuantizers(Analysis):
    channel_axis: int | None = None


class _WritesFiles(Analysis):
    tensorboard: bool = False
    folder: str | None = None  # None: the stage's own

    @field_validator("tensorboard")
    @classmethod
    def _is_installed(cls, wanted: bool) -> bool:
        if wanted:
            plugins.require_module("tensorboard.summary")
        return wanted

    def options(self, context: Context) -> dict[str, Any]:
        return super().options(context) | {"folder": self.folder or context.folder}


class FeaturemapStats(_WritesFiles):
    promised_tables: ClassVar = ("layers",)

    parts: Sequence[Literal["inputs", "outputs", "weights"]] = Field(
        default=("inputs", "outputs", "weights"), min_length=1
    )
    prefixes: list[str] = Field(default_factory=list)
    types: list[str] = Field(default_factory=list)
    skip_identities: bool = False
    keep_integers: bool = False
    per_channel: bool = False
    channel_axis: int | None = None
    bins: int = Field(default=32, ge=0, le=MAX_BINS)
    statistics: list[UserCode] = Field(default_factory=list)
    device: DeviceName | None = None  # None: the `device` group's
    dump: list[str] = Field(default_factory=list)

    def options(self, context: Context) -> dict[str, Any]:
        return super().options(context) | {"device": self.device or context.device}


class _Comparison(Analysis):
    models: list[str] = Field(min_length=2)
    against: Literal["first", "previous"] = "first"
    metrics: list[NameOrUserCode] = Field(default_factory=list)

    @field_validator("metrics")
    @classmethod
    def _are_known(cls, metrics: list[Any]) -> list[Any]:
        user_metrics(metrics)
        return metrics


class CompareWeights(_Comparison, _WritesFiles):
    pass


class FeaturemapSimilarity(_Comparison):
    promised_tables: ClassVar = ("layers", "outputs", "unmatched")

    thresholds: dict[str, Threshold] | None = None
    local: bool = True
    devices: dict[str, DeviceName] | None = None
    channel_axis: int | None = None
    samples: Annotated[list[int | str], Field(min_length=1)] | None = None
    worst_samples: PositiveInt | None = None

    @model_validator(mode="after")
    def _names_are_known(self) -> Self:
        bounds_of(self.thresholds or {}, self.metrics)
        for name in self.devices or {}:
            if name.partition("#")[0] not in self.models:
                raise InputError(
                    f"`devices` names '{name}', which is not in `models`. "
                    f"{did_you_mean(name, self.models)}"
                )
        return self


class Evaluate(Analysis):
    promised_tables: ClassVar = ("scores",)

    metrics: list[UserCode] = Field(default_factory=list)
    output: str | None = None
    class_axis: int | None = None
    device: DeviceName | None = None


class DeployDevice(Analysis):
    group_options: ClassVar = ("target",)

    target: Target
    batch_size: PositiveInt = 1
    opt_in: list[str] = Field(default_factory=list)
    require_graph: bool = True
