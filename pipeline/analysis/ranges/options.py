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
    """Lists every quantizer, and checks whether its range fits the data.

    List the float model first, since some checks need it. The table `quantizers` has a row for each
    quantizer, and the findings are raised as follows:

    - `clipping`: clipping alone leaves an SQNR under 20 dB, or under 30 dB with over 1% of the
      values clipped. Inside an integer kernel, where `clipped` is null: 5% of the values are at an
      end of the range.
    - `wide_range`: the values span under 1/16 of the range and under 16 steps.
    - `outlier_channel`: `peak_ratio` is 8 or more, and the other channels get at most 32 steps.
    - With `calibration: gradient`, these three are warnings only if an output is under 15 dB, or if
      the clipping is severe and the outputs are not known to keep 30 dB.
    - `batch_dependent`: a dynamically quantized model gains 6 dB when each sample runs alone. The
      table `batches` has both figures. Measure at the batch size that you will deploy.
    - `float16_overflow`: a value above 65,504 leaves an output under 40 dB. Tensors inside an ONNX
      `If`, `Loop` or `Scan` are checked only as they leave it.

    Masks, NaN and values that an adjacent ReLU removes do not count as clipped. Inside an ONNX
    model, a range that starts at zero is assumed to replace a ReLU.
    """

    reads_layers: ClassVar = True

    channel_axis: ChannelAxis = None


class FeaturemapStatsOptions(WritesFiles):
    """Gives statistics and histograms of the tensors that each layer reads, writes or stores.

    The table `layers` has a row for each tensor. A dump has `weights.safetensors` and a file for
    each batch, with keys such as `conv1`, `conv1/input0`, `relu@1` for a second call, and
    `conv1.weight`. A `folder` that holds an earlier dump is refused.
    """

    reads_layers: ClassVar = True
    promised_tables: ClassVar = ("layers",)
    from_context: ClassVar = ("device", "folder")

    parts: Sequence[Literal["inputs", "outputs", "weights"]] = Field(
        default=("inputs", "outputs", "weights"), min_length=1, description="Which rows to make"
    )
    prefixes: list[str] = Field(
        default_factory=list,
        description="Only layers whose name has one of these prefixes, such as `[layer1.]`. Any "
        "member of a fused group counts",
    )
    types: list[Annotated[str, BeforeValidator(_class_name)]] = Field(
        default_factory=list,
        description="Only layers of these types, such as `[Conv2d, add]`. Any member of a fused "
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
        description="Add the table `channels`, with a row for each `channel`. Weights are split "
        "by output channel",
    )
    channel_axis: ChannelAxis = None
    bins: int = Field(
        default=32,
        ge=0,
        le=MAX_BINS,
        description="The number of bins in each histogram. 0 skips the histograms, and saves a "
        "pass over the data",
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
