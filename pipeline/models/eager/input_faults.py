"""Tells from an eager model's failure whether its input was at fault."""

from __future__ import annotations

import re
import traceback
from collections.abc import Iterator

from torch import Tensor, nn

from pipeline.data.batch import Batch
from pipeline.data.model_facts import facts_of
from pipeline.models.shape_hints import Shape, fits, shape_hint, shown, type_hint

_ABOUT_SHAPES = re.compile(r"shape|size|channel|dimension|\dD|height|width", re.IGNORECASE)
_LACKS_AN_AXIS = "expected 4D input (got 3D input)"
_ABOUT_TYPES = re.compile(r"dtype|scalar type|input type", re.IGNORECASE)


def explain_failure(module: nn.Module, batch: Batch, error: BaseException) -> str:
    """Sentences with the expected and the found input, or "" where the error is about neither."""
    is_shape, is_type = (bool(sign.search(str(error))) for sign in (_ABOUT_SHAPES, _ABOUT_TYPES))
    names = [f"input '{name}'" for name in batch.names or ()]
    names = names or [f"input {position}" for position in range(len(batch.inputs))]
    inputs = list(zip(names, batch.inputs, strict=True))
    for expected, reached in _expectations(module, error) if is_shape or is_type else ():
        for name, tensor in inputs:
            is_its_input = tensor is batch.inputs[0] if reached is None else tensor.shape == reached
            if is_its_input and not fits(expected, tensor.shape):
                fact = f"The {name} must have shape {shown(expected)}, not {list(tensor.shape)}."
                return " ".join(
                    filter(None, (fact, shape_hint(expected, tensor), type_hint(tensor)))
                )
    found = ", ".join(f"{name} is {t.dtype} of shape {list(t.shape)}" for name, t in inputs)
    hints = [type_hint(tensor) for tensor in batch.inputs if is_type]
    if _LACKS_AN_AXIS in str(error) and batch.inputs[0].ndim == 3:  # a conv takes a lone sample
        hints.append("The first axis must count samples. For a single one: x[None].")
    return " ".join([f"In the data, {found}.", *filter(None, hints)]) if is_shape or is_type else ""


def _expectations(module: nn.Module, error: BaseException) -> Iterator[tuple[Shape, Shape | None]]:
    """Shapes that the model wants, each for the input of a given shape or else for the first."""
    facts = facts_of(module, None)
    if facts.timm_config is not None:
        channels, *size = facts.timm_config["input_size"]
        is_fixed = facts.timm_config.get("fixed_input_size")
        yield (None, channels, *(size if is_fixed else (None, None))), None
    elif facts.main_input == "pixel_values" and hasattr(facts.config, "num_channels"):
        yield (None, facts.config.num_channels, None, None), None
    for frame, _ in traceback.walk_tb(error.__traceback__):
        layer, arguments = frame.f_locals.get("self"), frame.f_locals.get("args")
        if isinstance(arguments, tuple) and arguments and isinstance(arguments[0], Tensor):
            expected = _taken_by(layer, arguments[0].ndim)
            if expected:
                yield expected, arguments[0].shape


def _taken_by(layer: object, axes: int) -> Shape:
    """By attribute and not by class, so that quantized layers count too."""
    if not isinstance(layer, nn.Module):
        return ()
    channels, features = getattr(layer, "in_channels", None), getattr(layer, "in_features", None)
    kernel = getattr(layer, "kernel_size", None)
    if isinstance(channels, int) and isinstance(kernel, tuple):
        return (None, channels, *[None] * len(kernel))
    if isinstance(layer, nn.BatchNorm2d):
        return (None, layer.num_features, None, None)
    return (*[None] * max(axes - 1, 1), features) if isinstance(features, int) else ()
