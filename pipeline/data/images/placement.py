"""Finds where an image lies in the model's input, by sending a test pattern through its transform.

This needs no knowledge of the transform, so it works for the user's own transform too.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from pipeline.core.errors import InputError, describe
from pipeline.data.images.transforms import ImageTransform

_MARK_SHARES = (0.7, 0.2, 0.05)  # of a side. After a tight crop, only a small mark is whole
_SEEDS = 12  # this misses a random flip of half the images once in 2,000 times
_MOST_CHANNELS = 4
_SNAP = 1.5  # pixels by which a resize without smoothing may seem to move an edge
_MISPLACED = 0.01  # of the mark's area

Size = tuple[int, int]  # width and height


@dataclass(frozen=True)
class Placement:
    """A point of the upright image lies at `point * scale + offset` in the input. All are (x, y).

    Pixel 0 reaches from 0 to 1. A crop gives negative offsets, and padding in front positive ones.
    """

    size: Size
    input_size: Size
    scale: tuple[float, float]
    offset: tuple[float, float]

    def to_input(self, points: Tensor) -> Tensor:
        """Maps points whose last axis alternates x and y, such as boxes. Nothing is clipped."""
        scale, offset = self._along(points)
        return points * scale + offset

    def to_original(self, points: Tensor) -> Tensor:
        scale, offset = self._along(points)
        return (points - offset) / scale

    @property
    def content(self) -> Tensor:
        """The box of the input that shows the image, and no padding."""
        box = self.to_input(torch.tensor([0.0, 0.0, *self.size]))
        return box.clamp(min=0).minimum(torch.tensor(self.input_size * 2))

    def placed(self, pixels: Tensor, fill: int) -> Tensor:
        """Moves a (height, width) map, such as a mask, to where the image lies in the input."""
        x, y = (
            ((torch.arange(length, dtype=torch.float64) + 0.5 - offset) / scale).floor().long()
            for length, scale, offset in zip(self.input_size, self.scale, self.offset, strict=True)
        )
        columns, rows = x.clamp(0, self.size[0] - 1), y.clamp(0, self.size[1] - 1)
        return pixels[rows[:, None], columns].masked_fill(
            (rows != y)[:, None] | (columns != x), fill
        )

    def _along(self, points: Tensor) -> tuple[Tensor, Tensor]:
        pairs = points.shape[-1] // 2
        return torch.tensor(self.scale * pairs), torch.tensor(self.offset * pairs)


class Placements:
    """Finds and caches one transform's placement for each image size."""

    def __init__(self, transform: ImageTransform) -> None:
        self._transform = transform
        self._known: dict[Size, Placement] = {}

    def __call__(self, size: Size) -> Placement:
        if size not in self._known:
            marks = [(size, _MARK_SHARES[0]), *(((min(size),) * 2, it) for it in _MARK_SHARES)]
            found = (self._measured(size, *_mark(size, *it)) for it in marks)
            if (placement := next(filter(None, found), None)) is None:
                raise self._unknown("does not show the middle of an image")
            if not self._known:
                mark = _mark(size, *marks[0])[0]
                first = self._sent(mark)
                if not all(self._sent(mark, seed).equal(first) for seed in range(1, _SEEDS)):
                    raise self._unknown("is random")
            self._known[size] = placement
        return self._known[size]

    def _measured(self, size: Size, mark: np.ndarray, box: Sequence[int]) -> Placement | None:
        """The placement, or None if the input does not show the whole mark."""
        bright, dark = self._sent(mark), self._sent(~mark)
        if bright.shape != dark.shape:
            return None
        # Above 0 in the mark, below 0 in the rest of the image, and 0 in padding.
        contrast = bright - dark
        inside = (contrast > 0).nonzero().flip(1)
        if not len(inside):
            return None
        x, y = inside.double().mean(0).long().tolist()
        lines = (contrast[y], contrast[:, x])
        axes = [_axis(line, box[n], box[n + 2], size[n]) for n, line in enumerate(lines)]
        if axes[0] is None or axes[1] is None:
            return None
        scale, offset = zip(*axes, strict=True)
        placement = Placement(size, (len(lines[0]), len(lines[1])), scale, offset)
        # A flip or a turn moves the mark's notch. Its edges may be blurred or a pixel off.
        expected = placement.placed(torch.from_numpy(mark), False).float()[None]
        is_sure = torch.nn.functional.avg_pool2d(expected, 3, 1, 1).frac()[0] == 0
        wrong = (is_sure & (expected[0].bool() != (contrast > 0))).sum()
        if wrong > _MISPLACED * len(inside):
            raise self._unknown("does more than resize, crop and pad")
        return placement

    def _sent(self, mark: np.ndarray, seed: int = 0) -> Tensor:
        """Sends a black and white image through the transform, and returns its brightness."""
        try:
            inputs = self._transform(Image.fromarray(mark).convert(self._transform.mode), seed)
        except Exception as error:
            raise self._unknown(f"fails on a test image, with {describe(error)}") from error
        pixels = max(inputs.values(), key=Tensor.numel).float()
        if pixels.ndim == 2:
            return pixels
        if pixels.ndim != 3 or min(len(pixels), pixels.shape[2]) > _MOST_CHANNELS:
            raise self._unknown(f"gives shape {list(pixels.shape)}, which is not one image")
        return pixels.mean(0 if len(pixels) <= pixels.shape[2] else 2)

    def _unknown(self, why: str) -> InputError:
        return InputError(
            "the labels cannot be lined up with the model's input, since its preprocessing "
            f"({self._transform.origin}) {why}. Set data.preprocess to a transform for "
            "evaluation, or prepare the inputs and their labels in a `factory`."
        )


def _mark(size: Size, sides: Sequence[int], share: float) -> tuple[np.ndarray, Sequence[int]]:
    """The test pattern, a centred box with a notch at its top left, and the box's corners."""
    width, height = (max(1, round(side * share)) for side in sides)
    left, top = (size[0] - width) // 2, (size[1] - height) // 2
    mark = np.zeros(size[::-1], bool)
    mark[top : top + height, left : left + width] = True
    mark[top : top + height // 5, left : left + width * 2 // 5] = False
    return mark, (left, top, left + width, top + height)


def _axis(line: Tensor, start: int, end: int, length: int) -> tuple[float, float] | None:
    """The scale and the offset, from a line of contrast through the mark's middle."""
    inside, shown = (line > 0).nonzero().flatten(), line.nonzero().flatten()
    if not len(inside) or inside[0] == shown[0] or inside[-1] == shown[-1]:
        return None
    middle = int(inside[len(inside) // 2])
    # How much of each pixel the mark covers, so that blurred edges are found within a pixel.
    low, high = line[shown][line[shown] < 0].median(), line[middle]
    covered = ((line - low) / (high - low)).double()
    left = middle - float(covered[shown[0] : middle].sum())
    right = middle + float(covered[middle : shown[-1] + 1].sum())
    scale = (right - left) / (end - start)
    edges = (left - start * scale, right + (length - end) * scale)
    first, last = (
        seen if abs(edge - seen) <= max(_SNAP, _SNAP * length / (end - start) / 2) else round(edge)
        for edge, seen in zip(edges, (int(shown[0]), int(shown[-1]) + 1), strict=True)
    )
    return ((last - first) / length, float(first)) if last > first else None
