"""The options of `evaluate`."""

from __future__ import annotations

from typing import ClassVar

from pydantic import (
    Field,
)

from pipeline.analysis.options import (
    AnalysisOptions,
    Metrics,
)
from pipeline.models.device_names import DeviceName


class EvaluateOptions(AnalysisOptions):
    """Accuracy, agreement with the reference, output SQNR and size."""

    promised_tables: ClassVar = ("scores",)

    metrics: Metrics = Field(
        default_factory=list,
        description="More columns: `kl`, `cosine`, `mse`, `l1`, or your own `(outputs, targets) "
        "-> number`, called once on all samples. The targets are the labels or, without any, the "
        "reference's outputs",
    )
    output: str | None = Field(None, description="The path of the output to score. Null: the first")
    class_axis: int | None = Field(
        None,
        description="The axis of the argmax. Null: the one that fits the labels, or else the "
        "output's channel axis",
    )
    device: DeviceName | None = Field(
        None, description="Moves every model there. Null: each stays where it is"
    )
