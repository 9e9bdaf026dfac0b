"""Infers the shape of the images that a model takes, and suggests the usual preprocessing."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from pipeline.core.errors import InputError
from pipeline.data.images.files import upright_size
from pipeline.data.model_facts import ModelFacts

_CHANNEL_COUNTS = (1, 3)
_USUAL_SIDE = 224
_LARGEST_OWN_SIDE = 512  # larger images are photos, which nobody runs at full size
_FILES_MEASURED = 64
_IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
_IMAGENET_CROP = 0.875


@dataclass(frozen=True)
class ImageInput:
    channels: int
    layout: str = "nchw"
    size: tuple[int, int] | None = None  # height and width
    is_uint8: bool = False


def stated_input(facts: ModelFacts) -> ImageInput | None:
    """The input that an exported model or an example input states, if it is a single image."""
    stated = facts.specs or facts.examples
    if len(stated) != 1 or len(shape := (stated[0].shape or ())[1:]) != 3:
        return None
    is_last, is_uint8 = shape[0] not in _CHANNEL_COUNTS, stated[0].dtype == torch.uint8
    channels, height, width = (shape[2], *shape[:2]) if is_last else shape
    if channels not in _CHANNEL_COUNTS or not (is_uint8 or stated[0].dtype.is_floating_point):
        return None
    size = (height, width) if height and width else None
    return ImageInput(channels or 0, "nhwc" if is_last else "nchw", size, is_uint8)


def guessed_numbers(facts: ModelFacts, files: Sequence[Path]) -> dict[str, Any] | None:
    """A guess at `preprocess` as numbers, or None if the model does not seem to take images."""
    taken = stated_input(facts) or _convolved_input(facts)
    if taken is None:
        return None
    height, width = taken.size or _own_size(files) or (_USUAL_SIDE, _USUAL_SIDE)
    size = height if height == width else [height, width]
    return {"size": size, "channels": taken.channels, "layout": taken.layout}


def unstated_refusal(facts: ModelFacts, files: Sequence[Path]) -> InputError:
    numbers = (guessed_numbers(facts, files) if files else None) or {"size": _USUAL_SIDE}
    size, stated = numbers["size"], stated_input(facts)
    base = {"size": size} | ({"channels": 1} if numbers.get("channels") == 1 else {})
    sides = size if isinstance(size, list) else [size, size]
    is_cropped = isinstance(size, int) and _own_size(files) != (size, size)
    if stated and stated.is_uint8:
        choices = {"The centre, cropped": base, "The whole, stretched": base | {"size": sides}}
    else:
        crop = {"resize": int(size / _IMAGENET_CROP)} if is_cropped else {}
        choices = {} if "channels" in base else {"As for ImageNet": base | crop | _IMAGENET}
        choices |= {
            "From 0 to 1, as ToTensor gives": base,
            "From -1 to 1": base | {"mean": 0.5, "std": 0.5},
            "From 0 to 255": base | {"max_value": 255},
            "Whole, with grey borders, as for YOLO": base | {"letterbox": True},
        }
    lines = (
        f"  {name}: 'data.preprocess={json.dumps(choice, separators=(',', ':'))}'\n"
        for name, choice in choices.items()
    )
    check = "" if stated and stated.size else " Check the size too: the model does not state it."
    return InputError(
        "nothing says how the model's images are prepared, and a guess would change every score. "
        "Set data.preprocess to match the model's training. The usual choices:\n"
        + "".join(lines).replace('"', "")
        + "It may also be the name of a timm or Hugging Face model, or the dotted path of your "
        f"transform.{check}"
    )


def _convolved_input(facts: ModelFacts) -> ImageInput | None:
    conv = None if facts.module is None or facts.examples else _first_convolution(facts.module)
    if conv is None or len(conv.kernel_size) != 2 or conv.in_channels not in _CHANNEL_COUNTS:
        return None
    return ImageInput(conv.in_channels)


def _first_convolution(module: nn.Module) -> Any:
    """The first convolution. It is found by its attributes, so that quantized ones count too."""
    found = (part for part in module.modules() if isinstance(getattr(part, "in_channels", ""), int))
    return next(
        (part for part in found if isinstance(getattr(part, "kernel_size", ""), tuple)), None
    )


def _own_size(files: Sequence[Path]) -> tuple[int, int] | None:
    """The height and width that the images share, if a model may take them as they are."""
    sizes = {upright_size(file) for file in files[:: max(1, len(files) // _FILES_MEASURED)]}
    if len(sizes) != 1:
        return None
    width, height = sizes.pop()
    return (height, width) if max(width, height) <= _LARGEST_OWN_SIDE else None
