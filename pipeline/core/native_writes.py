"""A file for `torch.export.save`, which aborts the process if one of its writes raises."""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pipeline.core.interruption import signals_put_off


@contextmanager
def unfailing_file(path: Path) -> Iterator[io.FileIO]:
    """Opens a file for writing. A write error or a signal is raised only after the block ends."""
    with signals_put_off(), _UnfailingFile(path, "w") as file:
        yield file
    if file.fault is not None:
        raise OSError(file.fault.errno, file.fault.strerror, str(path))


class _UnfailingFile(io.FileIO):
    fault: OSError | None = None

    def write(self, content: Any) -> int:
        whole = left = memoryview(content).cast("B")
        try:
            while left and self.fault is None:
                left = left[super().write(left) :]
        except OSError as error:
            self.fault = error.with_traceback(None)  # its frames hold torch's buffer
        return len(whole)
