"""The options of the comparisons."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal, Self

from pydantic import (
    Field,
    PositiveInt,
    model_validator,
)

from pipeline.analysis.options import (
    AnalysisOptions,
    ChannelAxis,
    Metrics,
    WritesFiles,
)
from pipeline.core.errors import InputError, did_you_mean
from pipeline.metrics.options import Threshold, bounds_of
from pipeline.models.device_names import DeviceName
from pipeline.tasks.options import TaskOption


class _Comparison(AnalysisOptions):
    least_models: ClassVar = 2
    reads_layers: ClassVar = True
    models_help: ClassVar = "Two or more. The first is the reference"

    against: Literal["first", "previous"] = Field(
        "first",
        description="`previous` holds each model against the one before it, to show which step "
        "lost accuracy",
    )
    metrics: Metrics = Field(
        default_factory=list,
        description="More columns: `kl`, or your own `(reference, candidate) -> number`",
    )


class CompareWeightsOptions(_Comparison, WritesFiles):
    """The error of each stored tensor."""


class FeaturemapSimilarityOptions(_Comparison):
    """The error at each layer's output, accumulated and the layer's own."""

    promised_tables: ClassVar = ("layers", "outputs", "unmatched")
    has_layer_metrics: ClassVar = True  # so the run's `metrics`, which score outputs, stay out

    task: TaskOption = "auto"
    thresholds: dict[str, Threshold] | None = Field(
        None,
        description="A floor or ceiling for any metric, beside [the "
        "defaults](analyses.md#thresholds): `{cosine: 0.99, max_steps: 20}`. For "
        "your own: `{peak: {max: 0.1}}`. A null entry switches a default off",
    )
    local: bool | Literal["estimate"] = Field(
        True,
        description="Measure each layer's own error, at the cost of one more pass. `estimate` "
        "takes [a part of the batches](metrics.md#a-layers-own-error) if no layer looks wrong",
    )
    devices: dict[str, DeviceName] | None = Field(
        None,
        description='A device for each model. With `models: [float, float]`, `{"float#1": '
        "cuda}` compares CPU with GPU",
    )
    channel_axis: ChannelAxis = None
    samples: Annotated[list[int | str], Field(min_length=1)] | None = Field(
        None, description="Only the samples with these indices or file names"
    )
    worst_samples: PositiveInt | None = Field(
        None, description="Only so many samples, on which the last model is furthest from the first"
    )

    @model_validator(mode="after")
    def _names_are_known(self) -> Self:
        bounds_of(self.thresholds or {}, self.metrics)
        return self

    def check_models(self, names: Sequence[str]) -> None:
        for name in self.devices or {}:
            if name not in names and name.partition("#")[0] not in names:
                raise InputError(
                    f"`devices` names '{name}', which is not in `models`. "
                    f"{did_you_mean(name, names)}"
                )
