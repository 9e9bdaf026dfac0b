"""Names a profiler's files, so that the processes of one job do not overwrite each other's."""

from __future__ import annotations

import os
import re
import sys

_RANK_VARIABLES = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "LOCAL_RANK")


def worker_name() -> str | None:
    """Such as `rank3` or `rank3-loader1`. None in a process that works alone."""
    parts = []
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        parts.append(f"rank{distributed.get_rank()}")
    elif ranks := [os.environ[name] for name in _RANK_VARIABLES if os.environ.get(name)]:
        parts.append(f"rank{ranks[0]}")
    loading = sys.modules.get("torch.utils.data")
    if loading and (info := loading.get_worker_info()):
        parts.append(f"loader{info.id}")
    return "-".join(parts) or None


def file_stem(*parts: str | None) -> str:
    """Join the parts that are not empty, and replace characters that a file name cannot hold."""
    return "-".join(re.sub(r"[^\w.-]+", "_", part) for part in parts if part)
