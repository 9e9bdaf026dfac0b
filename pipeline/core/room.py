"""Refuses work for which this machine has too little memory or temporary disk."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from pipeline.core.errors import InputError

_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def require_room(what: str, memory: int, disk: int) -> None:
    """`memory` and `disk` are lower bounds in bytes, so work that could fit is never refused."""
    free = min([psutil.virtual_memory().available, *_group_limits()]) + psutil.swap_memory().free
    if memory > free:
        raise InputError(
            f"{what} take {memory / 1e9:.4g} GB of memory, and only {free / 1e9:.3g} GB are "
            "available. Free some, or use a larger machine or a smaller model."
        )
    if disk > (free := shutil.disk_usage(folder := tempfile.gettempdir()).free):
        raise InputError(
            f"{what} take {disk / 1e9:.3g} GB in {folder}, which has {free / 1e9:.3g} GB free. "
            "Set TMPDIR to a folder with more free space."
        )


def _group_limits() -> Iterator[int]:
    """The memory limits of a container or a batch job (cgroups 1 or 2), which psutil ignores."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.is_file() else ():
        own = Path(line.split(":", 2)[2].lstrip("/"))
        for group in (own, *own.parents) if line.split(":")[1] in ("", "memory") else ():
            for file in (group / "memory.max", "memory" / group / "memory.limit_in_bytes"):
                with suppress(OSError, ValueError):  # "max" is no limit
                    yield int((_GROUPS / file).read_text())
