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
    takes: ClassVar = {**Analysis.takes, "calibration": Product.DATA}

    models: list[str] = Field(min_length=2)
    method: Literal["estimate", "exact"] = "estimate"
    top: PositiveInt = 5
    probes: PositiveInt = 2
    metric: UserCode | None = None
    higher_is_better: bool = True
    output: str | None = None
    advise: bool = True
    calibration: str | None = None
    worst_samples: NonNegativeInt = 10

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

    model: str
    data: str
    min_sqnr_db: float | None = None
    min_agreement: float | None = Field(None, ge=0, le=1)
    max_accuracy_drop: float | None = Field(None, ge=0, le=1)
    min_speedup: PositiveFloat | None = None
    target: Target | None = None
    max_seconds: PositiveFloat = 600.0
    recipe: Recipe
    calibration: str | None = None
    holdout: str | None = None
    output: str | None = None
    batch_size: PositiveInt | None = None
    threads: PositiveInt | None = None

    def run(self, context: Context) -> Outcome:
        from pipeline.tuning.tune import tune

        options = {name: value for name, value in self if name != "kind"}
        options |= {edge: context.values.get(options[edge] or "") for edge in self.takes}
        tuned = tune(**options, folder=context.folder, name=context.stage_id)
        random = random_input_findings(options["calibration"] or options["data"], context)
        return Outcome(
            Result(**dict(tuned) | {"findings": [*tuned.findings, *random]}), tuned.model
        )
