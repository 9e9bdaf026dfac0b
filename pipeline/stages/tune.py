"""The stage that tunes the recipe."""

from __future__ import annotations

from typing import ClassVar

from pydantic import Field

from pipeline.core.results import Result
from pipeline.stages.base import Context, Outcome, Product, Stage
from pipeline.tuning.options import TuneOptions


class Tune(TuneOptions, Stage):
    """Searches for the fastest quantized model that meets the goals on the run's runtime.

    - The choice goes first by the target and the limits on speed and size, then by the quality
      goals, then by measured speed. A quality goal must hold on both `data` and `holdout`.
    - Given only `data`, it calibrates on 40%, searches on 30% and reports on 30%. Only `holdout`
      needs labels.
    - Your overrides are kept in every trial. For an integer-only target, the noisiest layers get 16
      bits instead of float.
    - With `recipe=int4` it finds the smallest mix of 4 and 8 bits. Otherwise it never goes below 8
      bits. It never turns on weights that can saturate.
    - Speed is measured on this CPU, and says nothing about an accelerator.
    - The tables `goals`, `frontier`, `scores`, `metrics` and `outputs` are measured on `holdout`.
      `trials` has every recipe that was tried, measured on `data`. The summary has `goals_met`.
    - The trial `start` is your recipe, and `post-training` adds the default's algorithms to it.
      Each `price N` has another `activations.noise_for_time`, each `mixed precision N` leaves more
      or fewer layers in float, and each `mix N` is another mix of 4 and 8 bits.
    """

    takes: ClassVar = {"model": Product.FLOAT | Product.DEPLOYED} | dict.fromkeys(
        ("data", "calibration", "holdout"), Product.DATA
    )
    gives: ClassVar = Product.DEPLOYED
    group_options: ClassVar = ("recipe", "target")
    measures_time: ClassVar = True

    model: str = Field(description="The float model to quantize")
    data: str = Field(description="The samples to search on")
    calibration: str | None = Field(
        None, description="The samples to calibrate on. Null: a part of `data`"
    )
    holdout: str | None = Field(
        None, description="The samples to report on. Null: a part of `data`"
    )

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
