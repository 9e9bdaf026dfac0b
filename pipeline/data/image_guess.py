"""Guesses how to prepare images for a model that shows only the shape of its input."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from pipeline.data.images import upright_size
from pipeline.data.model_facts import ModelFacts

_CHANNEL_COUNTS = (1, 3)
_USUAL_SIDE = 224
_LARGEST_OWN_SIDE = 512  # larger images are photos, which nobody runs at full size
_FILES_MEASURED = 64


def guessed_numbers(facts: ModelFacts, files: Sequence[Path]) -> dict[str, Any] | None:
    """What `preprocess` takes as numbers, or None where the model seems to take no images."""
    shape = _sample_shape(facts)
    if len(shape) != 3:
        return None
    is_last = shape[0] not in _CHANNEL_COUNTS
    channels, height, width = (shape[2], *shape[:2]) if is_last else shape
    if channels not in _CHANNEL_COUNTS:
        return None
    if height is None or width is None:
        height, width = _own_size(files)
    size = height if height == width else [height, width]
    return {"size": size, "channels": channels, "layout": "nhwc" if is_last else "nchw"}


def _first_convolution(module: nn.Module) -> Any:
    """By attribute and not by class, so that quantized ones count too."""
    found = (part for part in module.modules() if isinstance(getattr(part, "in_channels", ""), int))
    return next(
        (part for part in found if isinstance(getattr(part, "kernel_size", ""), tuple)), None
    )


def _sample_shape(facts: ModelFacts) -> Sequence[int | None]:
    if stated := facts.specs or facts.examples:
        is_one_image = len(stated) == 1 and stated[0].dtype.is_floating_point
        return (stated[0].shape or ())[1:] if is_one_image else ()
    module = getattr(facts.model, "module", None)
    module = facts.model if isinstance(facts.model, nn.Module) else module
    conv = _first_convolution(module) if isinstance(module, nn.Module) else None
    return () if conv is None else (conv.in_channels, *[None] * len(conv.kernel_size))


def _own_size(files: Sequence[Path]) -> tuple[int, int]:
    sizes = {upright_size(file) for file in files[:: max(1, len(files) // _FILES_MEASURED)]}
    width, height = sizes.pop()
    is_usable = not sizes and max(width, height) <= _LARGEST_OWN_SIDE
    return (height, width) if is_usable else (_USUAL_SIDE, _USUAL_SIDE)
