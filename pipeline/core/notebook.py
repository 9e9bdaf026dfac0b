"""Shows progress in a notebook, as one output that is updated in place."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from html import escape
from typing import Any

from pipeline.core import progress

_REDRAW_SECONDS, _QUIET_SECONDS = 0.25, 1.0


def is_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class LiveOutput:
    """Finished lines, and under them a bar for the work in hand. It needs no widgets."""

    def __init__(self, quiet_seconds: float = 0.0) -> None:
        self._lines: list[str] = []
        self._bar, self._next_draw = "", time.monotonic() + quiet_seconds
        self._handle: Any = None

    def add_line(self, line: str) -> None:
        self._lines.append(line.rstrip())
        self._draw()

    def advance(self, activity: str, done: int, total: int) -> None:
        share = f' value="{done}" max="{total}"' if total else ""
        self._bar = f"{escape(activity)} <progress{share}></progress>"
        if time.monotonic() >= self._next_draw or (self._handle and not done):
            self._draw()

    def close(self) -> None:
        self._bar = ""
        if self._handle:
            self._draw()

    def _draw(self) -> None:
        self._next_draw = time.monotonic() + _REDRAW_SECONDS
        html = "\n".join([*map(escape, self._lines), self._bar]).rstrip()
        content = {"text/plain": "\n".join(self._lines), "text/html": html and f"<pre>{html}</pre>"}
        if self._handle:
            self._handle.update(content, raw=True)
        else:
            self._handle = sys.modules["IPython"].display.display(
                content, raw=True, display_id=True
            )


@contextmanager
def progress_bar() -> Iterator[None]:
    """In a notebook, shows a bar while a public function works for longer than a moment."""
    live = LiveOutput(_QUIET_SECONDS)
    is_wanted = is_notebook() and not progress.is_watched()
    try:
        with progress.listening(live.advance) if is_wanted else nullcontext():
            yield
    finally:
        live.close()
