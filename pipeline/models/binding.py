"""Matches a batch's tensors to a model's inputs, and explains why when they do not fit."""

from __future__ import annotations

import graphlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from typing import Any

import torch
from torch import Tensor

from pipeline.core.errors import InputError
from pipeline.data.arrays.parts import looks_like_labels
from pipeline.data.batch import Batch, InputSpec, OrderedNames
from pipeline.data.text.tokenizing import other_name

# Tokenizers and image processors return these, whether or not the model takes them.
_PREPROCESSOR_EXTRAS = ("token_type_ids", "special_tokens_mask", "offset_mapping", "pixel_mask")
Shape = Sequence[int | None]

_CHANNEL_COUNTS = (1, 3, 4)


def assign(
    batch: Batch,
    names: Sequence[str],
    required: Sequence[str],
    could_take: Callable[[str, Tensor], bool] | None = None,
) -> dict[str, int]:
    """Finds each input's position in the batch: by name, or in order if no other order could fit.

    `could_take` says whether a tensor fits an input. Pass it if the model declares its inputs.
    """
    given = batch.names or ()
    positions = _by_name(given, names)
    is_by_name = bool(positions)
    for index, own in enumerate(given):
        other = other_name(own, [name for name in names if name not in positions])
        if other is not None and index not in positions.values():
            positions[other] = index
    unnamed = [index for index in range(len(batch.inputs)) if index not in positions.values()]
    # Once some names match, a stray array is more likely labels than an optional input.
    is_ordered = isinstance(given, OrderedNames)
    open_names = required if is_by_name and not is_ordered else names
    free = [name for name in open_names if name not in positions]
    is_exact = is_ordered and len(unnamed) == len({*required} - {*positions})
    if given and (is_by_name or len(unnamed) > len(free)) and not is_exact:
        unnamed = [index for index in unnamed if given[index] not in _PREPROCESSOR_EXTRAS]
    last = batch.inputs[-1]
    if not given and len(unnamed) - 1 == len(free) > 0 and looks_like_labels(last):
        unnamed.pop()  # the loader gives (x, y). A note on the data says how to use the labels
    in_order = dict(zip(free, unnamed, strict=False))
    positions |= in_order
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
    if not is_ordered:
        _refuse_doubt(batch, in_order, [*names[:1], *required], could_take)
    return {name: positions[name] for name in names if name in positions}


def _by_name(given: Sequence[str], names: Sequence[str]) -> dict[str, int]:
    """Matches names ignoring letter case, unless that would be ambiguous."""
    positions = {name: given.index(name) for name in names if name in given}
    for name in (name for name in names if name not in given):
        alike = [n for n, own in enumerate(given) if own.casefold() == name.casefold()]
        if len(alike) == 1 and alike[0] not in positions.values():
            positions[name] = alike[0]
    return positions


def _refuse_doubt(
    batch: Batch,
    in_order: Mapping[str, int],
    needed: Sequence[str],
    could_take: Callable[[str, Tensor], bool] | None,
) -> None:
    """Refuses a match by position that could be wrong.

    A model often runs without an error on swapped inputs, or on labels in place of an optional
    input.
    """
    given, tensors = batch.names, batch.inputs
    if not tensors[0].ndim:  # these are placeholders for a batch that has passed this check
        return
    for name, index in in_order.items():
        if name not in needed and (given or looks_like_labels(tensors[index])):
            own = given[index] if given else index
            listed = ",".join(map(str, given or range(len(tensors))))
            raise InputError(
                f"the data's '{own}' would go to the model's optional input '{name}' only by its "
                f"position. If it holds labels, set data.label={own}. If not, list the model's "
                f"inputs in its order, as in data.inputs=[{listed}]."
            )
    if not given:
        return
    # Token ids come first, whatever a model calls them.
    loose = {n: i for n, i in in_order.items() if (n, given[i]) != (needed[0], "input_ids")}
    fitting = [
        [
            could_take(name, tensors[other]) if could_take else _alike(tensors[own], tensors[other])
            for other in loose.values()
        ]
        for name, own in loose.items()
    ]
    if _has_another_order(fitting):
        raise InputError(
            f"the model takes ({', '.join(in_order)}), and the data calls them "
            f"({', '.join(given[index] for index in in_order.values())}). Their shapes do not "
            "show that this is the right order, and a wrong one would spoil every score. List "
            "them in the model's order with data.inputs=[FIRST,SECOND,...]."
        )


