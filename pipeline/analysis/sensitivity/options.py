"""The options of `sensitivity`."""

from __future__ import annotations

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from pipeline.analysis.options import AnalysisOptions
from pipeline.core.configs.fields import UserCode
from pipeline.core.errors import InputError
from pipeline.tasks.options import TaskOption


class SensitivityOptions(AnalysisOptions):
    """Ranks the layers by their effect on the output, with a cause and a remedy for the worst.

    - The tables are `layers`, `advice` with [the causes](accuracy.md#1-rank-the-layers), and
      `samples`, the samples with the largest error.
    - `sensitive_layer` is a warning if one layer alone ruins an output or leaves it under 10 dB.
      For a cause other than ordinary rounding the limit is 20 dB, or 30 dB if its remedy gains 3
      dB. For a language model it is a KL of 0.05 that is also a third of all layers' sum.
    - The remedy is the fastest one that the runtime supports and that gains at least half as many
      decibels as the best. Gains are measured in simulation.
    - Quantizers must be able to be switched off one by one. So eager modules with quantized
      activations, and files with operators such as `QLinearConv` or with quantizers inside a loop,
      are refused.
    - Weights are ranked only if their float values are known, from the first model or from
      `model.float_weights`.
    """

    least_models: ClassVar = 2
    reads_layers: ClassVar = True
    models_help: ClassVar = (
        "The float model, followed by PT2E graphs, QDQ files, or models in which only the "
        "weights are quantized"
    )
    data_options: ClassVar = ("calibration",)

    method: Literal["estimate", "exact"] = Field(
        "estimate", description="`exact` measures every row"
    )
    top: PositiveInt = Field(5, description="How many layers are measured and get advice")
    probes: PositiveInt = Field(
        2, description="Backward passes for each batch. More make the estimates steadier"
    )
    max_samples: PositiveInt | Literal["auto"] | None = Field(
        None,
        description="Rank the layers on [a subset of this size](methods.md#sensitivity). "
        "`auto`: at least 16, fewer for a larger model, and all if a warning is in doubt. Null: "
        "all",
    )
    task: TaskOption = "auto"
    metric: UserCode | None = Field(
        None,
        description="With `method: exact`, rank by your own `(outputs, targets) -> number`, "
        "called as in `evaluate`",
    )
    higher_is_better: bool = Field(True, description="Whether a higher `metric` is better")
    output: str | None = Field(
        None, description="The path of the one output that counts. Null: all float outputs"
    )
    advise: bool = Field(
        True, description="Find causes and remedies, which cost about as much as the ranking"
    )
    calibration: Any = Field(
        None,
        description="The samples that remedies are fitted to. Null: fit to each half of `data`, "
        "and score on the other half",
    )
    only_language_models: bool = Field(
        False, description="In an experiment, skip the stage unless the model is a language model"
    )
    worst_samples: NonNegativeInt = Field(10, description="How many rows the table `samples` has")

    @model_validator(mode="after")
    def _can_use_its_metric(self) -> Self:
        if self.metric is not None and self.method != "exact":
            raise InputError(
                "only the output's SQNR can be estimated. With `metric`, set method: exact"
            )
        return self
