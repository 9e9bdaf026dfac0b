"""The stage that tunes the recipe."""

from __future__ import annotations

from typing import ClassVar

from pydantic import Field

from pipeline.core.results import Result
from pipeline.stages.base import Context, Outcome, Product, Stage
from pipeline.tuning.options import TuneOptions


class Tune(TuneOptions, Stage):
    """The quantized model that best meets the goals, on the run's runtime."""

    takes: ClassVar = {"model": Product.FLOAT | Product.DEPLOYED} | dict.fromkeys(
        ("data", "calibration", "holdout"), Product.DATA
    )
    gives: ClassVar = Product.DEPLOYED
    group_options: ClassVar = ("recipe", "target")
    measures_time: ClassVar = True

    model: str = Field(description="The float model to quantize")
    data: str = Field(description="The samples to search on")
    calibration: str | None = Field(
        None, description="The samples to calibrate on. Null: cut from `data`"
    )
    holdout: str | None = Field(None, description="The samples to report on. Null: cut from `data`")

    def run(self, context: Context) -> Outcome:
        from pipeline.tuning.tune import tune

        options = {name: value for name, value in self if name != "kind"}
        options |= {edge: context.values.get(options[edge] or "") for edge in self.takes}
        options["target"] = None if self.target and self.target.example else self.target
        options["model"] = context.model(self.model)
        tuned = tune(
            **options, runtime=context.runtime, folder=context.folder, name=context.stage_id
        )
        return Outcome(Result(**dict(tuned)), tuned.model)
