"""The stages that measure memory."""

from __future__ import annotations

from typing import ClassVar

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from pipeline.stages import shared_options as shared
from pipeline.stages.analyses import Analysis


class _Measures(Analysis):
    from_context: ClassVar = ("device",)

    device: shared.Device = None
    threads: shared.Threads = None
    provider: shared.Provider = None
    provider_options: shared.ProviderOptions = None
    session_options: shared.SessionOptions = None
    timeout_seconds: shared.Timeout = 600.0


class Memory(_Measures):
    """Each model's peak memory, in all and by layer."""

    promised_tables: ClassVar = ("memory", "layers")

    batch_size: shared.BatchSizes = None
    by_layer: bool = Field(
        True, description="Fill table `layers`. A torch model runs three more times for it"
    )


class ProfileModule(_Measures):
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
    batch_size: shared.BatchSize = None
    warmup: NonNegativeInt = Field(3, description="Calls that are not kept, for each length")
    runs: PositiveInt = Field(50, description="The most timed calls for each length")
    max_seconds: PositiveFloat = Field(1.0, description="The longest timing for each length")
