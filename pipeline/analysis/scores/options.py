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
        description="Puts the pictures or texts of the last model's worst samples in the report. "
        "The report then contains your data"
    ),
]
NEW_TOKENS = 24


class EvaluateOptions(ProviderChoice):
    """Scores each model by its [task](#tasks), and measures its output error and size.

    - The table `scores` has a row for each model, and `metrics` a row for each model and metric.
      `outputs` has the error of every output, `other_outputs` that of the unscored ones, and
      `worst_samples` the samples that changed most.
    - A channel is *ruined* if it is under 6 dB and also 10 dB under the whole output (25 dB if it
      has fewer than 30 values). Constant channels are ignored, and probabilities that seldom rise
      are judged together.
    - Padding is left out if the data has an `attention_mask` or `input_mask`, in tensors of shape
      (samples, positions, features).
    """

    promised_tables: ClassVar = ("scores", "metrics")

    task: TaskOption = "auto"
    metrics: ScoreMetrics = Field(default_factory=list)
    output: str | None = Field(
        None, description="The path of the output to score. Null: the first output"
    )
    class_axis: int | None = Field(
        None,
        description="The axis of the output that holds the classes. Null: the axis that fits the "
        "labels, or else the output's channel axis",
    )
    show_samples: ShowSamples = False
    new_tokens: NonNegativeInt = Field(
        NEW_TOKENS,
        description="How many tokens a language model writes after each prompt in the table "
        "`continuations`",
    )
    device: DeviceName | None = Field(
        None, description="Moves every model to this device. Null: each model stays where it is"
    )
