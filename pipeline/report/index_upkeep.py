"""Keeps an output root's index current while many runs write it."""

from __future__ import annotations

from pathlib import Path

from pipeline.report import index, store
from pipeline.report.atomic import remove_partial_files

_STALE_SECONDS = 3600.0


def refresh_index(root: Path) -> None:
    """Write it, and again if a run started or ended meanwhile.

    So whoever writes last has seen the latest state, with no lock for a killed or stopped run to
    hold, or for a network file system to lack.
    """
    remove_partial_files(root, _STALE_SECONDS)
    written, now = None, _state(root)
    while now != written:
        index.write_index(root)
        written, now = now, _state(root)


def _state(root: Path) -> list[tuple[Path, str, bool]]:
    return [
        (folder, run if isinstance(run, str) else run.status, any(folder.glob("index.html")))
        for folder, run in store.stored_runs(root)
    ]
