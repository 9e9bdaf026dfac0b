"""What the readers of labelled boxes share: finding each image's entry, and skipping a class."""

from __future__ import annotations

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PureWindowsPath

from pipeline.core.errors import InputError, did_you_mean
from pipeline.data.reading import Reading

_KINDS = ("images", "labels")  # the folders in which the two trees differ


def entries_of(images: Sequence[Path], entries: Iterable[str], source: Path) -> dict[Path, str]:
    """Each image's entry in the labels, matched by file stem and then by parent folders."""
    by_stem = defaultdict(list)
    for entry in entries:
        by_stem[_parts(entry)[0]].append(entry)
    fits = [
        (_likeness(image, entry), image, entry)
        for image in images
        for entry in by_stem.get(_parts(image.name)[0], ())
    ]
    # If folders tell val/1 from train/1, never match the two, even if one has no entry.
    has_folders = any(likeness[0] > 1 for likeness, _, _ in fits)
    found: dict[Path, tuple[tuple[int, ...], str]] = {}
    owners: dict[str, tuple[tuple[int, ...], Path]] = {}
    for likeness, image, entry in sorted(fits, key=lambda it: it[0], reverse=True):
        if has_folders and likeness[0] == 1 < len(_parts(entry)):
            continue
        for rival, own, whose in (
            (found.get(image), entry, image),
            (owners.get(entry), image, entry),
        ):
            if rival is not None and rival[0] == likeness:
                raise InputError(
                    f"{source}: {whose} matches both {own} and {rival[1]}. Point data.path and "
                    "data.label at one split, and give each image a different name."
                )
        if image not in found and entry not in owners:
            found[image], owners[entry] = (likeness, entry), (likeness, image)
    return {image: found[image][1] for image in images if image in found}


def ignored_category(reading: Reading, names: Mapping[int, str]) -> int | None:
    if (given := reading.ignore_label) is None or isinstance(given, int):
        return given
    if (found := next((it for it in names if names[it] == given), None)) is None:
        hint = did_you_mean(given, names.values())
        raise InputError(f"data.ignore_label: the labels have no class '{given}'. {hint}")
    return found


def _parts(name: str) -> list[str]:
    """The file's stem, then its folders from the inside out. Both kinds of slash are accepted."""
    path = PureWindowsPath(unicodedata.normalize("NFC", name).casefold())
    return [path.stem, *(part for part in path.parts[-2::-1] if part not in _KINDS)]


def _likeness(image: Path, entry: str) -> tuple[int, ...]:
    one, other = _parts(str(image.absolute())), _parts(entry)
    same = next((n for n, it in enumerate(other) if one[n : n + 1] != [it]), len(other))
    return same, same == len(other), image.name == PureWindowsPath(entry).name