def _alike(one: Tensor, other: Tensor) -> bool:
    """Whether two tensors could be swapped unnoticed, in a model that declares no inputs."""
    is_same_kind = one.is_floating_point() == other.is_floating_point()
    return one.shape == other.shape or (one.ndim == other.ndim and is_same_kind)


def _has_another_order(fitting: Sequence[Sequence[bool]]) -> bool:
    """Whether the tensors fit the inputs in another order too. `fitting[input][tensor]` says which
    fit."""
    rows = {
        own: {other for other, fit in enumerate(row) if fit and other != own}
        for own, row in enumerate(fitting)
    }
    try:
        graphlib.TopologicalSorter(rows).prepare()
    except graphlib.CycleError:
        return True
    return False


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
    matched = _by_name(given, names)
    inputs = tuple(
        tensor[0] if index in batch.scalars else tensor for index, tensor in enumerate(batch.inputs)
    )
    if Parameter.VAR_POSITIONAL in starred and not matched:
        slots = [f"input {index}" for index in range(len(inputs))]
        assign(batch, slots, slots)
        return inputs, {}
    if Parameter.VAR_KEYWORD in starred and (matched or not names) and {*required} <= {*matched}:
        names += [name for index, name in enumerate(given) if index not in matched.values()]
    bound = {name: inputs[index] for name, index in assign(batch, names, required).items()}
    args = []
    for item in plain:
        if item.name not in bound or item.kind is Parameter.KEYWORD_ONLY:
            break
        args.append(bound.pop(item.name))
    return tuple(args), bound


def conform(batch: Batch, specs: Sequence[InputSpec]) -> list[Tensor]:
    """Copies of the batch's tensors, in the order and types that an exported model takes."""
    positions = assign_specs(batch, specs)
    return [_conformed(batch.inputs[positions[spec.name]], spec) for spec in specs]


def assign_specs(batch: Batch, specs: Sequence[InputSpec]) -> dict[str, int]:
    """Each input's position in the batch, for a model that declares its inputs."""
    by_name = {spec.name: spec for spec in specs}

    def could_take(name: str, tensor: Tensor) -> bool:
        shape, dtype = by_name[name].shape, by_name[name].dtype
        is_same_kind = tensor.is_floating_point() == dtype.is_floating_point
        return is_same_kind and (shape is None or fits(shape[1:], tensor.shape[1:]))

    return assign(batch, list(by_name), list(by_name), could_take)


def _conformed(tensor: Tensor, spec: InputSpec) -> Tensor:
    if spec.shape == () and tensor.ndim and tensor.numel() == len(tensor):
        if len(tensor.unique()) > 1:
            raise InputError(
                f"input '{spec.name}' is one number for a whole batch, but the samples have "
                "different values. Set the data's batch_size to 1."
            )
        tensor = tensor.flatten()[0]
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
            f"input '{spec.name}' must be {spec.dtype}, and its values do not fit that type"
        )
    return cast


def fits(expected: Shape, found: Sequence[int]) -> bool:
    lengths = zip(expected, found, strict=False)
    return len(expected) == len(found) and all(a in (None, b) for a, b in lengths)


def shown(shape: Shape) -> str:
    return f"[{', '.join('any' if length is None else str(length) for length in shape)}]"


def shape_hint(expected: Shape, tensor: Tensor) -> str:
    """A sentence that names the likely cause of a wrong shape, or an empty string."""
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
