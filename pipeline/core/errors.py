"""The errors that users see, and helpers that build their messages."""

from __future__ import annotations

import argparse
import difflib
import errno
import os
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NoReturn

from pipeline.core import extras
from pipeline.core.redaction import redact

_LIBRARY_FOLDERS = (
    sysconfig.get_path("stdlib"),
    sysconfig.get_path("purelib"),
    str(Path(__file__).parents[1]),
)
_MAX_CAUSE_CHARS = 400
_MAX_CHOICES = 20
_NAME_CHARS, _NAME_WORDS, _CLIPPED_CHARS = 40, 3, 12
_REMEDIES_FOR_ROOM = {
    errno.ENOSPC: "Free some space",
    errno.EDQUOT: "Free some of your quota",
    errno.EFBIG: "Raise the limit on file size (ulimit -f)",
}


class InputError(ValueError):
    """Input was refused. The message names the cause and the remedy, so it needs no traceback."""

    report: Any = None  # the `Report` with the finished stages, if `run` raised this error


class NoLayersError(InputError):
    """A per-layer analysis cannot read the layers of its models. Its stage is skipped."""


class UnfitRuntimeError(InputError):
    """The runtime cannot run this kind of model. In a sweep over runtimes, the stage is skipped."""


class DeviceAbsentError(RuntimeError):
    """The requested device is not available. A stage that raises this is skipped, not failed."""


class ReportError(Exception):
    """A report cannot be written, so its run is over. The message names cause and remedy."""


class CannotWriteError(ReportError, OSError):
    """One of a report's files could not be written."""

    def __init__(self, path: Path, cause: OSError) -> None:
        OSError.__init__(self, cause.errno, cause.strerror or str(cause), str(path))

    def __str__(self) -> str:
        return f"cannot write {self.filename}: {self.strerror}. {remedy_for_writing(self)}"


class RefusingParser(argparse.ArgumentParser):
    """Raises an InputError for bad arguments, where argparse would exit with status 2."""

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See --help.")


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence for an error message. It suggests the nearest choice, or lists all choices."""
    known = sorted(choices)
    folded = {choice.lower(): choice for choice in known}
    close = [folded[match] for match in difflib.get_close_matches(word.lower(), folded, n=1)]
    close = close or [choice for choice in known if word and choice.startswith(word)]
    if close:
        return f"Did you mean '{close[0]}'?"
    shown = (choice or "''" for choice in known[:_MAX_CHOICES])
    listed = ", ".join(shown) + (", ..." if len(known) > _MAX_CHOICES else ".")
    return f"Choose from: {listed}" if known else ""


def clipped(cell: str) -> str:
    """Shortens a cell of the user's data for a message, since messages are stored in reports."""
    is_name = len(cell) <= _NAME_CHARS and len(cell.split()) <= _NAME_WORDS
    return cell if is_name else f"{cell[:_CLIPPED_CHARS]}..."


def with_home(path: str | os.PathLike[str]) -> Path:
    """Expands a leading `~`. pathlib's own error for `~typo` does not name the path."""
    try:
        return Path(path).expanduser()
    except RuntimeError as error:
        raise InputError(f"{path} starts with ~NAME, but there is no such user.") from error


def lack_of_room(error: BaseException | None) -> OSError | None:
    """The OSError for a full disk, a quota or a file size limit that caused this error, if any."""
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, OSError) and error.errno in _REMEDIES_FOR_ROOM:
            return error
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return None


def remedy_for_writing(error: OSError) -> str:
    remedy = _REMEDIES_FOR_ROOM.get(error.errno or 0)
    return f"{remedy}, or set another output_root." if remedy else "Set another output_root."


def is_library_file(filename: str) -> bool:
    """Whether code is Python's, an installed package's or ours, and so not the user's."""
    return filename.startswith(("<", *_LIBRARY_FOLDERS))


def describe(error: BaseException) -> str:
    """One short statement of a failure, with the line of the user's code that led to it."""
    if isinstance(error, InputError | DeviceAbsentError | ReportError):
        return redact(str(error))
    if isinstance(error, ModuleNotFoundError) and error.name in extras.MODULES:
        return extras.missing(extras.MODULES[error.name], error.name)
    paragraph = redact(str(error)).strip().split("\n\n")[0]  # before a cut can split a secret
    text = " ".join(paragraph.split())
    if len(text) > _MAX_CAUSE_CHARS:
        text = text[:_MAX_CAUSE_CHARS] + "..."
    cause = f"{type(error).__name__}: {text}" if text else type(error).__name__
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not is_library_file(frame.filename):
            return f"{cause} (at {frame.filename}:{frame.lineno}: {redact(frame.line or '')})"
    return cause
