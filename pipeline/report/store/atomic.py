"""Writes files so that readers see the old one or the new one, never a part."""

from __future__ import annotations

import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pipeline.core.errors import CannotWriteError


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))


def write_bytes(path: Path, content: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial_file(path.parent) as partial:
            with partial.open("xb") as file:
                file.write(content)
                file.flush()
                os.fsync(file)
            partial.replace(path)
    except OSError as error:
        raise CannotWriteError(path, error) from error


@contextmanager
def partial_file(folder: Path) -> Iterator[Path]:
    """Yields an unused name. `tempfile` would make a file that only its owner can read."""
    path = folder / f".{uuid.uuid4().hex}.partial"
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)


def remove_partial_files(folder: Path, older_than_seconds: float = 0.0) -> None:
    """Removes what killed writers left. Give a minimum age if others may be writing right now."""
    for path in folder.glob(".*.partial"):
        with suppress(OSError):
            if not older_than_seconds or time.time() - path.stat().st_mtime > older_than_seconds:
                path.unlink()
