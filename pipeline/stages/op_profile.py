"""The stage of `profile_ops`."""

from __future__ import annotations

from typing import ClassVar

from pydantic import Field, NonNegativeInt, PositiveInt

from pipeline.profiling.ops.plan import Preset
from pipeline.stages import shared_options as shared
from pipeline.stages.analyses import Analysis


class ProfileOps(Analysis):
    """Each layer's time, kernel, memory and FLOPs, from the runtime's profiler."""

    promised_tables: ClassVar = ("layers",)
    measures_time: ClassVar = True
    from_context: ClassVar = ("device", "folder")

    device: shared.Device = None
    threads: shared.Threads = None
    batch_size: shared.BatchSize = None
    provider: shared.Provider = None
    provider_options: shared.ProviderOptions = None
    session_options: shared.SessionOptions = None
    skip_first: NonNegativeInt = Field(
        2, description="Steps before the first cycle. A step is one call on the first batch"
    )
    wait: NonNegativeInt = Field(
        0, description="Steps of a cycle with the profiler off. onnxruntime's stays on throughout"
    )
    warmup: NonNegativeInt = Field(1, description="Steps of a cycle whose events are dropped")
    active: PositiveInt = Field(5, description="Steps of a cycle that are kept")
    repeat: PositiveInt = Field(2, description="Cycles")
    preset: Preset = Field(
        "standard",
        description="`light` records time; `standard` also `flops` and `memory`; `detailed` "
        "also `shapes` and `stacks`",
    )
    shapes: bool | None = Field(
        None, description="Record the input shapes of kernels. Null: as the preset says"
    )
    flops: bool | None = Field(None, description="Count FLOPs. Null: as the preset says")
    memory: bool | None = Field(None, description="Record allocations. Null: as the preset says")
    stacks: bool | None = Field(
        None,
        description="Record Python stacks. They cost the most: torch then traces every Python "
        "call, which shows as time between kernels. Null: as the preset says",
    )
    trace: bool = Field(True, description="Write the Chrome trace")
    gzip: bool = Field(False, description="Compress the trace")
    worker: str | None = Field(
        None, description="Goes into the file names. Null: the process's rank, if it has one"
    )
    folder: shared.Folder = None
