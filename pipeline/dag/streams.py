"""Output that a closed pipe, a lost terminal or a full disk cannot turn into an error.

It holds no secret either.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO, cast

from pipeline.core.redaction import redact


def forgiving(stream: TextIO) -> TextIO:
    return cast(TextIO, _Forgiving(stream))


@contextmanager
def forgiving_output() -> Iterator[None]:
    with redirect_stdout(forgiving(sys.stdout)), redirect_stderr(forgiving(sys.stderr)):
        try:
            yield
        finally:
            sys.stdout.flush()


def drop_unwritten(stream: TextIO) -> None:
    """Or it would fail again at each flush, or come out where the descriptor leads next."""
    with suppress(OSError, ValueError):
        descriptor = stream.fileno()
        original, nowhere = os.dup(descriptor), os.open(os.devnull, os.O_WRONLY)
        try:
            os.dup2(nowhere, descriptor)
            stream.flush()
        finally:
            os.dup2(original, descriptor, os.get_inheritable(descriptor))
            os.close(original)
            os.close(nowhere)


class _Forgiving:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        try:
            self._stream.write(redact(text))
        except OSError:
            drop_unwritten(self._stream)
        return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError:
            drop_unwritten(self._stream)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_stream"), name)
