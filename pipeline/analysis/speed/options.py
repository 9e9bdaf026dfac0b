"""The options of the analyses of speed and memory."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from pipeline.analysis.options import (
    AnalysisOptions,
    BatchSize,
    Device,
    Folder,
    Threads,
)
from pipeline.profiling.ops.plan import Preset
from pipeline.profiling.timing.settings import Budget, Counts, StreamName, Sync, TorchRuntimes
from pipeline.runtimes.onnxruntime import session_setup

_BATCH_SIZE = "Samples in one call. Null: a model's fixed size, or else the data's"
_THREADS = "Threads that one call may use. Null: the run's"
_SESSION_OPTIONS = [
    *(f"`{name}` ({', '.join(words)})" for name, (_, words) in session_setup.CHOICES.items()),
    *(f"`{name}`" for name in session_setup.ATTRIBUTES),
]
BatchSizes = Annotated[Counts | None, Field(description=_BATCH_SIZE)]
ThreadCounts = Annotated[Counts | None, Field(description=_THREADS)]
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


class LatencyOptions(AnalysisOptions):
    """Time for a batch, and the speed-up with its interval."""

    promised_tables: ClassVar = ("timings",)
    measures_time: ClassVar = True
    from_context: ClassVar = ("device",)

    device: Device = None
    threads: ThreadCounts = None
    batch_size: BatchSizes = None
    warmup: NonNegativeInt = Field(5, description="Calls that are not kept")
    runs: PositiveInt | None = Field(
        200,
        description="A row ends after so many calls, or at `max_seconds`. Null: at most 100,000",
    )
    max_seconds: PositiveFloat | None = Field(
        2.0, description="A row ends after so long, or at `runs`. Null: a fixed number of runs"
    )
    pool_size: PositiveInt = Field(
        4, description="Different batches to rotate through; fewer once they fill 512 MiB"
    )
    torch_runtime: TorchRuntimes = Field("eager", description="How torch models run")
    compile_options: dict[str, Any] | None = Field(
        None,
        description="Arguments of `torch.compile`, such as `{mode: max-autotune}`. `dynamic` "
        "defaults to false",
    )
    provider: Provider = None
    provider_options: ProviderOptions = None
    session_options: SessionOptions = None
    sync: Sync = Field(
        "each",
        description="CUDA: wait after `each` call, or only at the `end` of a turn, which lets "
        "launches overlap the GPU's work",
    )
    stream: StreamName = Field("default", description="CUDA: the stream to launch on")
    cuda_graph: bool = Field(False, description="CUDA: time the replay of a captured graph")
    timeout_seconds: Timeout = 600.0

    @model_validator(mode="after")
    def _ends(self) -> Self:
        Budget(self.warmup, self.runs, self.max_seconds)
        return self


class _Measures(AnalysisOptions):
    from_context: ClassVar = ("device",)

    device: Device = None
    threads: Threads = None
    provider: Provider = None
    provider_options: ProviderOptions = None
    session_options: SessionOptions = None
    timeout_seconds: Timeout = 600.0


class MemoryOptions(_Measures):
    """Each model's peak memory, in all and by layer."""

    promised_tables: ClassVar = ("memory", "layers")

    batch_size: BatchSizes = None
    by_layer: bool = Field(
        True, description="Fill table `layers`. A torch model runs three more times for it"
    )


class ProfileModuleOptions(_Measures):
    """Time and memory of one submodule alone, across sequence lengths."""

    promised_tables: ClassVar = ("lengths", "growth")
    measures_time: ClassVar = True

    module: str = Field(min_length=1, description="Its path in the float model")
    sequence_lengths: list[PositiveInt] | None = Field(
        default=None,
        min_length=1,
        description="The lengths to cut or repeat the first batch to. Null: the data as it is",
    )
    sequence_axis: int | dict[str | int, int | list[int]] | None = Field(
        None,
        description="An axis, or axes by input: `{input_ids: 1, mask: [1, 2]}`. Needed for "
        "inputs of over three axes. Null: the axes that vary in the data, or else 1",
    )
    call: NonNegativeInt = Field(0, description="Which call of the module, from 0")
    batch_size: BatchSize = None
    warmup: NonNegativeInt = Field(3, description="Calls that are not kept, for each length")
    runs: PositiveInt = Field(50, description="The most timed calls for each length")
    max_seconds: PositiveFloat = Field(1.0, description="The longest timing for each length")


class ProfileOpsOptions(AnalysisOptions):
    """Each layer's time, kernel, memory and FLOPs, from the runtime's profiler."""

    promised_tables: ClassVar = ("layers",)
    measures_time: ClassVar = True
    from_context: ClassVar = ("device", "folder")

    device: Device = None
    threads: Threads = None
    batch_size: BatchSize = None
    provider: Provider = None
    provider_options: ProviderOptions = None
    session_options: SessionOptions = None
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
    folder: Folder = None
