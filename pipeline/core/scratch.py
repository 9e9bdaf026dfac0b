"""Temporary folders named after their process, so that a killed process's folders can be found."""

from __future__ import annotations

import os
import platform
import shutil
import tempfile
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil


def folder() -> tempfile.TemporaryDirectory[str]:
    prefix = f"{_prefix()}{os.getpid()}-"
    return tempfile.TemporaryDirectory(prefix=prefix, ignore_cleanup_errors=True)


def clear_abandoned(also_of: int | None = None) -> None:
    """Remove the folders of dead processes, and those of `also_of`, which is about to end."""
    with suppress(OSError):
        for path in Path(tempfile.gettempdir()).glob(f"{_prefix()}*-*"):
            pid = path.name.removeprefix(_prefix()).partition("-")[0]
            if pid.isdecimal() and (int(pid) == also_of or not psutil.pid_exists(int(pid))):
                shutil.rmtree(path, ignore_errors=True)


@cache
def process_space() -> str:
    """Identifies this host and container. Others may share the folder and reuse process ids."""
    place = platform.node()
    with suppress(OSError):
        place += str(Path("/proc/self/ns/pid").stat().st_ino)
    return f"{zlib.crc32(place.encode()):08x}"


def _prefix() -> str:
    return f"quantscope-{process_space()}-"
