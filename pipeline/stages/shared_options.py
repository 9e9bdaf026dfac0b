"""Options that several kinds of stage have, each with its one meaning."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from pipeline.models.onnx import session_setup
from pipeline.profiling.timing.settings import Counts
from pipeline.quantize.recipe import Recipe
from pipeline.stages.base import DeviceName

_BATCH_SIZE = "Samples in one call. Null: a model's fixed size, or else the data's"
_THREADS = "Threads that one call may use. Null: the run's"
_SESSION_OPTIONS = [
    *(f"`{name}` ({', '.join(words)})" for name, (_, words) in session_setup.CHOICES.items()),
    *(f"`{name}`" for name in session_setup.ATTRIBUTES),
]

BatchSize = Annotated[PositiveInt | None, Field(description=_BATCH_SIZE)]
BatchSizes = Annotated[Counts | None, Field(description=_BATCH_SIZE)]
Threads = Annotated[PositiveInt | None, Field(description=_THREADS)]
ThreadCounts = Annotated[Counts | None, Field(description=_THREADS)]
Device = Annotated[
    DeviceName | None,
    Field(description="The [device](timing.md#devices) to run on. Null: the `device` group's"),
]
Timeout = Annotated[
    PositiveFloat | None,
    Field(description="A load or a measurement that takes longer counts as a hang. Null: no limit"),
]
Provider = Annotated[
    str | None,
    Field(
        description="onnxruntime's execution provider, such as `Tensorrt`, `OpenVINO` or "
        "`Xnnpack`. Null: the device's own"
    ),
]
ProviderOptions = Annotated[
    session_setup.ProviderOptions | None, Field(description="The provider's own options")
]
SessionOptions = Annotated[
    session_setup.SessionOptions | None,
    Field(
        description=f"{', '.join(_SESSION_OPTIONS)}, or a dotted config entry such as "
        "`session.x64quantprecision`. onnxruntime ignores a config entry that it does not know"
    ),
]
ChannelAxis = Annotated[
    int | None,
    Field(description="The axis of channels. Null: 1 after a conv, and the last after a linear"),
]
Folder = Annotated[
    str | None, Field(description="Where its files go. Null: the stage's own folder of the report")
]
RecipeOption = Annotated[Recipe, Field(description="How to quantize: see [Recipe](#recipe)")]
