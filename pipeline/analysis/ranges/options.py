"""The options of the analyses of ranges."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from pipeline.analysis.options import (
    AnalysisOptions,
    ChannelAxis,
    Device,
    WritesFiles,
)
from pipeline.core.configs.fields import UserCode
from pipeline.core.errors import InputError
from pipeline.metrics.options import MAX_BINS


def _class_name(given: Any) -> Any:
    return given.__name__ if isinstance(given, type) else given


class CheckQuantizersOptions(AnalysisOptions):
    """Every quantizer, and whether its range fits the data."""

    reads_layers: ClassVar = True

    channel_axis: ChannelAxis = None


class FeaturemapStatsOptions(WritesFiles):
    """Statistics and histograms of the tensors that each layer reads, writes or stores."""

    reads_layers: ClassVar = True
    promised_tables: ClassVar = ("layers",)
    from_context: ClassVar = ("device", "folder")

    parts: Sequence[Literal["inputs", "outputs", "weights"]] = Field(
        default=("inputs", "outputs", "weights"), min_length=1, description="Which rows to make"
    )
    prefixes: list[str] = Field(
        default_factory=list,
        description="Only layers whose name starts so, such as `[layer1.]`. Any member of a "
        "fused group counts",
    )
    types: list[Annotated[str, BeforeValidator(_class_name)]] = Field(
        default_factory=list,
        description="Only layers of such a type, such as `[Conv2d, add]`. Any member of a fused "
        "group counts",
    )
    skip_identities: bool = Field(
        False, description="Leave out Identity and Dropout, which only eager models keep"
    )
    keep_integers: bool = Field(
        False,
        description="Describe and dump quantized tensors as their integers. Dynamic and "
        "blockwise ones stay float",
    )
    per_channel: bool = Field(
        False,
        description="Add table `channels`, with a row for each `channel`. Weights go by output "
        "channel",
    )
    channel_axis: ChannelAxis = None
    bins: int = Field(
        default=32,
        ge=0,
        le=MAX_BINS,
        description="Of each histogram. They take a second pass over the data, which 0 saves",
    )
    statistics: list[UserCode] = Field(
        default_factory=list,
        description="Your own `(tensor) -> number`. It sees one sample at a time, and its "
        "column is the mean",
    )
    device: Device = None
    dump: list[str] = Field(
        default_factory=list,
        description="Globs of layers whose tensors are saved under `tensors/MODEL/`",
    )

    @model_validator(mode="after")
    def _has_histograms_to_write(self) -> Self:
        if self.tensorboard and not self.bins:
            raise InputError("`tensorboard` writes histograms, so `bins` must not be 0")
        return self
