"""Words the difference between the input that a model takes and the one that it was given."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

Shape = Sequence[int | None]

_CHANNEL_COUNTS = (1, 3, 4)


def fits(expected: Shape, found: Sequence[int]) -> bool:
    lengths = zip(expected, found, strict=False)
    return len(expected) == len(found) and all(a in (None, b) for a, b in lengths)


def shown(shape: Shape) -> str:
    return f"[{', '.join('any' if length is None else str(length) for length in shape)}]"


def shape_hint(expected: Shape, tensor: Tensor) -> str:
    """A sentence on the likely cause, or nothing."""
    if not expected:
        return "It is one number for the whole batch."
    found, sample = list(tensor.shape), expected[1:]
    if fits(sample, found[1:]):
        return (
            f"The model's batch size is fixed: set the data's batch_size to {expected[0]}, and its "
            "limit to a multiple of that."
        )
    if len(found) == len(expected) == 4:
        if fits(sample, [found[3], *found[1:3]]) or _is_channels_last(found, expected[1]):
            return "The data looks like NHWC, and the model takes NCHW: transpose(0, 3, 1, 2)."
        if fits(sample, [*found[2:], found[1]]):
            return "The data looks like NCHW, and the model takes NHWC: transpose(0, 2, 3, 1)."
    if len(found) > 2 and found[1] == 1 and fits(sample, found[2:]):
        return "Each sample seems to have a batch axis of its own. Remove it."
    if len(expected) == 4 and expected[1] == 1 and fits(expected[2:], found[1:]):
        return "The channel axis seems to be missing: x[:, None]."
    if fits(sample, found):
        return "The first axis must count samples. For a single one: x[None]."
    if len(found) == len(expected) == 2 and not tensor.is_floating_point():
        return f"For text, set the data's max_length to {expected[1]}."
    return ""


def type_hint(tensor: Tensor) -> str:
    is_pixels = tensor.dtype == torch.uint8 and tensor.ndim > 2
    return "Scale and normalise raw pixels as in training, and save floats." if is_pixels else ""


def _is_channels_last(found: Sequence[int], channels: int | None) -> bool:
    return channels in _CHANNEL_COUNTS and found[3] == channels != found[1]
