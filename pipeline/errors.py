"""Errors that users read, and the helpers that word them."""

from __future__ import annotations

import argparse
import difflib
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import NoReturn

_LIBRARY_FOLDERS = (
    sysconfig.get_path("stdlib"),
    sysconfig.get_path("purelib"),
    str(Path(__file__).parent),
)
_MAX_CAUSE_CHARS = 400
_MAX_CHOICES = 20


class InputError(ValueError):
    """Input was refused. The message names the cause and the remedy, so it needs no traceback."""


class DeviceAbsentError(RuntimeError):
    """The device asked for is not there. A stage that raises this is skipped, not failed."""


class RefusingParser(argparse.ArgumentParser):
    """Bad arguments are refused like any other input, where argparse would exit with 2."""

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See --help.")


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence to append to a refusal: the nearest choice, or else all of them."""
    known = sorted(choices)
    folded = {choice.lower(): choice for choice in known}
    close = [folded[match] for match in difflib.get_close_matches(word.lower(), folded, n=1)]
    close = close or [choice for choice in known if word and choice.startswith(word)]
    if close:
        return f"Did you mean '{close[0]}'?"
    shown = (choice or "''" for choice in known[:_MAX_CHOICES])
    listed = ", ".join(shown) + (", ..." if len(known) > _MAX_CHOICES else ".")
    return f"Choose from: {listed}" if known else ""


def is_library_file(filename: str) -> bool:
    """Whether code is Python's, an installed package's or ours, and so not the user's."""
    return filename.startswith(("<", *_LIBRARY_FOLDERS))


def describe(error: BaseException) -> str:
    """One short statement of a failure, with the line of the user's code that led to it."""
    if isinstance(error, InputError | DeviceAbsentError):
        return str(error)
    paragraph = str(error).strip().split("\n\n")[0]
    text = " ".join(paragraph.split())
    if len(text) > _MAX_CAUSE_CHARS:
        text = text[:_MAX_CAUSE_CHARS] + "..."
    cause = f"{type(error).__name__}: {text}" if text else type(error).__name__
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not is_library_file(frame.filename):
            return f"{cause} (at {frame.filename}:{frame.lineno}: {frame.line})"
    return cause
