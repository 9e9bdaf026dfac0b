"""How long to time, and how to launch on a GPU. Config checks read this, so it needs no torch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from pipeline.core.errors import InputError

Sync = Literal["each", "end"]
StreamName = Literal["default", "new", "high_priority"]


@dataclass(frozen=True)
class Budget:
    """Timed runs end at `runs` or `max_seconds`, whichever comes first."""

    warmup: int | None  # None: a few calls, or one if they are slow
    runs: int | None
    max_seconds: float | None
    slow_rounds: int = 10  # the most rounds, where calls are slow

    def __post_init__(self) -> None:
        if self.runs is None and self.max_seconds is None:
            raise InputError("`runs` and `max_seconds` cannot both be null: timing would not end")


@dataclass(frozen=True)
class Launch:
    """How calls are launched. Other devices ignore the CUDA options, so one config fits all
    devices."""

    threads: int
    device: str = "cpu"
    sync: Sync = "each"
    stream: Any = "default"  # a StreamName, or a torch.cuda.Stream
    cuda_graph: bool = False
    # The arguments of torch.compile. None: not compiled.
    compile_options: dict[str, Any] | None = None

    @property
    def on_cuda(self) -> bool:
        return self.device.startswith("cuda")

    @property
    def replays(self) -> bool:
        return self.cuda_graph and self.on_cuda
