"""Turns one image into a model's inputs."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch
from PIL import Image, ImageOps
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from pipeline.core import configs, plugins
from pipeline.core.errors import InputError
from pipeline.data.arrays.stored import from_numpy
from pipeline.data.images.files import upright_size
from pipeline.data.images.guess import ImageInput, guessed_numbers, stated_input, unstated_refusal
from pipeline.data.model_facts import ModelFacts
from pipeline.data.pretrained import PROCESSOR_FILES, fetching, from_hub, naming_absent_timm

_MODES = {1: "L", 3: "RGB"}
_LETTERBOX_GREY = "#727272"  # 114, as YOLO is trained with
_OWN_TRANSFORM = "GeneralizedRCNNTransform"  # torchvision's detectors resize and normalise inside


@dataclass(frozen=True)
class ImageTransform:
    function: Callable[[Image.Image], Any]
    origin: str
    mode: str = "RGB"
    is_guess: bool = False
    processor: Any = None  # the transformers image processor, if one does the work

    def __call__(self, image: Image.Image, seed: int) -> dict[str, Tensor]:
        """The model's inputs by name. A single unnamed input has the name ""."""
        with _seeded(seed):
            result = self.function(image)
        named = result if isinstance(result, Mapping) else {"": result}
        if not named or not all(isinstance(v, Tensor | np.ndarray) for v in named.values()):
            raise InputError(
                f"`preprocess` must turn an image into a tensor or a dict of them, not a "
                f"{type(result).__name__}. Does it end with ToTensor?"
            )
        return {n: v if isinstance(v, Tensor) else from_numpy(v) for n, v in named.items()}


