"""Lets long loops report how far they are without knowing who is watching."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

Item = TypeVar("Item")
Listener = Callable[[str, int, int], None]

_listener: ContextVar[Listener | None] = ContextVar("progress_listener", default=None)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Send `(activity, done, total)` to the listener while the block runs."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def is_watched() -> bool:
    return _listener.get() is not None


def announce(activity: str, done: int = 0, total: int = 0) -> None:
    listener = _listener.get()
    if listener is not None:
        listener(activity, done, total)


def track(items: Iterable[Item], activity: str, total: int) -> Iterator[Item]:
    announce(activity, 0, total)
    for done, item in enumerate(items, start=1):
        yield item
        announce(activity, done, total)
