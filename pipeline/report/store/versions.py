"""Gives each run a version folder of its own, under a number that no run has had."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from pipeline.core.errors import InputError, remedy_for_writing
from pipeline.report.store import disk_space, names

_VERSION = re.compile(r"v[0-9]{4,}")
# Holds an empty file for each experiment's latest version, so a deleted one's number stays taken.
_CLAIMS_FOLDER = ".versions"


def claim_version(root: Path, name: str, stage_ids: Iterable[Iterable[str]] = ()) -> Path:
    """Creates the next version's folder. That is atomic, so runs that start together are safe.

    `stage_ids` has each job's stage ids, which must not collide on a disk that ignores case.
    """
    names.folder_name(name)
    try:
        _make_folder(root)
        if fault := disk_space.obstacle(root):
            raise fault
        for together in ([names.INDEX_FILE, name], *stage_ids):
            names.require_distinct(together, root)
        _make_folder(root / name)
        return _claim(root.absolute() / name, root / _CLAIMS_FOLDER / name)
    except OSError as error:
        raise InputError(
            f"cannot write reports under {root}: {error.strerror}. {remedy_for_writing(error)}"
        ) from error


def versions(experiment: Path) -> list[Path]:
    """An experiment's versions, oldest first. Empty if its folder cannot be listed."""
    try:
        found = [path for path in experiment.iterdir() if _VERSION.fullmatch(path.name)]
    except OSError:
        return []
    return sorted(found, key=_number)


def has_index(root: Path) -> bool:
    """Whether this folder has an index of reports, or will get one when its first run ends."""
    return (root / _CLAIMS_FOLDER).is_dir() or (root / names.INDEX_FILE).is_file()


def _claim(experiment: Path, claims: Path) -> Path:
    earlier = versions(claims)
    number = max(map(_number, [*earlier, *versions(experiment)]), default=0)
    while True:
        number += 1
        folder = experiment / f"v{number:04d}"
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        with suppress(PermissionError):  # in a shared root, these may be another user's
            claims.mkdir(parents=True, exist_ok=True)
            (claims / folder.name).touch()
            for note in earlier:
                note.unlink(missing_ok=True)
        return folder


def _make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError) as error:
        blocker = next(each for each in (path, *path.parents) if os.path.lexists(each))
        raise OSError(error.errno, f"{blocker} is not a folder") from error
    except ValueError as error:  # a null character
        raise OSError(None, str(error)) from error


def _number(version: Path) -> int:
    return int(version.name[1:])
