"""Sends everything that libraries print or warn to the run's log."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TextIO

_STDOUT, _STDERR = 1, 2


@contextmanager
def output_to_log(path: Path) -> Iterator[TextIO]:
    """Yields a stream that still reaches the user.

    File descriptors are redirected, not `sys.stderr`, because onnxruntime writes from C++.
    """
    with ExitStack() as stack:
        log = stack.enter_context(path.open("a", encoding="utf-8", errors="backslashreplace"))
        screen = os.fdopen(os.dup(_STDERR), "w", encoding=sys.stderr.encoding, errors="replace")
        stack.enter_context(screen)
        _flush()
        for descriptor in (_STDOUT, _STDERR):
            original = os.dup(descriptor)
            stack.callback(os.close, original)
            stack.callback(os.dup2, original, descriptor)
            os.dup2(log.fileno(), descriptor)
        stack.callback(_flush)
        handler = logging.StreamHandler(log)
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        logger = logging.getLogger("pipeline")
        stack.callback(logger.setLevel, logger.level)
        stack.callback(logger.removeHandler, handler)
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
        yield screen


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
