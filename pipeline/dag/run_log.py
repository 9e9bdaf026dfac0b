"""Sends everything that libraries print or warn to the run's log."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TextIO

from pipeline.core.errors import CannotWriteError
from pipeline.core.redaction import redact, scrub
from pipeline.dag.streams import drop_unwritten, forgiving

_STDOUT, _STDERR = 1, 2


class RunLog(logging.Handler):
    """It keeps a fault for the runner to ask about, so that no stage fails over a line of log."""

    def __init__(self, path: Path, file: TextIO, screen: TextIO) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        self.screen = screen  # still reaches the user
        self._path, self._file = path, file
        self._fault: OSError | None = None

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._file.write(redact(self.format(record)) + "\n")
            self._file.flush()
        except OSError as error:
            self._fault = self._fault or error.with_traceback(None)
            drop_unwritten(self._file)
        except Exception:
            self.handleError(record)

    def scrub(self) -> None:
        """Native code and other programs write to the file directly."""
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
            file = stack.enter_context(path.open("a", encoding="utf-8", errors="backslashreplace"))
        except OSError as error:
            raise CannotWriteError(path, error) from error
        stack.callback(scrub, path)
        screen = os.fdopen(os.dup(_STDERR), "w", encoding=sys.stderr.encoding, errors="replace")
        stack.enter_context(screen)
        _flush()
        for descriptor in (_STDOUT, _STDERR):
            original = os.dup(descriptor)
            stack.callback(os.close, original)
            stack.callback(os.dup2, original, descriptor)
            os.dup2(file.fileno(), descriptor)
        stack.callback(_flush)
        log = RunLog(path, file, forgiving(screen))
        logger = logging.getLogger("pipeline")
        stack.callback(logger.setLevel, logger.level)
        stack.callback(logger.removeHandler, log)
        logger.setLevel(logging.INFO)
        logger.addHandler(log)
        yield log


def _flush() -> None:
    forgiving(sys.stdout).flush()
    forgiving(sys.stderr).flush()
