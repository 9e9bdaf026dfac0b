"""The stages that find the layers to blame, and tune the recipe."""

from __future__ import annotations

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from pipeline.analysis.metric_options import require_exact_for
from pipeline.analysis.placement.target import Target
from pipeline.quantize.recipe import Recipe
from pipeline.results import Result
from pipeline.stages.analyses import Analysis
from pipeline.stages.base import Context, Outcome, Product, Stage, UserCode
from pipeline.stages.making import random_input_findings


class Sensitivity(Analysis):
    """The layers by their effect on the output, with a cause and a remedy for the worst."""

    takes: ClassVar = {**Analysis.takes, "calibration": Product.DATA}

    models: list[str] = Field(
        min_length=2, description="The float model, and then PT2E graphs or QDQ ONNX files"
    )
    method: Literal["estimate", "exact"] = Field(
        "estimate", description="`exact` measures every row"
    )
    top: PositiveInt = Field(5, description="How many layers are measured and get advice")
    probes: PositiveInt = Field(
        2, description="Backward passes for each batch. More make the estimates steadier"
    )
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
    calibration: str | None = Field(
        None,
        description="The samples that remedies are fitted to. Null: each half of `data`, scored "
        "on the other",
    )
    worst_samples: NonNegativeInt = Field(10, description="Rows of the table `samples`")

    @model_validator(mode="after")
    def _can_use_its_metric(self) -> Self:
        require_exact_for(self.metric, self.method)
        return self

    def options(self, context: Context) -> dict[str, Any]:
        return super().options(context) | {
            "calibration": context.values.get(self.calibration or "")
        }


class Tune(Stage):
    """The quantized ONNX model that best meets the goals."""

    takes: ClassVar = {"model": Product.FLOAT} | dict.fromkeys(
        ("data", "calibration", "holdout"), Product.DATA
    )
    gives: ClassVar = Product.ONNX
    group_options: ClassVar = ("recipe", "target")
    optional_groups: ClassVar = ("target",)
    measures_time: ClassVar = True

    model: str = Field(description="The model to quantize")
    data: str = Field(description="The samples to search on")
    min_sqnr_db: float | None = Field(
        None,
        description="Goal: the worst float output has this SQNR. With no goal of quality, it aims "
        "at [`ship`](reports.md#decisions)",
    )
    min_agreement: float | None = Field(
        None, ge=0, le=1, description="Goal: this share of the predictions are the float model's"
    )
    max_accuracy_drop: float | None = Field(
        None,
        ge=0,
        le=1,
        description="Goal: accuracy falls by no more than this fraction, so 0.01 is one point. "
        "It needs labels",
    )
    min_speedup: PositiveFloat | None = Field(
        None,
        description="Goal: the lower end of the speed-up over the float ONNX model, on this CPU",
    )
    target: Target | None = Field(
        None,
        description="Goal: against the starting recipe, no layer leaves this "
        "[accelerator](targets.md) and no partition is added. It is an estimate",
    )
    max_seconds: PositiveFloat = Field(
        600.0,
        description="No new step starts after this. The starting recipe is always built, and a "
        "step under way, the timing and the report are finished",
    )
    recipe: Recipe = Field(
        description="The [recipe](#recipe) that the search starts from. Its overrides are kept"
    )
    calibration: str | None = Field(
        None, description="The samples to calibrate on. Null: cut from `data`"
    )
    holdout: str | None = Field(None, description="The samples to report on. Null: cut from `data`")
    output: str | None = Field(
        None,
        description="The path of the one output that counts. Null: all for SQNR, and the first "
        "for agreement and accuracy",
    )
    batch_size: PositiveInt | None = Field(None, description="Of the timing. Null: the data's")
    threads: PositiveInt | None = Field(None, description="Of the timing. Null: the run's")

    def run(self, context: Context) -> Outcome:
        from pipeline.tuning.tune import tune

        options = {name: value for name, value in self if name != "kind"}
        options |= {edge: context.values.get(options[edge] or "") for edge in self.takes}
        tuned = tune(**options, folder=context.folder, name=context.stage_id)
        random = random_input_findings(options["calibration"] or options["data"], context)
        return Outcome(
            Result(**dict(tuned) | {"findings": [*tuned.findings, *random]}), tuned.model
        )
