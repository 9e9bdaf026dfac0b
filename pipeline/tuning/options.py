"""The options of `tune`, for its stage and its Python function. They load without torch."""

from __future__ import annotations

from pydantic import Field, PositiveFloat, PositiveInt

from pipeline.analysis.placement.target import Target
from pipeline.core.limits import Bounds
from pipeline.quantize.recipe import Recipe
from pipeline.tasks.options import ScoreMetrics, TaskOption


class TuneOptions(Bounds):
    target: Target | None = Field(
        None,
        description="Goal: against the starting recipe, no layer leaves this "
        "[accelerator](targets.md) and no partition is added. It is an estimate",
    )
    task: TaskOption = "auto"
    metrics: ScoreMetrics = Field(default_factory=list)
    max_seconds: PositiveFloat = Field(
        600.0,
        description="After this no trial is built, and only the search's best is scored on "
        "`holdout`. The starting recipe is always built, and the timing is finished",
    )
    recipe: Recipe = Field(
        default_factory=Recipe,
        description="The [recipe](#recipe) that the search starts from. Its overrides are kept. "
        "For a language model, `int4` takes the place of the default",
    )
    max_tokens: PositiveInt = Field(
        8192,
        description="A language model is calibrated on about so many, and reported on as many. "
        "The search gets half that",
    )
    output: str | None = Field(
        None,
        description="The path of the one output that counts. Null: all for SQNR, and the first "
        "for the other metrics",
    )
    batch_size: PositiveInt | None = Field(None, description="Of the timing. Null: the data's")
    threads: PositiveInt | None = Field(None, description="Of the timing. Null: the run's")
