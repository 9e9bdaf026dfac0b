"""Where a run's output goes: to the screen or to its log, without secrets, and without an error
when a pipe is closed, a terminal is lost or a disk is full."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from pipeline.core.errors import CannotWriteError
from pipeline.core.redaction import redact, scrub


class SafeStream:
    """Wraps a text stream. It masks secrets, and ignores errors in writing."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._attempt(self._stream.write, redact(text))
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_stream"), name)

    def _attempt(self, action: Callable[..., object], *arguments: str) -> None:
        try:
            action(*arguments)
        except OSError:  # what is left in its buffer would fail again at each flush
            with suppress(OSError, ValueError), Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
                self._stream.flush()


@contextmanager
def safe_output() -> Iterator[None]:
    with redirect_stdout(SafeStream(sys.stdout)), redirect_stderr(SafeStream(sys.stderr)):
        try:
            yield
        finally:
            sys.stdout.flush()


class RunLog(logging.Handler):
    """The run's log. It keeps a write error for the runner, so that logging never fails a stage."""

    def __init__(self, path: Path, file: BinaryIO, screen: Any) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        self.screen = screen  # still reaches the user
        self._path, self._file = path, file
        self._fault: OSError | None = None

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._file.write(f"{redact(self.format(record))}\n".encode(errors="backslashreplace"))
        except OSError as error:
            self._fault = self._fault or error.with_traceback(None)
        except Exception:
            self.handleError(record)

    def scrub(self) -> None:
        """Masks the secrets that native code and other programs wrote directly to the file."""
        _flush()
        scrub(self._path)

    def require_written(self) -> None:
        if self._fault is not None:
            raise CannotWriteError(self._path, self._fault)


@contextmanager
def output_to_log(path: Path) -> Iterator[RunLog]:
    """File descriptors are redirected, not `sys.stderr`, because onnxruntime writes from C++."""
    with ExitStack() as stack:
        try:
            file = stack.enter_context(path.open("ab", buffering=0))
        except OSError as error:
            raise CannotWriteError(path, error) from error
        stack.callback(scrub, path)
        screen = os.fdopen(os.dup(2), "w", encoding=sys.stderr.encoding, errors="replace")
        stack.enter_context(screen)
        _flush()
        for descriptor in (1, 2):
            original = os.dup(descriptor)
            stack.callback(os.close, original)
            stack.callback(os.dup2, original, descriptor)
            os.dup2(file.fileno(), descriptor)
        stack.callback(_flush)
        log = RunLog(path, file, SafeStream(screen))
        logger = logging.getLogger("pipeline")
        stack.callback(logger.setLevel, logger.level)
        stack.callback(logger.removeHandler, log)
        logger.setLevel(logging.INFO)
        logger.addHandler(log)
        yield log


def _flush() -> None:
    SafeStream(sys.stdout).flush()
    SafeStream(sys.stderr).flush()
