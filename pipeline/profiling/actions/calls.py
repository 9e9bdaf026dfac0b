"""One call of an action, from its start to its end."""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Protocol

# Guards every profiler's tallies. It is global, so that a profiler can be copied and pickled.
TALLY_LOCK = threading.RLock()
if hasattr(os, "register_at_fork"):  # a loader's worker must not inherit it locked
    os.register_at_fork(
        before=TALLY_LOCK.acquire,
        after_in_parent=TALLY_LOCK.release,
        after_in_child=TALLY_LOCK._at_fork_reinit,  # type: ignore[attr-defined]
    )


class Measurement(Protocol):
    """What a profiler does around one call: `resume`, `pause`, then `record`.

    A generator is resumed and paused once for each item. The fetch that finds an iterable empty
    is paused and never recorded.
    """

    def resume(self) -> None: ...

    def pause(self) -> None: ...

    def record(self) -> None: ...


def strand() -> Hashable:
    """The asyncio task or else the thread that is running. Actions nest only within one."""
    try:
        task = asyncio.current_task()
    except RuntimeError:
        task = None
    return threading.get_ident() if task is None else ("task", id(task))


@dataclass(eq=False)
class Call:
    """The action runs inside `with call:`. A recursive call is part of the call around it."""

    _action: str
    _running: set[tuple[Hashable, str]]
    _measure: Callable[[str], Measurement | None]
    _ended: Callable[[str], None]
    _begun: bool = False
    _measurement: Measurement | None = None
    _key: tuple[Hashable, str] | None = None

    def __enter__(self) -> None:
        key = strand(), self._action
        if key in self._running:
            return
        if not self._begun:
            self._measurement, self._begun = self._measure(self._action), True
        if self._measurement is not None:
            self._measurement.resume()
        self._key = key
        self._running.add(key)

    def __exit__(self, *_: object) -> None:
        if self._key is None:
            return
        self._running.discard(self._key)
        self._key = None
        if self._measurement is not None:
            self._measurement.pause()

    def finish(self) -> None:
        if self._measurement is not None:
            self._measurement.record()
        if self._begun:
            self._ended(self._action)

    def leave_and_finish(self) -> None:
        self.__exit__()
        self.finish()
