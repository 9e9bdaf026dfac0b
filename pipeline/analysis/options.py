"""What the options of all analyses share.

Each package declares its own in an `options.py`, for its stage and its Python function alike.
The config is checked against them before torch is imported, so they must load without it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from pydantic import (
    AfterValidator,
    Field,
    PositiveInt,
    field_validator,
)

from pipeline.core import plugins
from pipeline.core.configs import Options
from pipeline.core.configs.fields import NameOrUserCode
from pipeline.core.configs.wording import Called
from pipeline.metrics.options import user_metrics
from pipeline.models.device_names import DeviceName
from pipeline.runtimes.onnxruntime import session_setup

if TYPE_CHECKING:
    from pipeline.models.base import Model


def _known(metrics: list[Any]) -> list[Any]:
    user_metrics(metrics)
    return metrics


_SESSION_OPTIONS = [
    *(f"`{name}` ({', '.join(words)})" for name, (_, words) in session_setup.CHOICES.items()),
    *(f"`{name}`" for name in session_setup.ATTRIBUTES),
]
Metrics = Annotated[list[NameOrUserCode], AfterValidator(_known)]
BatchSize = Annotated[
    PositiveInt | None,
    Field(description="Samples in one call. Null: a model's fixed size, or else the data's"),
]
Threads = Annotated[
    PositiveInt | None, Field(description="Threads that one call may use. Null: the run's")
]
Device = Annotated[
    DeviceName | None,
    Field(description="The device to run on. Null: the `device` group's"),
]
ChannelAxis = Annotated[
    int | None,
    Field(
        description="The channel axis. Null: 1 after a conv, and the last axis after a linear layer"
    ),
]
Folder = Annotated[
    str | Path | None,
    Called("path"),
    Field(description="The folder to write files to. Null: the stage's folder in the report"),
]


class AnalysisOptions(Options):
    """A subclass needs a docstring and a `description` for each field. The reference prints
    them."""

    least_models: ClassVar[int] = 1
    reads_layers: ClassVar[bool] = False  # if so, models whose layers cannot be read are skipped
    models_help: ClassVar[str] = (
        "The models to analyse. In a comparison, the first is the reference"
    )
    # The options that take data. In a config each names a stage.
    data_options: ClassVar[tuple[str, ...]] = ()
    # The options where null, in a stage, means the run's `device` or the stage's `folder`.
    from_context: ClassVar[tuple[str, ...]] = ()
    # These have the same meaning as in `Stage`.
    group_options: ClassVar[tuple[str, ...]] = ()
    promised_tables: ClassVar[tuple[str, ...]] = ()
    measures_time: ClassVar[bool] = False

    def check_models(self, names: Sequence[str]) -> None:
        """Raises an InputError if the options do not fit the models of these names."""


class ProviderChoice(AnalysisOptions):
    provider: str | None = Field(
        None,
        description="onnxruntime's execution provider, such as `Tensorrt`, `OpenVINO` or "
        "`Xnnpack`. Null: the device's own",
    )
    provider_options: session_setup.ProviderOptions | None = Field(
        None, description="The provider's own options"
    )
    session_options: session_setup.SessionOptions | None = Field(
        None,
        description=f"{', '.join(_SESSION_OPTIONS)}, or a dotted config entry such as "
        "`session.x64quantprecision`. onnxruntime ignores a config entry that it does not know",
    )

    def applied_to(self, models: Mapping[str, Model]) -> dict[str, Model]:
        own = self.model_dump(include={"provider", "provider_options", "session_options"})
        return {name: model.with_options(**own) for name, model in models.items()}


class WritesFiles(AnalysisOptions):
    from_context: ClassVar[tuple[str, ...]] = ("folder",)

    tensorboard: bool = Field(
        False, description="Write histograms under `tensorboard/`. Needs the `tensorboard` extra"
    )
    folder: Folder = None

    @field_validator("tensorboard")
    @classmethod
    def _is_installed(cls, wanted: bool) -> bool:
        if wanted:
            plugins.require_module("tensorboard.summary")
        return wanted
