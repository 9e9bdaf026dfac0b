"""The options of `evaluate`."""

from __future__ import annotations

from typing import Annotated, ClassVar

from pydantic import Field, NonNegativeInt

from pipeline.analysis.options import ProviderChoice
from pipeline.models.device_names import DeviceName
from pipeline.tasks.options import ScoreMetrics, TaskOption

ShowSamples = Annotated[
    bool,
    Field(
        description="Put the pictures or texts of the last model's [worst "
        "samples](reports.md#worst-samples) in the report, which then holds your data"
    ),
]
NEW_TOKENS = 24


class EvaluateOptions(ProviderChoice):
    """The task's metrics and your own, output SQNR and size."""

    promised_tables: ClassVar = ("scores", "metrics")

    task: TaskOption = "auto"
    metrics: ScoreMetrics = Field(default_factory=list)
    output: str | None = Field(None, description="The path of the output to score. Null: the first")
    class_axis: int | None = Field(
        None,
        description="The axis of the argmax. Null: the one that fits the labels, or else the "
        "output's channel axis",
    )
    show_samples: ShowSamples = False
    new_tokens: NonNegativeInt = Field(
        NEW_TOKENS,
        description="Of each [continuation](tasks.md#language-models) of a language model",
    )
    device: DeviceName | None = Field(
        None, description="Moves every model there. Null: each stays where it is"
    )
