"""Finds image files, and decodes them upright and with 8 bits to a channel."""

from __future__ import annotations

import hashlib
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from pipeline.core.errors import InputError
from pipeline.data.limits import check_image_size, too_large_image
from pipeline.data.options import IMAGE_SUFFIXES

# Whatever its suffix, a file goes only to these decoders: Pillow has others that start programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM")
_SYSTEM_NAMES = ("__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini")
_TURNED_SIDEWAYS = (5, 6, 7, 8)  # EXIF orientations
_PIECE_BYTES = 4096


def find_files(root: Path) -> tuple[list[Path], list[Path]]:
    """The images under a folder and its other files, both sorted and without hidden ones."""
    images: list[Path] = []
    others: list[Path] = []
    for folder, folders, files in os.walk(root, onerror=_refuse_folder, followlinks=True):
        here = Path(folder)
        above = {parent.resolve() for parent in (here, *here.parents)}
        folders[:] = sorted(
            name for name in folders if _is_visible(name) and (here / name).resolve() not in above
        )
        for file in (here / name for name in sorted(files) if _is_visible(name)):
            (images if file.suffix.lower() in IMAGE_SUFFIXES else others).append(file)
    return images, others


def read_image(path: Path, mode: str, white: Callable[[Path, np.ndarray], int]) -> Image.Image:
    """Decodes an image. Transparency is dropped, as training loaders drop it.

    For a file with more than 8 bits per channel, `white` gives the value of white.
    """
    with opened(path) as stored:
        values = _deep_values(path, stored)
        if values is None:
            image = _upright(stored)
        else:  # Pillow would clip these at 255
            scaled = values * (255 / white(path, values))
            image = Image.fromarray(scaled.round().astype(np.uint8))
        if image.mode == "P":
            image = image.convert("RGBA")
        return image.convert(mode)


def largest_deep_value(path: Path) -> float:
    """The image's largest value, or 0 if it has 8 bits per channel."""
    with opened(path) as image:
        values = _deep_values(path, image)
        return 0 if values is None else float(values.max())


def upright_size(path: Path) -> tuple[int, int]:
    with opened(path) as image:
        width, height = image.size
        turned = image.getexif().get(ExifTags.Base.Orientation) in _TURNED_SIDEWAYS
        return (height, width) if turned else (width, height)


def fingerprint(path: Path) -> bytes:
    """A hash that is equal for copies of a file. It reads only the start, middle and end."""
    try:
        size = path.stat().st_size
        digest = hashlib.blake2b(str(size).encode(), digest_size=12)
        with path.open("rb", buffering=0) as file:
            for offset in (0, size // 2, max(0, size - _PIECE_BYTES)):
                file.seek(offset)
                digest.update(file.read(_PIECE_BYTES))
    except OSError as error:
        raise _unreadable(path, error.strerror) from error
    return digest.digest()


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    Image.init()
    formats = [name for name in _FORMATS if name in Image.OPEN]
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(path, formats=formats) as image,
        ):
            check_image_size(path, *image.size)
            yield image
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise too_large_image(path, "has too many pixels") from error
    except UnidentifiedImageError as error:
        raise _unreadable(path, "its content is not an image of a known format") from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise _unreadable(path, getattr(error, "strerror", None) or error) from error


def _upright(image: Image.Image) -> Image.Image:
    return ImageOps.exif_transpose(image) or image


def _deep_values(path: Path, image: Any) -> np.ndarray | None:
    """The values of an undecoded image with more than 8 bits per channel, or else None."""
    if image.mode.startswith(("I", "F")):
        return np.nan_to_num(np.asarray(_upright(image)), posinf=0, neginf=0)
    if not any(re.search(r"RGB[AX]?;16", str(tile.args)) for tile in image.tile):
        return None
    # For colour, Pillow keeps only the high byte. Decoding in the other byte order gives the low
    # one.
    swapped: Any
    with opened(path) as swapped:
        swapped.tile = [tile._replace(args=_other_byte_order(tile.args)) for tile in swapped.tile]
        high, low = (np.asarray(_upright(it), np.uint16)[..., :3] for it in (image, swapped))
    return high << 8 | low


def _other_byte_order(args: Any) -> Any:
    """`args` is a decoder's raw mode, or a tuple that starts with it."""
    if isinstance(args, tuple):
        return (_other_byte_order(args[0]), *args[1:])
    is_big = args.endswith("B") or (args.endswith("N") and sys.byteorder == "big")
    return args[:-1] + ("L" if is_big else "B")


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _SYSTEM_NAMES


def _unreadable(path: Path, cause: object) -> InputError:
    return InputError(f"cannot read the image {path}: {cause}. Replace it or remove it.")


def _refuse_folder(error: OSError) -> None:
    raise InputError(f"cannot read the folder {error.filename}: {error.strerror}")
