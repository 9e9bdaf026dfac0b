"""How long to time, and how to launch on a GPU. Config checks read this, so it needs no torch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field, PositiveInt

from pipeline.core.errors import InputError

Sync = Literal["each", "end"]
StreamName = Literal["default", "new", "high_priority"]
TorchRuntime = Literal["eager", "compile"]
Counts = PositiveInt | Annotated[list[PositiveInt], Field(min_length=1)]
TorchRuntimes = TorchRuntime | Annotated[list[TorchRuntime], Field(min_length=1)]
Item = TypeVar("Item")


def listed(option: Item | list[Item]) -> list[Item]:
    """Of an option that takes one value or several."""
    return list(dict.fromkeys(option)) if isinstance(option, list) else [option]


@dataclass(frozen=True)
class Budget:
    """Timed runs end at `runs` or `max_seconds`, whichever comes first."""

    warmup: int
    runs: int | None
    max_seconds: float | None

    def __post_init__(self) -> None:
        if self.runs is None and self.max_seconds is None:
            raise InputError("`runs` and `max_seconds` cannot both be null: timing would not end")


@dataclass(frozen=True)
class CudaLaunch:
    """Other devices ignore it, so that one config serves a sweep over devices."""

    sync: Sync = "each"
    stream: Any = "default"  # a StreamName, or a torch.cuda.Stream
    graph: bool = False
