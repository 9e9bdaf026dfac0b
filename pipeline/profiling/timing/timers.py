"""What is timed, and the clock that it is timed by."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

Call = Callable[[], Any]


class Timer:
    """The host's clock. `synchronize` waits for the device, where a call does not."""

    name = "wall"

    def __init__(
        self, synchronize: Call | None = None, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self.sync: str | None = "each" if synchronize else None
        self._synchronize, self._clock = synchronize, clock

    def active(self) -> AbstractContextManager[Any]:
        """What must hold while its calls are made."""
        return nullcontext()

    def time(self, call: Call, most: int) -> list[float]:
        """The seconds of each call up to the next wait for the device: from one to `most`."""
        return [self.on_host(call)]

    def on_host(self, call: Call) -> float:
        synchronize, clock = self._synchronize, self._clock
        if synchronize:
            synchronize()  # work queued earlier is not this call's
        start = clock()
        call()
        if synchronize:
            synchronize()
        return clock() - start


@dataclass
class Subject:
    calls: Sequence[Call]  # one for each input of a pool, made in rotation
    timer: Timer = field(default_factory=Timer)
    # Once the first call is made, it gives the calls to go on with, such as a CUDA graph's replays.
    prepare: Callable[[Sequence[Call]], Sequence[Call]] = list
    facts: dict[str, Any] = field(default_factory=dict)  # fields of its Timing
    is_rough: bool = False  # its time is not to be quoted, so a few slow calls will do
