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
        description="A goal: compared with the starting recipe, no more layers fall off this "
        "[accelerator](runtimes.md) and no partition is added. Placement is an estimate",
    )
    task: TaskOption = "auto"
    metrics: ScoreMetrics = Field(default_factory=list)
    max_seconds: PositiveFloat = Field(
        600.0,
        description="The time limit for starting new trials. The starting recipe is always "
        "built, and the best trial is always scored and timed",
    )
    recipe: Recipe = Field(
        default_factory=Recipe,
        description="The [recipe](#recipe) that the search starts from. For a language model, "
        "`int4` replaces the default",
    )
    max_tokens: PositiveInt = Field(
        8192,
        description="For a language model, about how many tokens to calibrate on and to report "
        "on. The search gets half as many",
    )
    output: str | None = Field(
        None,
        description="The path of the one output that counts. Null: all for SQNR, and the first "
        "for the other metrics",
    )
    batch_size: PositiveInt | None = Field(
        None, description="The batch size for timing. Null: the data's"
    )
    threads: PositiveInt | None = Field(None, description="The threads for timing. Null: the run's")
