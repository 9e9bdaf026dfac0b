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
        description="The number of samples in one call. Null: the model's fixed batch size, 1 for "
        "a language model, or else the data's batch size"
    ),
]
Timeout = Annotated[
    PositiveFloat | None,
    Field(
        description="A load or a measurement that takes longer than this counts as a hang. Null: "
        "no limit"
    ),
]


class RuntimeOptions(ProviderChoice):
    """Where and how the models run."""

    from_context: ClassVar[tuple[str, ...]] = ("device",)

    device: Device = None

    def device_of(self, model: Model) -> str:
        device = model.resolve_device(self.device or "cpu")
        # An absent device is reported in the model's row, but an unknown provider is refused.
        with suppress(DeviceAbsentError):
            model.require_device(device)
        return device


class LatencyOptions(RuntimeOptions):
    """The time that each model takes for a batch, and its speed-up with a 95% interval.

    See [Speed and memory](speed.md) and [the method](methods.md#timing).

    - Table `samples` has every timed call, and `not_timed` says why a row is missing. A crash, a
      hang or running out of memory fails only that model.
    - List the float model first, since it is the reference. Where models of several runtimes are
      listed, `common_speedup` compares each with the first deployed model.
    - `load_ms` and `first_call_ms` are single measurements. The first call includes compiling.
    - A model that cannot be saved, such as one converted by torch.ao, is timed in the main process
      with the others of its runtime, and `isolated` is false.
    - A `provider` that is missing, fails to load or takes no node gives no figure.
    - Devices other than CUDA ignore `sync`, `stream` and `cuda_graph`.
    - Beside a language model, a model without a key-value cache gets only prefill figures.
    """

    promised_tables: ClassVar = ("timings",)
    measures_time: ClassVar = True

    threads: Counts | None = Field(
        None,
        description="The number of threads that one call may use. Null: the root key `threads`",
    )
    batch_size: BatchSizes = None
    context_lengths: Length | Annotated[list[Length], Field(min_length=1)] | None = Field(
        None,
        description="For language models: the number of tokens in the prompt, and in the cache "
        "after a decode step. Table `timings` uses the first length, and the others get half of "
        "`max_seconds`. All are cut to the model's context. Null: 128, 32 and 512",
    )
    peak_memory: bool = Field(
        True,
        description="For language models on the CPU: measure `process_peak_bytes` in a separate "
        "process. It includes loading, and about 65 MB of Python",
    )
    warmup: NonNegativeInt | None = Field(
        None,
        description="The number of untimed calls at the start. Null: 5, or fewer once they have "
        "taken 0.1 s",
    )
    runs: PositiveInt | None = Field(
        200,
        description="The most timed calls for each row. Null: 100,000",
    )
    max_seconds: PositiveFloat | None = Field(
        2.0,
        description="The longest time spent on each row. Raise it for more rounds of a slow model. "
        "Null: only `runs` ends the timing",
    )
    pool_size: PositiveInt = Field(
        4,
        description="The number of different batches that calls rotate through, up to 512 MiB in "
        "all",
    )
    torch_runtime: TorchRuntime | Annotated[list[TorchRuntime], Field(min_length=1)] = Field(
        "eager", description="Whether torch models run eagerly or through `torch.compile`"
    )
    compile_options: dict[str, Any] | None = Field(
        None,
        description="Arguments of `torch.compile`, such as `{mode: max-autotune}`. `dynamic` "
        "defaults to false",
    )
    sync: Sync = Field(
        "each",
        description="On CUDA, wait for the GPU after `each` call, or only at the `end` of a run of "
        "calls, which lets launches overlap the GPU's work",
    )
    stream: StreamName = Field("default", description="The CUDA stream to launch on")
    cuda_graph: bool = Field(False, description="On CUDA, time the replay of a captured graph")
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
    """The peak memory of each model, in total and by layer.

    See [Speed and memory](speed.md#measure-memory) and [the method](methods.md#memory).

    - Kernels keep scratch memory for each thread, so the figures depend on `threads`.
    - A shared weight counts once, under the first layer that reads it. torch.ao's packed weights
      count without their padding, and OpenVINO's fused scales and biases are left out.
    - A layer's `activation_bytes` is null on onnxruntime, and on CUDA when called from Python,
      unless that layer sets a new peak. OpenVINO and ExecuTorch show only each layer's weights and
      output.
    - onnxruntime's CoreML provider gives no figures.
    """

    promised_tables: ClassVar = ("memory", "layers")

    batch_size: BatchSizes = None
    by_layer: bool = Field(
        True, description="Fill table `layers`. A torch model runs three more times for that"
    )


