"""Turns Ctrl-C, SIGTERM and SIGHUP into a KeyboardInterrupt, but only where that is safe.

While a command is `listening`, a signal is only recorded. It is raised inside `Interruptible`
blocks, and again at their end, since their code may swallow it or wrap it in another error.
"""

from __future__ import annotations

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

INTERRUPTED = 130
STOP_SIGNALS = [s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")]

_ECHO_SECONDS = 1.0  # `make`, `timeout` and a sweep forward the terminal's signal a second time

Handler = Callable[[int, FrameType | None], None]


@dataclass
class _Listener:
    last_resort: Callable[[], None]
    replaced: dict[int, Any] = field(default_factory=dict)
    heard: int | None = None
    heard_at: float = 0.0
    block: Interruptible | None = None


_listener: _Listener | None = None
_has_listened = False


@contextmanager
def listening(last_resort: Callable[[], None]) -> Iterator[None]:
    """Records stop signals. `last_resort` runs before a forced exit from a block that is stuck."""
    global _listener, _has_listened
    earlier, _listener = _listener, _Listener(last_resort)
    try:
        with handling(_hear) as replaced:
            _listener.replaced, _has_listened = replaced, True
            yield
    finally:
        _listener = earlier


def has_listened() -> bool:
    return _has_listened


class Interruptible:
    """A block that a signal may interrupt. Without `unwind`, a signal ends the process at once."""

    def __init__(self, unwind: bool = True) -> None:
        self.unwind = unwind

    def __enter__(self) -> None:
        if _listener is not None:
            _listener.block = self
            if _listener.heard is not None:
                self.__exit__()

    def __exit__(self, *raised: object) -> None:
        if _listener is not None:
            _listener.block = None
            for number in _listener.replaced:  # a training library may have replaced our handler
                signal.signal(number, _hear)
        raise_if_stopped()


def raise_if_stopped() -> None:
    """Work that returns after a signal may have been cut short, and must not be kept."""
    if _listener is not None and _listener.heard is not None:
        raise KeyboardInterrupt


def note(number: int) -> None:
    """Records a stop signal. A handler that replaces ours calls this too."""
    if _listener is not None and _listener.heard is None:
        _listener.heard, _listener.heard_at = number, time.monotonic()
        if hasattr(signal, "SIGCHLD"):  # a DataLoader's handler would raise as its workers die
            signal.signal(signal.SIGCHLD, lambda number, frame: None)


def is_echo() -> bool:
    """Whether a signal that arrives now is only a forwarded copy of the first signal."""
    return _listener is not None and time.monotonic() - _listener.heard_at < _ECHO_SECONDS


def cause() -> str:
    """What stopped the run, as a phrase for the manifest."""
    return stopped_by(_listener.heard if _listener and _listener.heard else signal.SIGINT)


def stopped_by(number: int) -> str:
    return f"{'Ctrl-C' if number == signal.SIGINT else signal.Signals(number).name} stopped it"


def exit_now() -> None:
    if _listener is not None:
        _listener.block = None
        _listener.last_resort()
    os._exit(INTERRUPTED)


def on_stop_signals(handler: Handler | signal.Handlers) -> dict[int, Any]:
    """Installs a handler and returns the old ones. A signal that nohup ignores stays ignored."""
    if threading.current_thread() is not threading.main_thread():
        return {}
    heard = (number for number in STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN)
    return {number: signal.signal(number, handler) for number in heard}


@contextmanager
def handling(handler: Handler) -> Iterator[dict[int, Any]]:
    replaced = on_stop_signals(handler)
    try:
        yield replaced
    finally:
        for number, earlier in replaced.items():
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)


@contextmanager
def signals_put_off() -> Iterator[None]:
    """Delays signals during a step that must not stop halfway, such as submitting jobs."""
    heard: list[int] = []
    try:
        with handling(lambda number, frame: heard.append(number)):
            yield
    finally:
        if heard:
            signal.raise_signal(heard[0])


def _hear(number: int, frame: FrameType | None) -> None:
    if _listener is None:
        return
    is_first, block = _listener.heard is None, _listener.block
    note(number)
    if block is None:
        return
    if is_first and block.unwind:
        raise KeyboardInterrupt
    if is_first or not is_echo():
        exit_now()


def _forget_in_child() -> None:
    """A forked worker must die of SIGTERM as usual: that is how its pool ends it."""
    global _listener
    if _listener is not None:
        for number in _listener.replaced:
            is_ctrl_c = number == signal.SIGINT
            signal.signal(number, signal.default_int_handler if is_ctrl_c else signal.SIG_DFL)
        _listener = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
