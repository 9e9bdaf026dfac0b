"""The `latency` stage."""

from __future__ import annotations

from typing import Any, ClassVar, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from pipeline.profiling.timing.settings import Budget, StreamName, Sync, TorchRuntimes
from pipeline.stages import shared_options as shared
from pipeline.stages.analyses import Analysis


class Latency(Analysis):
    """Time for a batch, and the speed-up with its interval."""

    promised_tables: ClassVar = ("timings",)
    measures_time: ClassVar = True
    from_context: ClassVar = ("device",)

    device: shared.Device = None
    threads: shared.ThreadCounts = None
    batch_size: shared.BatchSizes = None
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
    provider: shared.Provider = None
    provider_options: shared.ProviderOptions = None
    session_options: shared.SessionOptions = None
    sync: Sync = Field(
        "each",
        description="CUDA: wait after `each` call, or only at the `end` of a turn, which lets "
        "launches overlap the GPU's work",
    )
    stream: StreamName = Field("default", description="CUDA: the stream to launch on")
    cuda_graph: bool = Field(False, description="CUDA: time the replay of a captured graph")
    timeout_seconds: shared.Timeout = 600.0

    @model_validator(mode="after")
    def _ends(self) -> Self:
        Budget(self.warmup, self.runs, self.max_seconds)
        return self