class ProfileModuleOptions(_Measures):
    """The time and memory of one submodule alone, across sequence lengths.

    - The whole model runs the batch once. The module is then measured alone, on copies of the
      arguments that it received. State inside the module is not reset.
    - Table `lengths` has the exponents between neighbouring lengths, and `growth` fits them over
      all lengths. Models are not timed in turns here, so quote speed-ups from `latency`.
    - From a graph, the module's nodes are cut out with their quantizers. That is refused if one of
      them is fused with a layer outside the module.
    - An exported model takes other lengths only if they varied in its data. For text, set
      `data.max_length=null`.
    """

    promised_tables: ClassVar = ("lengths", "growth")
    measures_time: ClassVar = True

    module: str = Field(min_length=1, description="The module's path in the float model")
    sequence_lengths: list[PositiveInt] | None = Field(
        default=None,
        min_length=1,
        description="The first batch is cut or repeated to each of these lengths. Null: the batch "
        "as it is",
    )
    sequence_axis: int | dict[str | int, int | list[int]] | None = Field(
        None,
        description="The sequence axis, or the axes of each input, as in "
        "`{input_ids: 1, mask: [1, 2]}`. Inputs with over three axes need it. Null: the axes that "
        "vary in the data, or else 1",
    )
    call: NonNegativeInt = Field(
        0, description="Which call of the module to measure, counted from 0"
    )
    batch_size: BatchSize = None
    warmup: NonNegativeInt = Field(3, description="The number of untimed calls at each length")
    runs: PositiveInt = Field(50, description="The most timed calls for each length")
    max_seconds: PositiveFloat = Field(1.0, description="The longest time spent on each length")


class ProfileOpsOptions(RuntimeOptions):
    """The time, kernel, memory and FLOPs of each layer, from the runtime's own profiler.

    - Table `totals` has a row for each model, `layers` for each layer and `operators` for each
      kernel. `not_measured` and `not_profiled` say why figures are missing.
    - A kernel's `role` is `integer`, `float`, `conversion` or `other`. Quantizing counts for the
      layer that wrote the tensor, and dequantizing for the first layer that reads it.
    - A fused group is one row, named after its last member. The row `<no layer>` is mostly the time
      between kernels, `<runtime>`.
    - FLOPs are counted for convs, matrix products, attention and recurrent layers, and are the same
      for float and int8.
    - On CUDA, torch's times are the GPU's, while onnxruntime's may show only the launch. torch's
      profiler does not see `mps`. OpenVINO and ExecuTorch resolve about a microsecond.
    - It writes `MODEL.trace.json`, `MODEL.layers.folded` and, with `stacks`, `MODEL.python.folded`.
    """

    promised_tables: ClassVar = ("layers",)
    measures_time: ClassVar = True
    from_context: ClassVar = ("device", "folder")

    threads: Threads = None
    batch_size: BatchSize = None
    skip_first: NonNegativeInt | None = Field(
        None,
        description="The steps to skip before the first cycle. A step is one call on the first "
        "batch. Null: 2",
    )
    wait: NonNegativeInt | None = Field(
        None,
        description="The steps at the start of each cycle with the profiler off. onnxruntime's "
        "profiler stays on. Null: 0",
    )
    warmup: NonNegativeInt | None = Field(
        None, description="The steps of each cycle that are profiled and then dropped. Null: 1"
    )
    active: PositiveInt | None = Field(
        None, description="The steps of each cycle that are kept. Null: 5"
    )
    repeat: PositiveInt | None = Field(
        None,
        description="The number of cycles. Null: 2. If none of these five options is given, a "
        "model whose step takes over 50 ms gets one cycle of three steps",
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
        description="Record Python stacks. This is costly: torch traces every Python call, which "
        "shows as time between kernels. Null: as the preset says",
    )
    trace: bool = Field(True, description="Write the Chrome trace")
    gzip: bool = Field(False, description="Compress the trace")
    worker: str | None = Field(
        None, description="A name to add to the file names. Null: the process's rank, if it has one"
    )
    folder: Folder = None
