"""Lets only one run at a time make the model for a cache key.

A claim only saves work: entries appear by one rename, so two makers would do no harm. It is a
lock that the system releases when its process dies. Its holder never waits for the host lock or
for another claim, so no two runs can wait for each other.
"""

from __future__ import annotations

import os
import re
import shutil
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

_LEFTOVER = re.compile(r"([0-9a-f]{64})\.(?:lock|(\d{1,9})\.[0-9a-f]{32}\.partial)")
_POLL_SECONDS = 0.1
_QUIET_SECONDS = 1.0
_STOPPED_SECONDS = 5.0  # profilers and debuggers stop a process for moments


def partial_path(folder: Path, key: str) -> Path:
    """A unique temporary name for an entry that is being written or removed."""
    return folder / f"{key}.{os.getpid()}.{uuid.uuid4().hex}.partial"


class Claim:
    def __init__(self, folder: Path, key: str) -> None:
        self._folder, self._key = folder, key
        self._lock = FileLock(folder / f"{key}.lock")
        self.draft = partial_path(folder, key)  # its name tells waiting runs our process id

    def take(self, patience: float, say: Callable[[str], None]) -> None:
        """Waits for the claim. Gives up if the holder is stopped, or after `patience` seconds."""
        start = last_running = time.monotonic()
        has_spoken = False
        while not self.try_take():
            now, holders = time.monotonic(), self._holders()
            if not holders or not all(map(_is_stopped, holders)):
                last_running = now
            who = f"process {', '.join(map(str, holders))}" if holders else "another run"
            if now - last_running > _STOPPED_SECONDS or now - start >= patience:
                say(f"not waiting any longer for {who} to make the same model")
                break
            if now - start >= _QUIET_SECONDS and not has_spoken:
                has_spoken = True
                say(f"waiting for {who}, which makes the same model")
            time.sleep(_POLL_SECONDS)
        self.draft.mkdir(mode=0o700)

    def try_take(self) -> bool:
        try:
            self._lock.acquire(timeout=0)
        except Timeout:
            return False
        return True

    def release(self) -> None:
        shutil.rmtree(self.draft, ignore_errors=True)
        if self._lock.is_locked:
            with suppress(OSError):  # Windows keeps an open file
                Path(self._lock.lock_file).unlink()
            with suppress(OSError):
                self._lock.release()

    def _holders(self) -> list[int]:
        names = (_LEFTOVER.fullmatch(path.name) for path in self._folder.glob(f"{self._key}.*"))
        return sorted({int(name[2]) for name in names if name and name[2]})


def sweep(folder: Path) -> None:
    """Remove the locks and partial entries that dead runs have left."""
    leftovers: dict[str, list[Path]] = {}
    for path in folder.iterdir():
        if (name := _LEFTOVER.fullmatch(path.name)) and not path.is_symlink():
            leftovers.setdefault(name[1], []).extend([path] if name[2] else [])
    for key, partials in leftovers.items():
        claim = Claim(folder, key)
        try:
            for path in partials if claim.try_take() else ():
                shutil.rmtree(path, ignore_errors=True)
        except OSError:
            continue  # it belongs to another user
        finally:
            claim.release()


def _is_stopped(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    except psutil.Error:
        return False
