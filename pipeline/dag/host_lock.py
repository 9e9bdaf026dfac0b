"""Runs on one host compute side by side, but a stage that measures time gets the host to itself.

- Turns go in order of arrival, for all users. Other programs, and analyses that are called from
  Python, do not wait. `noisy_timing` reports them if they take a core that the timing needs.
- Runs take turns only if they share the folder `QUANTSCOPE_LOCK_DIR` (`/var/tmp/quantscope-lock`).
  If each container or Slurm job has a private `/var/tmp`, set it to a folder that all can see and
  that supports file locks. Different hosts may share that folder without waiting for each other.
- A single run waits up to `QUANTSCOPE_LOCK_WAIT` seconds (600), and a sweep's job without limit. A
  run that gives up waiting goes on, and a timing that overlaps another run raises `shared_host`.
- A process that dies loses its turn. So does one that is stopped for 5 s, as by Ctrl-Z.
"""

# A read-write lock keeps the runs apart. It cannot tell who holds it or who came first, so each run
# also leaves an empty file whose name describes its turn.

from __future__ import annotations

import math
import os
import platform
import sqlite3
import sys
import tempfile
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
from filelock import ReadWriteLock, Timeout

from pipeline.core.errors import InputError
from pipeline.core.scratch import process_space

FOLDER_VARIABLE, WAIT_VARIABLE = "QUANTSCOPE_LOCK_DIR", "QUANTSCOPE_LOCK_WAIT"
PLAIN_RUN_PATIENCE = 600.0  # seconds. A sweep's jobs wait for as long as it takes

_POLL_SECONDS = 0.1
_QUIET_SECONDS, _REMINDER_SECONDS = 1.0, 300.0
_STOPPED_SECONDS = 5.0  # profilers and debuggers stop a process for moments
_CLOCK_SLACK_SECONDS = 2.0


class Turn(NamedTuple):
    since_ns: int
    pid: int
    within: int  # `since_ns` of the turn whose stage started this run, or 0
    alone: int
    holds: int = 0

    @property
    def name(self) -> str:
        return ".".join([process_space(), *map(str, map(int, self))])

    def status(self) -> str:
        with suppress(psutil.Error, OverflowError):
            process = psutil.Process(self.pid)
            if process.create_time() < self.since_ns / 1e9 + _CLOCK_SLACK_SECONDS:  # not reused
                return process.status()
        return psutil.STATUS_ZOMBIE

    def is_stopped(self) -> bool:
        return self.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)


class HostLock:
    """One run's use of the lock. It ends a turn before it asks for the next, to avoid deadlock."""

    def __init__(self, patience_seconds: float = math.inf) -> None:
        self.waited_seconds = 0.0  # over all its turns
        self._patience, self._folder = patience_seconds, host_folder()
        self._turn: Turn | None = None
        self._lock: ReadWriteLock | None = None
        self._is_locked = self._has_complained = self._has_given_up = False
        self._outer: list[Turn] = []
        self._passed: set[int] = set()

    def take(self, alone: bool, say: Callable[[str], None]) -> float:
        """End the present turn and wait for the next. Returns the seconds that it waited."""
        self.close()
        start = time.monotonic()
        try:
            _make_for_all_users(self._folder)
            family = {os.getpid(), *(parent.pid for parent in psutil.Process().parents())}
            self._outer = [t for t in turns(self._folder) if t.holds and t.pid in family]
            within = self._outer[-1].since_ns if self._outer else 0
            self._turn = turn = Turn(time.time_ns(), os.getpid(), within, alone)
            (self._folder / turn.name).touch(exist_ok=False)
            self._lock = _lock_for_all_users(self._folder / f"{within}.lock")
            self._wait(turn, say)
            self._turn = turn._replace(holds=1)
            (self._folder / turn.name).rename(self._folder / self._turn.name)
        except (OSError, ValueError, sqlite3.Error, psutil.Error) as error:
            self.close()
            if not self._has_complained:
                self._has_complained = True
                say(
                    f"cannot use the host lock in {self._folder.parent} "
                    f"({getattr(error, 'strerror', None) or error}), so other runs may compute "
                    f"during a timing. Set {FOLDER_VARIABLE} to a folder that all runs on this "
                    "host can write."
                )
        waited = time.monotonic() - start
        self.waited_seconds += waited
        return waited

    def close(self) -> None:
        """End the present turn."""
        for name in (self._turn.name, f"{self._turn.since_ns}.lock") if self._turn else ():
            with suppress(OSError):
                (self._folder / name).unlink()
        if self._lock is not None:
            self._lock.close()
        self._turn, self._lock, self._is_locked = None, None, False

    def company(self) -> set[int] | None:
        """The other runs that are working during this turn, despite the lock. None if unknown."""
        if self._turn is not None and all(turn.alone for turn in self._outer):
            with suppress(OSError):
                holders = [turn for turn in self._rivals(self._turn) if turn.holds]
                if holders or self._is_locked:
                    return {turn.pid for turn in holders if not turn.is_stopped()}
        return None

    def _wait(self, own: Turn, say: Callable[[str], None]) -> None:
        start, next_word = time.monotonic(), _QUIET_SECONDS
        stopped: dict[Turn, float] = {}  # since when
        while True:
            rivals = [turn for turn in self._rivals(own) if turn.holds or turn < own]
            ahead = [turn for turn in rivals if turn.since_ns not in self._passed]
            # A run that we stopped waiting for may still hold the lock. We then go on without it.
            if not ahead and (self._acquire(own) or rivals or self._has_given_up):
                return
            waited = time.monotonic() - start
            stopped = {turn: stopped.get(turn, waited) for turn in ahead if turn.is_stopped()}
            if idle := [t for t, since in stopped.items() if waited - since > _STOPPED_SECONDS]:
                say(f"not waiting for {_named(idle)}: stopped, as by Ctrl-Z")
                self._passed.update(turn.since_ns for turn in idle)
            elif waited >= self._patience:
                say(f"not waiting for {_named(ahead)} after {waited:.0f} s ({WAIT_VARIABLE})")
                self._passed.update(turn.since_ns for turn in ahead)
                self._has_given_up = not ahead
            else:
                if waited >= next_word:
                    next_word += _REMINDER_SECONDS
                    why = "to time alone on this host" if own.alone else "for a timing"
                    say(f"waiting {why}, behind {_named(ahead)}")
                time.sleep(_POLL_SECONDS)

    def _acquire(self, own: Turn) -> bool:
        assert self._lock is not None
        with suppress(Timeout):
            (self._lock.acquire_write if own.alone else self._lock.acquire_read)(_POLL_SECONDS)
            self._is_locked, self._has_given_up = True, False
        return self._is_locked

    def _rivals(self, own: Turn) -> list[Turn]:
        """The turns that conflict with `own`. A nested run competes only with its siblings."""
        siblings = (t for t in turns(self._folder) if t != own and t.within == own.within)
        return [turn for turn in siblings if turn.alone or own.alone]