class Resizing(configs.Options):
    """Preprocessing in numbers. `mean` and `std` apply to values from 0 to `max_value`."""

    size: PositiveInt | Annotated[list[PositiveInt], Field(min_length=2, max_length=2)]
    resize: PositiveInt | None = None  # the shorter side before cropping to a square `size`
    letterbox: bool = False  # the whole image is fitted into `size`, with grey around it
    mean: float | list[float] = 0.0
    std: PositiveFloat | list[PositiveFloat] = 1.0
    max_value: Literal[1, 255] = 1
    channels: Literal[1, 3] | None = None
    channel_order: Literal["rgb", "bgr"] = "rgb"
    dtype: Literal["float32", "uint8"] = "float32"
    layout: Literal["nchw", "nhwc"] = "nchw"
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] = "bilinear"

    @property
    def mode(self) -> str:
        counts = {len(part) for part in (self.mean, self.std) if isinstance(part, list)}
        channels = self.channels or max(counts, default=3)
        if channels not in _MODES or counts - {1, channels}:
            raise InputError(
                "preprocess: `mean` and `std` need a value for each of 1 or 3 channels"
            )
        return _MODES[channels]

    def __call__(self, image: Image.Image) -> Tensor:
        resampling = Image.Resampling[self.interpolation.upper()]
        if self.letterbox:
            height, width = self.size if isinstance(self.size, list) else [self.size] * 2
            image = ImageOps.pad(image, (width, height), resampling, _LETTERBOX_GREY)
        elif isinstance(self.size, list):
            image = image.resize((self.size[1], self.size[0]), resampling)
        else:
            shorter, wanted = min(image.size), self.resize or self.size
            width, height = (side * wanted // shorter for side in image.size)
            left, top = round((width - self.size) / 2), round((height - self.size) / 2)
            image = image.resize((width, height), resampling)
            image = image.crop((left, top, left + self.size, top + self.size))
        pixels = from_numpy(np.atleast_3d(np.array(image)))
        if self.channel_order == "bgr":
            pixels = pixels.flip(-1)
        if self.dtype == "float32":
            pixels = pixels / (255 / self.max_value)
            pixels = (pixels - torch.tensor(self.mean)) / torch.tensor(self.std)
        return pixels if self.layout == "nhwc" else pixels.permute(2, 0, 1)


def image_transform(
    facts: ModelFacts, files: Sequence[Path] = (), may_guess: bool = False
) -> ImageTransform:
    own, stated = facts.own_preprocess, stated_input(facts)
    parts = facts.module.children() if facts.module is not None else ()
    inner: Any = next((it for it in parts if _OWN_TRANSFORM in str(type(it).__mro__)), None)
    if isinstance(own, Mapping):
        if (
            inner is not None
            and any(inner.image_mean)
            and (own.get("mean") or own.get("std", 1) != 1)
        ):
            raise InputError(
                "preprocess: the model's own transform normalises its images, so `mean` and `std` "
                "would do that twice. Leave `preprocess` out."
            )
        return _of_numbers(own, stated)
    if hasattr(own, "model_input_names"):
        return _of_processor(own, plugins.name_of(own), facts)
    if own is not None:
        return ImageTransform(own, plugins.name_of(own))
    if inner is not None:
        to_tensor = plugins.locate("torchvision.transforms.functional.to_tensor")
        return ImageTransform(to_tensor, "the model's own transform, on pixels from 0 to 1")
    if facts.timm_config is not None:
        return _of_timm(facts.timm_config)
    if facts.hub_name is not None:
        with (
            naming_absent_timm(facts.hub_name),
            fetching(facts.hub_name, "the image processor of", "Or set data.preprocess."),
        ):
            processor = from_hub(
                "AutoImageProcessor", facts.hub_name, facts.hub_options, PROCESSOR_FILES
            )
        return _of_processor(processor, f"the image processor of {facts.hub_name}", facts)
    if files and stated and stated.is_uint8 and stated.size:
        # Such a model scales its input itself, so only resizing could be in doubt.
        as_stored = (upright_size(file) == stated.size[::-1] for file in files)
        if all(as_stored):
            raw = _of_numbers({"size": list(stated.size)}, stated)
            return replace(raw, origin="raw pixels, as the model takes uint8 of this size")
    numbers = guessed_numbers(facts, files) if files else None
    if numbers is None or not may_guess:
        raise unstated_refusal(facts, files)
    return replace(_of_numbers(numbers, stated), is_guess=True)


def at_size(transform: ImageTransform, size: int | list[int], facts: ModelFacts) -> ImageTransform:
    """The transform with its image processor set to another size.

    One number is the shorter side.
    """
    processor = transform.processor

    def sides_of(name: str) -> dict[str, int]:
        return {key: it for key, it in dict(getattr(processor, name, None) or {}).items() if it}

    if not sides_of("size"):
        raise InputError(
            "`image_size` is for a Hugging Face image processor that resizes, and these images "
            f"are prepared with {transform.origin}. Give the size in `preprocess`."
        )
    names = ["size", "crop_size"] if getattr(processor, "do_center_crop", False) else ["size"]
    if isinstance(size, list):
        sizes = {name: {"height": size[0], "width": size[1]} for name in names}
    else:
        factor = size / min(sides_of(names[-1]).values())
        sizes = {n: {key: round(it * factor) for key, it in sides_of(n).items()} for n in names}
    return _of_processor(processor, f"{transform.origin}, at size {size}", facts, **sizes)


def _of_numbers(given: Mapping[str, Any], stated: ImageInput | None) -> ImageTransform:
    """The transform for `preprocess` as numbers. The model's stated input fills in missing keys."""
    values = {key: list(v) if isinstance(v, tuple) else v for key, v in given.items()}
    if stated:
        dtype = "uint8" if stated.is_uint8 else "float32"
        values = {"channels": stated.channels, "layout": stated.layout, "dtype": dtype} | values
    resizing = configs.parse(Resizing, values, "preprocess")
    if resizing.resize and (isinstance(resizing.size, list) or resizing.resize < resizing.size):
        raise InputError("preprocess: `resize` goes with one number as `size`, no larger than it")
    if resizing.resize and resizing.letterbox:
        raise InputError("preprocess: `resize` is for a crop, which `letterbox` does not make")
    if resizing.dtype == "uint8" and {"mean", "std"} & set(given):
        raise InputError("preprocess: a uint8 input takes raw pixels. Leave `mean` and `std` out.")
    shown = resizing.model_dump(exclude_defaults=True)
    if resizing.dtype == "float32":
        shown |= {"mean": resizing.mean, "std": resizing.std}
    return ImageTransform(resizing, str(shown), resizing.mode)


def _of_timm(config: Mapping[str, Any]) -> ImageTransform:
    from timm.data import create_transform, resolve_data_config

    settings = resolve_data_config(pretrained_cfg=dict(config))
    mode = _MODES.get(settings["input_size"][0], "RGB")
    return ImageTransform(create_transform(**settings), f"timm's {settings}", mode)


def _of_processor(processor: Any, origin: str, facts: ModelFacts, **sizes: Any) -> ImageTransform:
    def prepare(image: Image.Image) -> dict[str, Tensor]:
        made = processor(images=image, return_tensors="pt", **sizes)
        inputs = {name: value[0] for name, value in made.items() if isinstance(value, Tensor)}
        taken = {name: inputs[name] for name in facts.input_names or () if name in inputs}
        inputs = taken or {"pixel_values": inputs["pixel_values"]}
        if facts.decoder_start is not None:
            inputs["decoder_input_ids"] = torch.tensor([facts.decoder_start])
        return inputs

    mode = _MODES.get(getattr(facts.config, "num_channels", 3), "RGB")
    return ImageTransform(prepare, origin, mode, processor=processor)


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seeds all generators, so that a random transform gives every model the same sample."""
    before = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])
        torch.set_rng_state(before[2])
