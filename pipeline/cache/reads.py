"""Follows the files that the user's code opens by itself, since a model may depend on them."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any

from pipeline.cache.files import (
    FileState,
    NoFingerprintError,
    known_sha256,
    shown_path,
    state_of,
    text_sha256,
)
from pipeline.cache.user_code import OWN_PACKAGE, is_installed

_OPENS = {"open", "os.listdir", "os.scandir", "sqlite3.connect"}
_LEAVES = {
    "subprocess.Popen": "starts a program",
    "os.system": "starts a program",
    "socket.connect": "uses the network",
}
_OWN = f"{OWN_PACKAGE}{os.sep}"
_OWN_READERS = tuple(f"{_OWN}{package}{os.sep}" for package in ("data", "cache"))
_NO_FILES = ("/proc/", "/sys/", "/dev/")
_MOST_FILES = 10_000

_listening: list[Reads] = []


class Reads:
    """Of a whole run, since what one stage has read may stay in memory for the next."""

    def __init__(self) -> None:
        self._states: dict[Path, FileState | None] = {}
        self._written: set[Path] = set()
        self._unseen: str | None = None

    @contextmanager
    def recording(self) -> Iterator[None]:
        _install_hook()
        self._unseen = None
        _listening.append(self)
        try:
            yield
        finally:
            _listening.remove(self)

    def hashes(self) -> dict[str, str | None]:
        if self._unseen:
            raise NoFingerprintError(f"its code {self._unseen}, and may get another answer later")
        if len(self._states) > _MOST_FILES:
            raise NoFingerprintError(f"its code has opened over {_MOST_FILES:,} files")
        states = dict(self._states)
        found = {shown_path(path): _content(path) for path in states}
        for path, state in states.items():
            if state_of(path) != state:
                raise NoFingerprintError(f"{shown_path(path)} has changed since the run opened it")
        return found

    def _note(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in _LEAVES:
            self._unseen = _LEAVES[event]
        elif not isinstance(arguments[0], int):  # a descriptor was noted as it was opened
            path = Path(os.fsdecode(arguments[0] or ".")).absolute()
            flags = arguments[2] if event == "open" else os.O_RDONLY
            if flags & (os.O_TRUNC | os.O_EXCL):
                self._written.add(path)  # what it reads back is its own work
            is_foreign = is_installed(str(path)) or str(path).startswith(_NO_FILES)
            if not (flags & os.O_WRONLY or is_foreign or path in self._written):
                self._states.setdefault(path, state_of(path))


def changed_file(hashes: Mapping[str, str | None]) -> str | None:
    return next((name for name, old in hashes.items() if _content(Path(name)) != old), None)


def _content(path: Path) -> str | None:
    """None for what is not there, which counts too."""
    if path.is_dir():
        return text_sha256(repr(sorted(item.name for item in path.iterdir())))
    if path.exists() and not path.is_file():
        raise NoFingerprintError(f"its code reads {path}, which is no plain file")
    return known_sha256(path)


@functools.cache
def _install_hook() -> None:
    sys.addaudithook(_hear)  # it cannot be removed


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if _listening and (event in _OPENS or event in _LEAVES) and _is_users(sys._getframe(1)):
        with suppress(TypeError, ValueError, OSError):  # the call itself will say so
            _listening[-1]._note(event, arguments)


def _is_users(frame: FrameType | None) -> bool:
    """Whether the user's code, or any model's `forward`, is behind a call.

    Imports and samples are left out: a key has them already.
    """
    found = False
    while frame is not None and not frame.f_code.co_filename.startswith(_OWN):
        file = frame.f_code.co_filename
        if not found and file.startswith("<frozen importlib"):
            return False
        is_own_code = not (file.startswith("<") or is_installed(file))
        found = found or is_own_code or frame.f_code.co_name == "forward"
        frame = frame.f_back
    return found and not (frame and frame.f_code.co_filename.startswith(_OWN_READERS))