def patience(default: float = math.inf) -> float:
    """How many seconds to wait for a turn."""
    written = os.environ.get(WAIT_VARIABLE)
    with suppress(ValueError):
        if (seconds := float(written or default)) >= 0:
            return seconds
    raise InputError(f"{WAIT_VARIABLE} is {written!r}. Set it to a number of seconds, or to inf.")


def host_folder() -> Path:
    """One folder for all users and containers. Under Slurm, TMPDIR and often /tmp are private."""
    usual = [] if sys.platform == "win32" else ["/var/tmp", "/tmp"]
    base = next((path for path in usual if os.access(path, os.W_OK)), tempfile.gettempdir())
    folder = os.path.expanduser(os.environ.get(FOLDER_VARIABLE) or f"{base}/quantscope-lock")  # noqa: PTH111 - this one never raises
    host = platform.node().encode()
    with suppress(OSError):
        host = Path("/proc/sys/kernel/random/boot_id").read_bytes()
    return Path(folder, f"{zlib.crc32(host):08x}").absolute()


def turns(folder: Path) -> list[Turn]:
    """The turns of living processes, oldest first. The files of dead processes are removed."""
    found = []
    for path in list(folder.glob(f"{process_space()}.*")):
        with suppress(OSError, TypeError, ValueError):
            turn = Turn(*map(int, path.name.split(".")[1:]))
            if turn.status() == psutil.STATUS_ZOMBIE:
                path.unlink()
            else:
                found.append(turn)
    return sorted(found)


def _make_for_all_users(folder: Path) -> None:
    # The inner folder is not sticky, or Linux would keep one user from opening another's lock.
    for path, mode in ((folder.parent, 0o1777), (folder, 0o777)):
        with suppress(FileExistsError):
            path.mkdir(parents=True)
            path.chmod(mode)
        if path.is_symlink() and (path == folder or not os.environ.get(FOLDER_VARIABLE)):
            raise OSError("it is a link, which anyone may have put there")


def _lock_for_all_users(path: Path) -> ReadWriteLock:
    with suppress(FileExistsError), path.open("x") as file:
        os.chmod(file.fileno() if os.chmod in os.supports_fd else path, 0o666)  # noqa: PTH101
    return ReadWriteLock(path, is_singleton=False)


def _named(queue: list[Turn]) -> str:
    pids = ", ".join(str(turn.pid) for turn in queue)
    return f"process{'es' * (len(queue) > 1)} {pids}" if queue else "a run in another container"
