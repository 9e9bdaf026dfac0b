"""Seeded random input. It shows structure and timing, and nothing about accuracy."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor

from pipeline.core import configs
from pipeline.core.errors import InputError, did_you_mean
from pipeline.data.batch import InputSpec, Sample, Source
from pipeline.data.images.transforms import image_transform
from pipeline.data.limits import check_sample_size
from pipeline.data.model_facts import ModelFacts
from pipeline.data.reading import Reading

_USUAL_TOKENS = 128
_USUAL_SOUND_SAMPLES = 16_000  # a second of speech
_DTYPES = {
    name: getattr(torch, name)
    for name in (
        *("float32", "float64", "float16", "bfloat16"),
        *("int64", "int32", "int16", "int8", "uint8", "bool"),
    )
}

Shape = list[PositiveInt]


class RandomOptions(configs.Options):
    shape: Shape | list[Shape] | dict[str, Shape] | None = None  # of one sample
    dtype: str | list[str] | dict[str, str] | None = None
    samples: PositiveInt = 256
    high: PositiveInt | None = None  # integers are drawn below this


def random_input(**options: Any) -> RandomOptions:
    """The factory of `data=random`. Values are drawn later, when the model's shapes are known.

    Floats are standard normal, and masks and scalars are all ones. Integers are drawn below `high`,
    which is by default the model's vocabulary size, or else 2.
    """
    return configs.parse(RandomOptions, _with_lists(options), "random")


@dataclass(frozen=True)
class _Input:
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    is_scalar: bool = False  # one number for a whole batch, such as a temperature

    def drawn(self, high: int, generator: torch.Generator) -> Tensor:
        if self.is_scalar or self.name.endswith("mask"):
            return torch.ones(self.shape, dtype=self.dtype)
        if self.name == "token_type_ids":
            return torch.zeros(self.shape, dtype=self.dtype)
        if self.name == "position_ids":
            return torch.arange(self.shape[-1], dtype=self.dtype).expand(self.shape)
        if self.dtype.is_floating_point:
            return torch.randn(self.shape, generator=generator).to(self.dtype)
        high = min(high, 2 if self.dtype == torch.bool else torch.iinfo(self.dtype).max)
        return torch.randint(high, self.shape, generator=generator).to(self.dtype)


class RandomSource(Source):
    is_random = True

    def __init__(self, options: RandomOptions, reading: Reading) -> None:
        if reading.label is not None:
            raise InputError("random input has no labels. Leave `label` out.")
        facts = reading.facts
        stated = list(facts.specs) or _stated(facts, needed=options.shape is None)
        if getattr(facts.model, "cache_names", None):  # the rest follows from the tokens
            stated = [spec for spec in stated if spec.name in ("input_ids", "attention_mask")]
        specs = _with_dtypes(_with_shapes(stated, options.shape), options.dtype)
        self._inputs = [_sized(spec, reading.max_length, facts) for spec in specs]
        self._high = options.high or getattr(facts.config, "vocab_size", None) or 2
        self.largest_batch = 1 if facts.lacks_pad_token else None
        self.scalars = [index for index, item in enumerate(self._inputs) if item.is_scalar]
        self._samples, self._seed = options.samples, reading.seed
        names = tuple(item.name for item in self._inputs)
        self.names = names if all(names) else None
        self.notes = ["random input: it shows structure and timing, and nothing about accuracy"]

    def __len__(self) -> int:
        return self._samples

    def __getitem__(self, index: int) -> Sample:
        generator = torch.Generator().manual_seed(int.from_bytes(self.split_key(index)))
        return Sample(tuple(item.drawn(self._high, generator) for item in self._inputs), None)

    def shapes(self, index: int) -> tuple[torch.Size, ...]:
        return tuple(torch.Size(item.shape) for item in self._inputs)

    def split_key(self, index: int) -> bytes:
        return hashlib.blake2b(f"{self._seed}/{index}".encode(), digest_size=7).digest()


def _stated(facts: ModelFacts, needed: bool) -> list[InputSpec]:
    """The inputs that an eager model's config implies. Text has an open length."""
    config, main = facts.config, facts.main_input
    specs = []
    if facts.timm_config is not None:
        specs = [InputSpec("", torch.float32, (None, *facts.timm_config["input_size"]))]
    elif main == "input_ids":
        specs = [InputSpec(name, torch.long, (None, None)) for name in (main, "attention_mask")]
    elif main == "input_values":
        specs = [InputSpec(main, torch.float32, (None, _USUAL_SOUND_SAMPLES))]
    elif main == "input_features" and hasattr(config, "max_source_positions"):
        frames = 2 * config.max_source_positions
        specs = [InputSpec(main, torch.float32, (None, config.num_mel_bins, frames))]
    elif main == "pixel_values":
        specs = [InputSpec(main, torch.float32, (None, *_image_shape(facts)) if needed else None)]
    if specs and facts.decoder_start is not None:
        specs.append(InputSpec("decoder_input_ids", torch.long, (None, 1)))
    return specs or list(facts.examples)


