"""The stages that analyse. Each hands its options to the function of the same name."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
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
from pipeline.stages import shared_options as shared
from pipeline.stages.base import (
    Context,
    DeviceName,
    NameOrUserCode,
    Outcome,
    Product,
    Stage,
    UserCode,
)


def _known(metrics: list[Any]) -> list[Any]:
    user_metrics(metrics)
    return metrics


Metrics = Annotated[list[NameOrUserCode], AfterValidator(_known)]


class Analysis(Stage):
    """Calls `function(models, data, **options)`, with the models by stage id."""

    takes: ClassVar = {"models": Product.MODEL, "data": Product.DATA}
    # The options for which null stands for the context's field of the same name.
    from_context: ClassVar[tuple[str, ...]] = ()

    models: list[str] = Field(
        min_length=1, description="Where it compares, the first is the reference"
    )
    data: str = Field(description="The samples to run")

    def function_path(self) -> str:
        return f"pipeline.{self.kind}"

    def options(self, context: Context) -> dict[str, Any]:
        own = {name: value for name, value in self if name not in ("kind", "models", "data")}
        return own | {name: own[name] or getattr(context, name) for name in self.from_context}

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

    def run(self, context: Context) -> Outcome:
        from pipeline.report.views import can_show

        result = super().run(context).result
        # Under a built-in kind's name, other columns than that kind's would cost the page.
        return Outcome(
            result if can_show(result) else result.model_copy(update={"kind": self.kind})
        )


class CheckShared(Analysis):
    """Modules that are called more than once, or never."""

    is_leaf: UserCode | None = Field(
        None,
        description="Your own `(module) -> bool`, in place of the rule that a leaf has no children",
    )


class CheckFused(Analysis):
    """What can be fused, what is fused already, and what blocks the rest."""

    verify: bool = Field(
        True, description="Fuse a copy of each float model, and compare the outputs on all the data"
    )


class CheckQuantizers(Analysis):
    """Every quantizer, and whether its range fits the data."""

    channel_axis: shared.ChannelAxis = None


class _WritesFiles(Analysis):
    from_context: ClassVar[tuple[str, ...]] = ("folder",)

    tensorboard: bool = Field(
        False, description="Write histograms under `tensorboard/`. Needs the `tensorboard` extra"
    )
    folder: shared.Folder = None

    @field_validator("tensorboard")
    @classmethod
    def _is_installed(cls, wanted: bool) -> bool:
        if wanted:
            plugins.require_module("tensorboard.summary")
        return wanted


class FeaturemapStats(_WritesFiles):
    """Statistics and histograms of the tensors that each layer reads, writes or stores."""

    promised_tables: ClassVar = ("layers",)
    from_context: ClassVar = ("device", "folder")

    parts: Sequence[Literal["inputs", "outputs", "weights"]] = Field(
        default=("inputs", "outputs", "weights"), min_length=1, description="Which rows to make"
    )
    prefixes: list[str] = Field(
        default_factory=list,
        description="Only layers whose name starts so, such as `[layer1.]`. Any member of a "
        "fused group counts",
    )
    types: list[str] = Field(
        default_factory=list,
        description="Only layers of such a type, such as `[Conv2d, add]`. Any member of a fused "
        "group counts",
    )
    skip_identities: bool = Field(
        False, description="Leave out Identity and Dropout, which only eager models keep"
    )
    keep_integers: bool = Field(
        False,
        description="Describe and dump quantized tensors as their integers. Dynamic and "
        "blockwise ones stay float",
    )
    per_channel: bool = Field(
        False,
        description="Add table `channels`, with a row for each `channel`. Weights go by output "
        "channel",
    )
    channel_axis: shared.ChannelAxis = None
    bins: int = Field(
        default=32,
        ge=0,
        le=MAX_BINS,
        description="Of each histogram. They take a second pass over the data, which 0 saves",
    )
    statistics: list[UserCode] = Field(
        default_factory=list,
        description="Your own `(tensor) -> number`. It sees one sample at a time, and its "
        "column is the mean",
    )
    device: shared.Device = None
    dump: list[str] = Field(
        default_factory=list,
        description="Globs of layers whose tensors are saved under `tensors/MODEL/`",
    )


class _Comparison(Analysis):
    models: list[str] = Field(min_length=2, description="Two or more. The first is the reference")
    against: Literal["first", "previous"] = Field(
        "first",
        description="`previous` holds each model against the one before it, to show which step "
        "lost accuracy",
    )
    metrics: Metrics = Field(
        default_factory=list,
        description="More columns: `kl`, or your own `(reference, candidate) -> number`",
    )


class CompareWeights(_Comparison, _WritesFiles):
    """The error of each stored tensor."""


class FeaturemapSimilarity(_Comparison):
    """The error at each layer's output, accumulated and the layer's own."""

    promised_tables: ClassVar = ("layers", "outputs", "unmatched")

    thresholds: dict[str, Threshold] | None = Field(
        None,
        description="A floor or ceiling for any metric, beside [the "
        "defaults](analyses.md#thresholds): `{cosine: 0.99, max_steps: 20}`. For "
        "your own: `{peak: {max: 0.1}}`. A null entry switches a default off",
    )
    local: bool = Field(
        True, description="Measure each layer's own error, at the cost of one more pass"
    )
    devices: dict[str, DeviceName] | None = Field(
        None,
        description='A device for each model. With `models: [float, float]`, `{"float#1": '
        "cuda}` compares CPU with GPU",
    )
    channel_axis: shared.ChannelAxis = None
    samples: Annotated[list[int | str], Field(min_length=1)] | None = Field(
        None, description="Only the samples with these indices or file names"
    )
    worst_samples: PositiveInt | None = Field(
        None, description="Only so many samples, on which the last model is furthest from the first"
    )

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
    """Accuracy, agreement with the reference, output SQNR and size."""

    promised_tables: ClassVar = ("scores",)

    metrics: Metrics = Field(
        default_factory=list,
        description="More columns: `kl`, `cosine`, `mse`, `l1`, or your own `(outputs, targets) "
        "-> number`, called once on all samples. The targets are the labels or, without any, the "
        "reference's outputs",
    )
    output: str | None = Field(None, description="The path of the output to score. Null: the first")
    class_axis: int | None = Field(
        None,
        description="The axis of the argmax. Null: the one that fits the labels, or else the "
        "output's channel axis",
    )
    device: DeviceName | None = Field(
        None, description="Moves every model there. Null: each stays where it is"
    )


class DeployDevice(Analysis):
    """An estimate of which layers an accelerator takes."""

    group_options: ClassVar = ("target",)

    target: Target = Field(description="The accelerator's [rules](targets.md#your-own-target)")
    batch_size: PositiveInt = Field(
        1, description="The length of an open batch axis. A file's fixed one stays"
    )
    opt_in: list[str] = Field(
        default_factory=list,
        description="Operator types or layer globs that the compiler is asked to move, such as "
        "`[Softmax]`",
    )
    require_graph: bool = Field(
        True,
        description="Whether a model that gives no ONNX graph is an error. Otherwise it gets "
        "the note `not_placed`",
    )
