"""The options of the comparisons."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal, Self

from pydantic import (
    Field,
    PositiveInt,
    model_validator,
)

from pipeline.analysis.options import (
    AnalysisOptions,
    ChannelAxis,
    Metrics,
    WritesFiles,
)
from pipeline.core.errors import InputError, did_you_mean
from pipeline.metrics.options import Threshold, bounds_of
from pipeline.models.device_names import DeviceName
from pipeline.tasks.options import TaskOption


class _Comparison(AnalysisOptions):
    least_models: ClassVar = 2
    reads_layers: ClassVar = True
    models_help: ClassVar = "Two or more. The first is the reference"

    against: Literal["first", "previous"] = Field(
        "first",
        description="`previous` compares each model with the one before it, to show which step "
        "lost accuracy",
    )
    metrics: Metrics = Field(
        default_factory=list,
        description="More columns: `kl`, or your own `(reference, candidate) -> number`",
    )


class CompareWeightsOptions(_Comparison, WritesFiles):
    """Compares each stored tensor with the reference's.

    The table `weights` has the errors, and `unmatched` the tensors that could not be paired.
    BatchNorm is folded first, and equalisation factors do not count as error. GPTQ and bias
    correction move weights on purpose, so judge such a model by its layers' outputs.
    """


class FeaturemapSimilarityOptions(_Comparison):
    """Compares each layer's output with the reference's: the accumulated error and the layer's own.

    The tables are `layers`, `outputs` and `unmatched`. Equalisation factors do not count as error.
    After QAT, the local figures use the fine-tuned weights on both sides. `divergence` is raised
    when:

    - `local_sqnr_db` is under 15, `local_channel_sqnr_db` is under 10 or, without local figures,
      `sqnr_db` is under 3. With `calibration: gradient`, these are only notes while every output
      keeps 15 dB.
    - A layer differs between two forms of one quantized model by over 2.5 quantization steps, by
      over 0.6 steps RMS or, if its output is float, by an SQNR under 40 dB.
    - Over 25% of an integer output differs.
    - A channel or a sample of a model output is under 6 dB, and far below the output as a whole.
      `thresholds: {local_channel_sqnr_db: null}` turns this check off too.
    """

    promised_tables: ClassVar = ("layers", "outputs", "unmatched")
    has_layer_metrics: ClassVar = True  # the run's `metrics` score outputs, and do not apply here

    task: TaskOption = "auto"
    thresholds: dict[str, Threshold] | None = Field(
        None,
        description="A floor or ceiling for any metric, in addition to the defaults: `{cosine: "
        "0.99, max_steps: 20}`. For your own metric: `{peak: {max: 0.1}}`. A null entry turns a "
        "default off",
    )
    local: bool | Literal["estimate"] = Field(
        True,
        description="Measure each layer's own error, by running the reference again on the "
        "other model's layer inputs. `estimate` does that for as few as one batch in eight, and "
        "for all batches if any layer comes near a threshold",
    )
    devices: dict[str, DeviceName] | None = Field(
        None,
        description='A device for each model. With `models: [float, float]`, `{"float#1": '
        "cuda}` compares CPU with GPU",
    )
    channel_axis: ChannelAxis = None
    samples: Annotated[list[int | str], Field(min_length=1)] | None = Field(
        None, description="Only the samples with these indices or file names"
    )
    worst_samples: PositiveInt | None = Field(
        None,
        description="Use only this many samples: those on which the last model is furthest "
        "from the first",
    )

    @model_validator(mode="after")
    def _names_are_known(self) -> Self:
        bounds_of(self.thresholds or {}, self.metrics)
        return self

    def check_models(self, names: Sequence[str]) -> None:
        for name in self.devices or {}:
            if name not in names and name.partition("#")[0] not in names:
                raise InputError(
                    f"`devices` names '{name}', which is not in `models`. "
                    f"{did_you_mean(name, names)}"
                )
