"""Unlabelled crops of the two photographs that scikit-learn ships, prepared as for ImageNet."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from sklearn.datasets import load_sample_images
from torch import Tensor
from torch.nn import functional

_MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
_STD = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)
_SMALLEST_SIDE = 128


def crops(count: int = 256, size: int = 224) -> Iterator[Tensor]:
    """Random squares, resized and half of them mirrored, drawn from torch's global generator."""
    photos = [torch.tensor(image).permute(2, 0, 1) / 255 for image in load_sample_images().images]
    for number in range(count):
        photo = photos[number % len(photos)]
        _, height, width = photo.shape
        side = _between(_SMALLEST_SIDE, height)
        top, left = _between(0, height - side), _between(0, width - side)
        crop = photo[None, :, top : top + side, left : left + side]
        crop = functional.interpolate(crop, (size, size), mode="bilinear", antialias=True)
        yield ((crop.flip(-1) if _between(0, 1) else crop) - _MEAN) / _STD


def _between(low: int, high: int) -> int:
    return int(torch.randint(low, high + 1, ()))
