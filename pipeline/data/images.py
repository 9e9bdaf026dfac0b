"""Finds image files, and decodes them upright and with 8 bits to a channel."""

from __future__ import annotations

import hashlib
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from pipeline.data.kinds import IMAGE_SUFFIXES
from pipeline.data.limits import check_image_size, too_large_image
from pipeline.errors import InputError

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


def read_image(path: Path, mode: str) -> Image.Image:
    """Transparency is dropped, as the loaders that models are trained with drop it."""
    with _opened(path) as stored:
        image = ImageOps.exif_transpose(stored)
        assert image is not None
        if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255
            image = _eight_bits(np.asarray(image))
        if image.mode == "P":
            image = image.convert("RGBA")
        return image.convert(mode)


def upright_size(path: Path) -> tuple[int, int]:
    with _opened(path) as image:
        width, height = image.size
        turned = image.getexif().get(ExifTags.Base.Orientation) in _TURNED_SIDEWAYS
        return (height, width) if turned else (width, height)


def fingerprint(path: Path) -> bytes:
    """Equal for copies of a file. It reads only the start, the middle and the end."""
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
def _opened(path: Path) -> Iterator[Image.Image]:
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
        raise _unreadable(path, "its content is no image of a known format") from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise _unreadable(path, getattr(error, "strerror", None) or error) from error


def _eight_bits(values: np.ndarray) -> Image.Image:
    """Integers count as 16-bit. Floats run to 1, or to 255 where any is over 1."""
    scale = 255 / 65535 if values.dtype.kind != "f" else 255 if np.nanmax(values) <= 1 else 1
    return Image.fromarray(np.nan_to_num(values * scale).round().clip(0, 255).astype(np.uint8))


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _SYSTEM_NAMES


def _unreadable(path: Path, cause: object) -> InputError:
    return InputError(f"cannot read the image {path}: {cause}. Replace it or remove it.")


def _refuse_folder(error: OSError) -> None:
    raise InputError(f"cannot read the folder {error.filename}: {error.strerror}")
