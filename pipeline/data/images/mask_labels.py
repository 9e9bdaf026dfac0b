"""Reads a folder of masks, and resizes and crops each one as its image is preprocessed."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from pipeline.core.errors import InputError
from pipeline.data.images.files import find_files, opened
from pipeline.data.images.label_readers import LabelReader
from pipeline.data.images.mask_names import is_lossy, is_named_as_mask, masks_among, paired
from pipeline.data.images.placement import Placement
from pipeline.data.labels.classes import NO_LABEL, label_values
from pipeline.data.reading import Reading
from pipeline.data.spool import KeptInputs

_SURVEYED = 256
_UNLABELLED = "255"
_WHITES = (255, 65535)
_COLOURS_SHOWN = 8
_COLOUR = 1 << 24  # added to a colour's number, so that it differs from every grey value


class MaskLabels(LabelReader):
    is_annotation = False

    def __init__(self, path: Path, root: Path, images: Sequence[Path], reading: Reading) -> None:
        masks, folder, above = find_files(path)[0], path.resolve(), root.resolve()
        if above.is_relative_to(folder):  # the masks lie among the images
            masks = masks_among(masks, path) or list(filter(is_named_as_mask, masks))
        taken = {folder / it.relative_to(path) for it in masks}
        images = [it for it in images if above / it.relative_to(root) not in taken]
        self._masks = paired(images, root, masks, path)
        if not self._masks:
            names = [f"{it[0].name}" if it else "none" for it in (images, masks)]
            raise InputError(
                f"no image in {root} has a mask of its name in {path}. The first image is "
                f"{names[0]}, and the first mask {names[1]}."
            )
        if lossy := next(filter(is_lossy, self._masks.values()), None):
            raise InputError(f"{lossy} is a JPEG, which blurs a mask's classes. Save masks as PNG.")
        self.images, self._reading = list(self._masks), reading
        self._numbers = {image: number for number, image in enumerate(self.images)}
        self._kept, self._indices = KeptInputs(), dict[int, int]()
        notes = [f"the masks are those in {path}"]
        if without := [it for it in images if it not in self._masks]:
            notes.append(f"left out {len(without)} image(s) without a mask, such as {without[0]}")
        if self._white:
            notes.append(f"the masks hold only 0 and {self._white}, so that is class 1")
        self.notes = notes

    @classmethod
    def reads(cls, path: Path) -> bool:
        return path.is_dir() and bool(find_files(path)[0])

    def read(self, image: Path, placement: Placement) -> Tensor:
        kept = self._kept.get(self._numbers[image], lambda _: {"": self._placed(image, placement)})
        return kept[""].long()

    def _placed(self, image: Path, placement: Placement) -> Tensor:
        mask = self._masks[image]
        values, places = torch.from_numpy(_fitted(mask, image, placement.size)).unique(
            return_inverse=True
        )
        indices = torch.tensor([self._index(it, mask) for it in values.tolist()], dtype=torch.int32)
        return placement.placed(indices[places], NO_LABEL)

    @cached_property
    def _white(self) -> int | None:
        """The value of white, if the masks are only black and white."""
        if self._reading.classes is not None or self._reading.ignore_label is not None:
            return None
        masks, seen = list(self._masks.values()), {0}
        for mask in masks[:: -(-len(masks) // _SURVEYED)]:
            with opened(mask) as stored:
                seen |= set(np.unique(_values(stored)).tolist())
            if max(seen) >= _COLOUR:
                raise _colours_refusal(mask, seen)
            if len(seen) > 2:
                return None
        return max(seen) if max(seen) in _WHITES else None

    def _index(self, value: int, mask: Path) -> int:
        if value not in self._indices:
            self._indices[value] = self._new_index(value, mask)
        return self._indices[value]

    def _new_index(self, value: int, mask: Path) -> int:
        reading, listed = self._reading, [str(it).casefold() for it in self._reading.classes or ()]
        if self._white:
            if value not in (0, self._white):
                raise InputError(
                    f"{mask} holds {value}, but most masks hold only 0 and {self._white}. Say "
                    "what the values are with data.classes or data.ignore_label."
                )
            return int(value > 0)
        by_colour = any(it.startswith("#") for it in listed)
        name = _colour(value) if by_colour or value >= _COLOUR else str(value)
        if name == str(reading.ignore_label).casefold() or (
            name == _UNLABELLED and name not in listed
        ):
            return NO_LABEL
        if value >= _COLOUR and not by_colour:
            raise _colours_refusal(mask, {value})
        return int(label_values({name: str(mask)}, reading, None)[0][name])


def _fitted(mask: Path, image: Path, size: tuple[int, int]) -> np.ndarray:
    """The mask's values at the size of the upright image."""
    with opened(image) as photo:
        orientation = photo.getexif().get(ExifTags.Base.Orientation, 1)
    with opened(mask) as stored:
        if not _has_shape(stored.size, size):  # the mask was drawn before the image's EXIF rotation
            stored.getexif().setdefault(ExifTags.Base.Orientation, orientation)
        upright = ImageOps.exif_transpose(stored) or stored
        if not _has_shape(upright.size, size):
            raise InputError(
                f"{mask} is {upright.width}×{upright.height} and {image} is {size[0]}×{size[1]}, "
                "so they cannot be lined up. Save each mask at its image's size."
            )
        return _values(upright.resize(size, Image.Resampling.NEAREST))


def _has_shape(one: tuple[int, int], other: tuple[int, int]) -> bool:
    """Whether the two sizes have the same proportions, to within a pixel."""
    return abs(one[0] * other[1] - one[1] * other[0]) <= max(*one, *other)


def _values(mask: Image.Image) -> np.ndarray:
    """The value of each pixel: a palette index, a grey level or a colour's number."""
    if mask.mode in ("P", "PA"):
        indices = np.atleast_3d(np.array(mask))[..., 0].astype(np.int64)
        palette = np.array(mask.getpalette() or [], np.int64).reshape(-1, 3)
        used = np.unique(indices)
        # PNG optimisers store grey images with a palette, whose indices then mean nothing.
        is_grey = used[-1] < len(palette) and (palette == palette[:, :1]).all()
        are_distinct = is_grey and len(set(palette[used, 0])) == len(used) and palette.any()
        return palette[indices, 0] if are_distinct else indices
    if mask.mode in ("LA", "RGBA"):
        *colours, alpha = (np.array(it, np.int64) for it in mask.split())
        if not any(map(np.ptp, colours)) and alpha.min() < 255:  # drawn on a transparent ground
            return alpha
    if len(mask.getbands()) < 3:
        return np.atleast_3d(np.array(mask))[..., 0].astype(np.int64)
    red, green, blue = np.array(mask.convert("RGB"), np.int64).transpose(2, 0, 1)
    return np.where(
        (red == green) & (red == blue), red, _COLOUR + (red << 16) + (green << 8) + blue
    )


def _colour(value: int) -> str:
    return f"#{value - _COLOUR if value >= _COLOUR else value * 0x010101:06x}"


def _colours_refusal(mask: Path, values: set[int]) -> InputError:
    colours = ",".join(f'"{_colour(it)}"' for it in sorted(values | {0})[:_COLOURS_SHOWN])
    return InputError(
        f"{mask} holds colours, not class indices. List every class's colour in the order of the "
        f"model's outputs, as in 'data.classes=[{colours}]'."
    )
