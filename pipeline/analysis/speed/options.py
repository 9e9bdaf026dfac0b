"""The options of the analyses of speed and memory."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from pipeline.analysis.options import BatchSize, Device, Folder, ProviderChoice, Threads
from pipeline.core.errors import DeviceAbsentError, InputError
from pipeline.profiling.ops.events import Preset
from pipeline.profiling.timing.settings import Budget, StreamName, Sync

if TYPE_CHECKING:
    from pipeline.models.base import Model

Counts = PositiveInt | Annotated[list[PositiveInt], Field(min_length=1)]
Length = Annotated[int, Field(ge=2)]
TorchRuntime = Literal["eager", "compile"]
BatchSizes = Annotated[
    Counts | None,
    Field(
        description="Samples in one call. Null: a model's fixed size, 1 for a language model, or "
        "else the data's"
    ),
]
Timeout = Annotated[
    PositiveFloat | None,
    Field(description="A load or a measurement that takes longer counts as a hang. Null: no limit"),
]


class RuntimeOptions(ProviderChoice):
    """Where and how the models run."""

    from_context: ClassVar[tuple[str, ...]] = ("device",)

    device: Device = None

    def device_of(self, model: Model) -> str:
        device = model.resolve_device(self.device or "cpu")
        with suppress(DeviceAbsentError):  # that is the model's row, but a bad provider is refused
            model.require_device(device)
        return device


class LatencyOptions(RuntimeOptions):
    """Time for a batch, and the speed-up with its interval."""

    promised_tables: ClassVar = ("timings",)
    measures_time: ClassVar = True

    threads: Counts | None = Field(
        None, description="Threads that one call may use. Null: the run's"
    )
    batch_size: BatchSizes = None
    context_lengths: Length | Annotated[list[Length], Field(min_length=1)] | None = Field(
        None,
        description="Of language models: the tokens in a prompt, and in the cache after a decode "
        "step. Table `timings` has the first. All are cut to the model's context. "
        "Null: 128, 32 and 512",
    )
    peak_memory: bool = Field(
        True, description="Of language models: measure it, in one more process for each"
    )
    warmup: NonNegativeInt | None = Field(
        None, description="Calls that are not kept. Null: 5, or fewer once they have taken 0.1 s"
    )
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
    torch_runtime: TorchRuntime | Annotated[list[TorchRuntime], Field(min_length=1)] = Field(
        "eager", description="How torch models run"
    )
    compile_options: dict[str, Any] | None = Field(
        None,
        description="Arguments of `torch.compile`, such as `{mode: max-autotune}`. `dynamic` "
        "defaults to false",
    )
    sync: Sync = Field(
        "each",
        description="CUDA: wait after `each` call, or only at the `end` of a turn, which lets "
        "launches overlap the GPU's work",
    )
    stream: StreamName = Field("default", description="CUDA: the stream to launch on")
    cuda_graph: bool = Field(False, description="CUDA: time the replay of a captured graph")
    timeout_seconds: Timeout = 600.0

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        Budget(self.warmup, self.runs, self.max_seconds)
        if self.compile_options and "compile" not in self.torch_runtime:
            raise InputError("`compile_options` needs `torch_runtime: compile`")
        return self


class _Measures(RuntimeOptions):
    threads: Threads = None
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


class ProfileOpsOptions(RuntimeOptions):
    """Each layer's time, kernel, memory and FLOPs, from the runtime's profiler."""

    promised_tables: ClassVar = ("layers",)
    measures_time: ClassVar = True
    from_context: ClassVar = ("device", "folder")

    threads: Threads = None
    batch_size: BatchSize = None
    skip_first: NonNegativeInt | None = Field(
        None,
        description="Steps before the first cycle. A step is one call on the first batch. Null: 2",
    )
    wait: NonNegativeInt | None = Field(
        None,
        description="Steps of a cycle with the profiler off. onnxruntime's stays on. Null: 0",
    )
    warmup: NonNegativeInt | None = Field(
        None, description="Steps of a cycle whose events are dropped. Null: 1"
    )
    active: PositiveInt | None = Field(None, description="Steps of a cycle that are kept. Null: 5")
    repeat: PositiveInt | None = Field(
        None,
        description="Cycles. Null: 2. With none of these five options given, a model whose step "
        "takes over 50 ms gets one cycle of three steps",
    )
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