def _image_shape(facts: ModelFacts) -> Sequence[int]:
    from PIL import Image

    try:
        transform = image_transform(facts)
    except InputError:  # a folder with no image processor in it
        size = getattr(facts.config, "image_size", None)
        sides = size if isinstance(size, Sequence) else (size, size)
        return (getattr(facts.config, "num_channels", 3), *sides)
    return transform(Image.new(transform.mode, (640, 480)), 0)["pixel_values"].shape


def _with_shapes(stated: list[InputSpec], given: Any) -> list[InputSpec]:
    if given is None:
        if not stated:
            raise InputError(
                "random input needs a shape, and the data has no `model` that states one. Give "
                "the shape of one sample, such as 'data.shape=[3,224,224]', or one for each "
                "input, such as 'data.shape={left:[4],right:[4]}'."
            )
        return stated
    if isinstance(given, Mapping):
        by_name = {spec.name: spec for spec in stated}
        if not set(given) <= set(by_name):
            by_name = {name: by_name.get(name) or _unstated(name) for name in given}
        return [_shaped(spec, given.get(name)) for name, spec in by_name.items()]
    shapes = given if given and isinstance(given[0], list) else [given]
    if len(shapes) > len(stated):
        return [_shaped(_unstated(""), shape) for shape in shapes]
    if len(shapes) == 1:  # ids and their mask share one shape
        return [_shaped(s, shapes[0]) if s.shape == stated[0].shape else s for s in stated]
    return [_shaped(spec, shape) for spec, shape in zip(stated, shapes, strict=False)]


def _unstated(name: str) -> InputSpec:
    is_integer = name.endswith(("_ids", "attention_mask"))
    return InputSpec(name, torch.long if is_integer else torch.float32, None)


def _shaped(spec: InputSpec, shape: Sequence[int] | None) -> InputSpec:
    return spec if shape is None else replace(spec, shape=(None, *shape))


def _with_dtypes(specs: list[InputSpec], given: Any) -> list[InputSpec]:
    names = [spec.name for spec in specs]
    if isinstance(given, Mapping):
        for name in set(given) - set(names):
            raise InputError(f"dtype: there is no input '{name}'. {did_you_mean(name, names)}")
        given = [given.get(name) for name in names]
    wanted = given if isinstance(given, list) else [given] * len(specs)
    if len(wanted) != len(specs):
        raise InputError(f"dtype lists {len(wanted)} types, for {len(specs)} input(s)")
    for name in set(wanted) - {None, *_DTYPES}:
        raise InputError(f"unknown dtype '{name}'. {did_you_mean(name, _DTYPES)}")
    pairs = zip(specs, wanted, strict=True)
    return [replace(spec, dtype=_DTYPES[name]) if name else spec for spec, name in pairs]


def _sized(spec: InputSpec, max_length: int | None, facts: ModelFacts) -> _Input:
    if spec.shape is not None and spec.shape[1:] == (None,) and not spec.dtype.is_floating_point:
        longest = facts.most_tokens or _USUAL_TOKENS
        return _Input(spec.name, spec.dtype, (max_length or min(longest, _USUAL_TOKENS),))
    if spec.shape is None or None in spec.shape[1:]:
        raise InputError(
            f"the model leaves the shape of '{spec.name}' open. Give the shape of one sample, "
            f"such as 'data.shape={{{spec.name}:[3,224,224]}}'."
        )
    shape = torch.Size(length or 0 for length in spec.shape[1:])
    check_sample_size("random input", shape.numel() * spec.dtype.itemsize)
    return _Input(spec.name, spec.dtype, tuple(shape), is_scalar=spec.shape == ())


def _with_lists(value: Any) -> Any:
    """Python callers write tuples and torch's dtypes, where config has lists and names."""
    if isinstance(value, Mapping):
        return {key: _with_lists(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [_with_lists(item) for item in value]
    return str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else value
