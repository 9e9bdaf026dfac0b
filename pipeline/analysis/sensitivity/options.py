"""The options of `sensitivity`."""

from __future__ import annotations

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from pipeline.analysis.options import AnalysisOptions
from pipeline.core.configs.fields import UserCode
from pipeline.core.errors import InputError
from pipeline.tasks.options import TaskOption


class SensitivityOptions(AnalysisOptions):
    """The layers by their effect on the output, with a cause and a remedy for the worst."""

    least_models: ClassVar = 2
    reads_layers: ClassVar = True
    models_help: ClassVar = (
        "The float model, and then PT2E graphs, QDQ files, or any model with rounded weights"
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
        description="The layers are compared on [this many samples](sensitivity.md#fewer-samples) "
        "that stand for all. `auto`: fewer for a larger model. Null: all",
    )
    task: TaskOption = "auto"
    metric: UserCode | None = Field(
        None,
        description="With `exact`: your own `(outputs, targets) -> number`, called as in "
        "`evaluate`. It then orders the rows",
    )
    higher_is_better: bool = Field(True, description="Which way `metric` points")
    output: str | None = Field(
        None, description="The path of the one output that counts. Null: all float outputs"
    )
    advise: bool = Field(
        True, description="Find causes and remedies, which cost about as much as the ranking"
    )
    calibration: Any = Field(
        None,
        description="The samples that remedies are fitted to. Null: each half of `data`, scored "
        "on the other",
    )
    only_language_models: bool = Field(
        False, description="In an experiment, leave the stage out for any other kind of model"
    )
    worst_samples: NonNegativeInt = Field(10, description="Rows of the table `samples`")

    @model_validator(mode="after")
    def _can_use_its_metric(self) -> Self:
        if self.metric is not None and self.method != "exact":
            raise InputError(
                "only the output's SQNR can be estimated. With `metric`, set method: exact"
            )
        return self
