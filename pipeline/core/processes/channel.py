"""Messages between two processes, over a pair of pipes."""

from __future__ import annotations

import os
import pickle
import queue
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any

import cloudpickle

_GREETING = b"quantscope\n"  # anything before this was printed as the interpreter started
_open_ends: weakref.WeakSet[Any] = weakref.WeakSet()


class Channel:
    """`on_close` is called from another thread, as soon as the other process has gone."""

    def __init__(
        self, incoming: IO[bytes], outgoing: IO[bytes], on_close: Callable[[], None] = lambda: None
    ) -> None:
        self._outgoing, self._writing = outgoing, threading.Lock()
        self._received: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        keep_from_forks(outgoing)
        self._write(_GREETING)
        threading.Thread(target=self._read, args=(incoming, on_close), daemon=True).start()

    def send(self, message: Any) -> None:
        # Pickled twice, so that an unpickling error is raised in `receive` and not in the thread.
        self._write(pickle.dumps(cloudpickle.dumps(message)))

    def receive(self, timeout: float | None = None) -> Any:
        """Raises EOFError once the other process has gone, and queue.Empty after `timeout`."""
        message = self._received.get(timeout=timeout)
        if message is None:
            self._received.put(None)
            raise EOFError
        return pickle.loads(message)

    def close(self) -> None:
        with suppress(OSError):
            self._outgoing.close()

    def _write(self, content: bytes) -> None:
        with self._writing, suppress(OSError):  # `receive` reports a dead peer
            self._outgoing.write(content)
            self._outgoing.flush()

    def _read(self, incoming: IO[bytes], on_close: Callable[[], None]) -> None:
        with incoming, suppress(EOFError, OSError, pickle.UnpicklingError):
            if any(line.endswith(_GREETING) for line in incoming):
                while True:
                    self._received.put(pickle.load(incoming))
        self._received.put(None)
        on_close()


def keep_from_forks(end: Any) -> None:
    """Closes a pipe or socket in forked workers, whose copy would hide this process's death."""
    _open_ends.add(end)


def _drop_ends() -> None:
    for end in list(_open_ends):
        with suppress(OSError, ValueError), open(os.devnull, "r+b") as nothing:  # noqa: PTH123
            os.dup2(nothing.fileno(), end.fileno(), inheritable=False)
    _open_ends.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_drop_ends)
