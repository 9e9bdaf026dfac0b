"""Pairs images with their masks by the files' names."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from pipeline.core.errors import InputError
from pipeline.data.images.files import opened
from pipeline.data.options import IMAGE_SUFFIXES

_MASK = "masks?|seg|segmentation|labels?|gt|anno|annotation|gtfine_labeltrainids"
_IMAGE = "img|image|sat|leftimg8bit"
_OF_MASK, _OF_IMAGE = (re.compile(rf"[-_. ]({it})$|^({it})[-_. ]") for it in (_MASK, _IMAGE))
_MASK_FOLDER = re.compile(rf"(^|[-_ ])({_MASK}|annotations|trimaps|ground.?truth)$|^segmentation")
_MOST_COLOURS = 64
_LOSSY = (".jpg", ".jpeg", ".jpe", ".jfif")


def is_named_as_mask(file: Path) -> bool:
    return bool(_OF_MASK.search(file.stem.casefold()))


def paired(
    images: Sequence[Path], root: Path, masks: Sequence[Path], folder: Path
) -> dict[Path, Path]:
    """The mask of each image that has one. If several masks have its name, subfolders decide."""
    by_name: dict[str, list[Path]] = defaultdict(list)
    for mask in masks:
        stem = mask.stem.casefold()
        if (inner := Path(stem)).suffix in IMAGE_SUFFIXES:  # as in photo.jpg.png
            stem = inner.stem
        for name in {stem, _OF_MASK.sub("", stem)}:
            by_name[name].append(mask)
    found = {}
    for image in images:
        stem = image.stem.casefold()
        found[image] = by_name.get(stem) or by_name.get(_OF_IMAGE.sub("", stem), [])
    pairs, owners = {}, dict[Path, Path]()
    for image, own in found.items():
        place = _folders(image, root)
        alike = [it for it in own if _folders(it, folder) == place]
        # A mask in another subfolder belongs to another image, unless the masks have no subfolders.
        own = alike or [it for it in own if not (place and _folders(it, folder))]
        if len(own) > 1:
            raise InputError(f"both {own[0]} and {own[1]} could be the mask of {image}. Keep one.")
        if own and (other := owners.setdefault(own[0], image)) != image:
            raise InputError(f"{own[0]} could be the mask of both {other} and {image}. Rename one.")
        if own:
            pairs[image] = own[0]
    return pairs


def masks_among(files: Sequence[Path], root: Path) -> list[Path]:
    """The files that are clearly masks of the other files, by their own or their folder's name."""
    named = {
        it
        for it in files
        if is_named_as_mask(it)
        or any(_MASK_FOLDER.search(part.casefold()) for part in it.parent.relative_to(root).parts)
    }
    stems = {_OF_IMAGE.sub("", it.stem.casefold()) for it in files if it not in named}
    stems |= {it.stem.casefold() for it in files if it not in named}
    masks = [it for it in files if it in named and not is_lossy(it)]
    matched = sum(_OF_MASK.sub("", it.stem.casefold()) in stems for it in masks)
    if 2 * matched <= len(named):
        return []
    # Photos have many colours, and `mask` may be the name of a class.
    with opened(masks[0]) as first:
        return masks if first.convert("RGB").getcolors(_MOST_COLOURS) else []


def is_lossy(file: Path) -> bool:
    return file.suffix.lower() in _LOSSY


def _folders(file: Path, root: Path) -> list[str]:
    """The file's subfolders, except those named like `images` or `masks`."""
    parts = (part.casefold() for part in file.parent.relative_to(root).parts)
    return [it for it in parts if not (_MASK_FOLDER.search(it) or re.search(rf"({_IMAGE})s?$", it))]
