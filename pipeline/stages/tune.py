"""The stage that tunes the recipe."""

from __future__ import annotations

from typing import ClassVar

from pydantic import Field, PositiveFloat, PositiveInt

from pipeline.analysis.placement.target import Target
from pipeline.core.results import Result
from pipeline.quantize.recipe import Recipe
from pipeline.stages.base import Context, Outcome, Product, Stage
from pipeline.stages.making import random_input_findings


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
