"""Thumbnails of samples."""

from __future__ import annotations

import base64
import colorsys
import io
from collections.abc import Mapping

import torch
from PIL import Image, ImageColor
from torch import Tensor

SIDE = 360  # the longer side of a thumbnail, in pixels
CHANGED = "#ff00c8"  # marks changed pixels, since few photos have this colour
LEAST_SIDE = 8  # a tensor with a shorter side is not shown as an image
_GOLDEN = 0.618034  # as a step in hue, it keeps neighbouring classes apart


def thumbnail(image: Image.Image) -> Image.Image:
    """A small image is enlarged without smoothing, so that its pixels can be seen."""
    scale = SIDE / max(image.size)
    width, height = (max(1, round(side * scale)) for side in image.size)
    resampling = Image.Resampling.NEAREST if scale > 2 else Image.Resampling.LANCZOS
    return image.convert("RGB").resize((width, height), resampling)


def of_tensor(pixels: Tensor, like: Tensor | None = None) -> Image.Image | None:
    """A tensor as a thumbnail, or None unless it has 1 or 3 channels on its first or last axis.

    Each channel is stretched from black to white, by its range in `like` if that is given. This
    roughly undoes a normalisation.
    """
    is_pixels = pixels.is_floating_point() or pixels.dtype == torch.uint8
    if not is_pixels or pixels.ndim != 3:
        return None
    axis = 0 if len(pixels) in (1, 3) else 2
    own, scale = (
        it.detach().cpu().movedim(axis, 0).float().nan_to_num(0, 0, 0)
        for it in (pixels, pixels if like is None else like)
    )
    if len(own) not in (1, 3) or min(own.shape[1:]) < LEAST_SIDE:
        return None
    if pixels.is_floating_point():
        low, high = scale.amin((1, 2), keepdim=True), scale.amax((1, 2), keepdim=True)
        own = (255 * (own - low) / (high - low)).nan_to_num(128).clamp(0, 255)
    return thumbnail(Image.fromarray(own.expand(3, -1, -1).permute(1, 2, 0).byte().numpy()))


def with_mask(
    picture: Image.Image | None, mask: Tensor, colours: Mapping[int, str], cover: float = 0.45
) -> Image.Image:
    """The picture in grey, with each class of the mask that has a colour laid over it."""
    picture = picture or thumbnail(Image.new("RGB", (mask.shape[1], len(mask)), "grey"))
    layer = torch.zeros(*mask.shape, 4, dtype=torch.uint8)
    for index, colour in colours.items():
        layer[mask == index] = torch.tensor([*ImageColor.getrgb(colour), round(255 * cover)]).byte()
    over = Image.fromarray(layer.numpy()).resize(picture.size, Image.Resampling.BOX)
    return Image.alpha_composite(picture.convert("L").convert("RGBA"), over).convert("RGB")


def encoded(image: Image.Image | None) -> str | None:
    """The image as a JPEG in base64, without the source file's metadata."""
    if image is None:
        return None
    file = io.BytesIO()
    Image.frombytes("RGB", image.size, image.tobytes()).save(
        file, "JPEG", quality=80, subsampling=0
    )
    return base64.b64encode(file.getvalue()).decode()


def colour_of(number: int) -> str:
    parts = colorsys.hsv_to_rgb(number * _GOLDEN % 1, 0.85, 1 - 0.25 * (number // 2 % 2))
    return "#" + bytes(round(255 * part) for part in parts).hex()
