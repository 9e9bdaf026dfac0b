"""Matches a batch's tensors to a model's inputs."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from inspect import Parameter
from typing import Any

import torch
from torch import Tensor

from pipeline.data.batch import Batch, InputSpec
from pipeline.data.parts import looks_like_labels
from pipeline.data.tokenizing import other_name
from pipeline.errors import InputError
from pipeline.models.shape_hints import fits, shape_hint, shown, type_hint

# What a tokenizer or an image processor gives, whether or not the model has a use for it.
_PREPROCESSOR_EXTRAS = ("token_type_ids", "special_tokens_mask", "offset_mapping", "pixel_mask")


def assign(batch: Batch, names: Sequence[str], required: Sequence[str]) -> dict[str, int]:
    """Each input's position in the batch: by name, or in order where the names differ."""
    given = batch.names or ()
    positions = {name: given.index(name) for name in names if name in given}
    is_by_name = bool(positions)
    for index, own in enumerate(given):
        other = other_name(own, [name for name in names if name not in given])
        if other is not None and own not in names:
            positions[other] = index
    unnamed = [index for index in range(len(batch.inputs)) if index not in positions.values()]
    # Once some names match, a stray array is more likely labels than an optional input.
    free = [name for name in (required if is_by_name else names) if name not in positions]
    if given and (is_by_name or len(unnamed) > len(free)):
        unnamed = [index for index in unnamed if given[index] not in _PREPROCESSOR_EXTRAS]
    last = batch.inputs[-1]
    if not given and len(unnamed) - 1 == len(free) > 0 and looks_like_labels(last):
        unnamed.pop()  # a loader of (x, y). The data's notes say how to make them count.
    positions.update(zip(free, unnamed, strict=False))
    if len(unnamed) > len(free) or any(name not in positions for name in required):
        found = ", ".join(given) or f"{len(batch.inputs)} tensor(s)"
        message = f"the model takes ({', '.join(names)}), but the data holds ({found})."
        if len(unnamed) > len(free):
            stray = given[unnamed[-1]] if given else unnamed[-1]
            message += (
                f" If '{stray}' holds labels, say so with label={stray} in the data's options "
                "(in Python, those of load_data); to leave it out, list the others in inputs=[...]."
            )
            message += "" if given else " A tuple is one batch; several batches go in a list."
        raise InputError(message)
    return {name: positions[name] for name in names if name in positions}


def call_arguments(
    forward: Callable[..., Any], batch: Batch
) -> tuple[tuple[Tensor, ...], dict[str, Tensor]]:
    """The batch as the arguments of a Python function, positional as far as they can be."""
    declared = inspect.signature(forward).parameters.values()
    starred = {item.kind for item in declared} & {Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD}
    plain = [item for item in declared if item.kind not in starred]
    names = [item.name for item in plain]
    required = [item.name for item in plain if item.default is item.empty]
    given = batch.names or ()
    names_match = bool(set(given) & set(names))
    if Parameter.VAR_POSITIONAL in starred and not names_match:
        return batch.inputs, {}
    if Parameter.VAR_KEYWORD in starred and (names_match or not names) and {*required} <= {*given}:
        names += [name for name in given if name not in names]
    bound = {name: batch.inputs[index] for name, index in assign(batch, names, required).items()}
    args = []
    for item in plain:
        if item.name not in bound or item.kind is Parameter.KEYWORD_ONLY:
            break
        args.append(bound.pop(item.name))
    return tuple(args), bound


def conform(batch: Batch, specs: Sequence[InputSpec]) -> list[Tensor]:
    """Copies of the batch's tensors, in the order and types that an exported model takes."""
    names = [spec.name for spec in specs]
    positions = assign(batch, names, names)
    return [_conformed(batch.inputs[positions[spec.name]], spec) for spec in specs]


def _conformed(tensor: Tensor, spec: InputSpec) -> Tensor:
    if spec.shape is not None and not fits(spec.shape, tensor.shape):
        fact = f"input '{spec.name}' must have shape {shown(spec.shape)}, not {list(tensor.shape)}."
        raise InputError(f"{fact} {shape_hint(spec.shape, tensor)}".strip())
    if tensor.is_floating_point() != spec.dtype.is_floating_point:
        fact = f"input '{spec.name}' must be {spec.dtype}, not {tensor.dtype}."
        raise InputError(f"{fact} {type_hint(tensor)}".strip())
    cast = tensor.to(spec.dtype, copy=True)
    is_other_integer = tensor.dtype != spec.dtype and not tensor.is_floating_point()
    if is_other_integer and not torch.equal(cast.long(), tensor.long()):
        raise InputError(
            f"input '{spec.name}' must be {spec.dtype}, and its values do not fit that"
        )
    return cast
