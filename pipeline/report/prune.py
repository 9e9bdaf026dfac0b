"""`report prune`: chooses the old versions that can safely go, asks, and removes them.

The newest version always stays, so no later run can get a number that was used before.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

from pipeline.core.errors import InputError
from pipeline.report.formats import counted, printable, size
from pipeline.report.index.page import has_our_index, write_index
from pipeline.report.store import schema
from pipeline.report.store.files import (
    CONFIG_FILE,
    JOBS_FOLDER,
    MANIFEST_FILE,
    damage_refused,
    read_manifest,
    read_report,
)
from pipeline.report.store.manifest import Manifest
from pipeline.report.store.versions import versions
from pipeline.report.views.render import write_pages

_HALF_REMOVED = re.compile(r"\.v[0-9]{4,}\.pruning")
_MENTION = re.compile(r"([\w.-]+)[/\\]+(v[0-9]{4,})\b")


def prune(folder: Path, keep: int, yes: bool) -> int:
    """Prunes an output root, or one experiment's folder. Returns the exit status."""
    if keep < 1:
        raise InputError(f"--keep must be at least 1, not {keep}. The newest version always stays.")
    if folder.is_symlink():
        raise InputError(f"{folder} is a link. Name the folder itself: {folder.resolve()}")
    folder = folder.resolve()
    if not folder.is_dir() or (folder.name == JOBS_FOLDER and _manifest(folder.parent)):
        raise InputError(f"{folder} is neither an output root nor an experiment's folder.")
    if _manifest(folder):
        raise InputError(f"{folder} is one report. Name its experiment's folder, or the root.")
    old, spared = _plan(folder, keep)
    sizes = {path: _bytes_freed(path) for path in old}
    for path, reason in spared.items():
        print(printable(f"keep    {path}: {reason}"))
    for path in old:
        print(printable(f"remove  {path}  {size(sizes[path])}"))
    print(
        f"{counted(len(old), 'version')} to remove, which would free {size(sum(sizes.values()))}."
    )
    if not old or not (yes or _confirmed("Remove them for good?")):
        print("Nothing was removed.")
        return 0
    # While the question was open, a new run may have started to use one of them.
    old = [path for path in _plan(folder, keep)[0] if path in sizes]
    try:
        gone = [path for path in old if _remove(path)]
    finally:  # last, because a full disk has no room for a new index before this
        for root in filter(has_our_index, {path.parents[1] for path in old}):
            write_index(root)
    _mend_links(gone)
    freed = sum(sizes[path] for path in gone)
    print(f"Removed {counted(len(gone), 'version')} and freed {size(freed)}.")
    return int(gone != old)


def _mend_links(gone: list[Path]) -> None:
    """Redraws each page that links to a removed version as the previous one."""
    for experiment in {path.parent for path in gone}:
        links = [
            f'"../{path.name}/index.html"'.encode() for path in gone if path.parent == experiment
        ]
        for version in (it for it in versions(experiment) if not _obstacle(it)):
            with suppress(InputError, OSError), damage_refused(version):  # a dead link is harmless
                page = (version / "index.html").read_bytes()
                if any(link in page for link in links):
                    write_pages(read_report(version))


def _plan(folder: Path, keep: int) -> tuple[list[Path], dict[Path, str]]:
    """The folders to remove, and the versions that stay for another reason than being new."""
    old: list[Path] = []
    spared: dict[Path, str] = {}
    for experiment in (folder, *sorted(folder.glob("[!.]*/"))):
        if experiment.is_symlink():
            spared[experiment] = "it is a link"
            continue
        hidden = (it for it in experiment.glob(".v*/") if not it.is_symlink())
        old += (it for it in hidden if _HALF_REMOVED.fullmatch(it.name))
        spared |= {it: reason for it in versions(experiment) if (reason := _obstacle(it))}
        ended = [it for it in versions(experiment) if it not in spared]
        old += ended[:-keep]
        complete = (it for it in reversed(ended) if getattr(_manifest(it), "status", "") == "ok")
        if (latest := next(complete, None)) in old:
            spared[latest] = "it is the newest run that completed"
    old = [it for it in old if it not in spared]
    # What stays may need an old version, which then stays too and may need another.
    near = (it for root in {path.parents[1] for path in old} for it in root.glob("*"))
    users = [it for entry in near for it in (entry, *entry.glob("*")) if it not in old]
    for user in users:
        for path in _needed_by(user, old):
            spared[path] = f"{user} refers to it"
            old.remove(path)
            users.append(path)
    return old, spared


def _manifest(folder: Path) -> Manifest | None:
    """None unless quantscope wrote it. Many other tools write a manifest.json too."""
    with suppress(InputError, OSError, ValueError, TypeError):
        manifest, fields = read_manifest(folder), json.loads((folder / MANIFEST_FILE).read_bytes())
        return manifest if {"schema", *schema.FILES["manifest"][1]} <= set(fields) else None
    return None


def _obstacle(version: Path) -> str | None:
    """Why a version is never removed, whatever its age."""
    if version.is_symlink():
        return "it is a link"
    parts = (file.parent for file in version.glob(f"*/[0-9]*/{MANIFEST_FILE}"))  # a sweep's jobs
    runs = [_manifest(it) for it in (version, *parts)]
    if not all(runs):
        return "it is not a report that this quantscope can read"
    if any(it and it.status == "running" for it in runs):
        return "it is still running"
    submitted = version.glob(".submitit/*/*_submitted.pkl")  # these outlive a killed sweep
    if any(not any(file.parent.glob("*_result.pkl")) for file in submitted):
        return "its jobs may still be waiting in the cluster's queue"
    return None if os.access(version, os.W_OK) else "it is read-only"


def _needed_by(user: Path, old: list[Path]) -> list[Path]:
    """Those of `old` that a link points into, or that a report took a model or recipe from."""
    if user.is_symlink():
        return [it for it in old if Path(os.path.realpath(user)).is_relative_to(it)]
    named = set()
    for name in (CONFIG_FILE, MANIFEST_FILE):
        for file in (user / name, *user.glob(f"{JOBS_FOLDER}/*/{name}")):
            with suppress(OSError, ValueError):
                text = file.read_text(encoding="utf-8-sig")
                named |= {*_MENTION.findall(text if name == CONFIG_FILE else str(json.loads(text)))}
    return [it for it in old if (it.parent.name, it.name) in named]


def _bytes_freed(folder: Path) -> int:
    """A file with several hard links counts once, and only if all of them are in the folder."""
    files = (Path(parent, name).lstat() for parent, _, names in os.walk(folder) for name in names)
    links = Counter((it.st_ino, it.st_nlink, it.st_size) for it in files)
    return sum(length for (_, total, length), found in links.items() if found >= total)


def _confirmed(question: str) -> bool:
    if not (sys.stdin and sys.stdin.isatty()):
        raise InputError("there is no terminal to ask on, so nothing was removed. Add --yes.")
    with suppress(EOFError, KeyboardInterrupt):
        return input(f"{question} [y/N] ").strip().lower() in ("y", "yes")
    return False


def _remove(version: Path) -> bool:
    """Renames it first, so that a half-removed report is never listed or opened as a whole one."""
    try:
        if not _HALF_REMOVED.fullmatch(version.name):
            version = version.rename(version.with_name(f".{version.name}.pruning"))
        (version / MANIFEST_FILE).unlink(missing_ok=True)
        shutil.rmtree(version)
    except OSError as error:
        print(printable(f"error: {version} was not fully removed: {error}"), file=sys.stderr)
        return False
    return True
