"""Says where in a model its `forward` failed, and whether its input was at fault."""

from __future__ import annotations

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from pipeline.core.errors import InputError
from pipeline.data.batch import Batch
from pipeline.data.model_facts import facts_of
from pipeline.models.binding import Shape, fits, shape_hint, shown, type_hint
from pipeline.models.eager.fx import PlacedInterpreter
from pipeline.models.eager.layout import Layout
from pipeline.models.source_lines import Line, model_line

_MAX_CAUSE_CHARS = 300
_HINTS = {
    "from the 'QuantizedCPU' backend": "That operation has no kernel for quantized tensors. Use a "
    "FloatFunctional for +, * and cat, or put a DeQuantStub before it and a QuantStub after.",
    "Could not run 'quantized::": "A quantized layer was given a float tensor. Put a QuantStub "
    "before it, or wrap the model in a QuantWrapper before it is prepared.",
}
_ABOUT_SHAPES = re.compile(r"shape|size|channel|dimension|\dD|height|width", re.IGNORECASE)
_LACKS_AN_AXIS = "expected 4D input (got 3D input)"
_ABOUT_TYPES = re.compile(r"dtype|scalar type|input type", re.IGNORECASE)


class ForwardError(InputError, RuntimeError):
    """The model cannot run the batch. Callers may catch it as torch's own RuntimeError."""

    root: nn.Module | None = None  # lets an analysis tell which of its models failed


@contextmanager
def located(layout: Layout, batch: Batch) -> Iterator[None]:
    """Adds the module's path and the line of the model's code to any failure of the model."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        advice = explain_failure(layout.root, batch, error)
        failure = ForwardError(_message(error, layout, advice))
        failure.root = layout.root
        raise failure from error


def _message(error: Exception, layout: Layout, advice: str) -> str:
    where, lines = f"its own forward ({type(layout.root).__name__})", []
    for frame, number in traceback.walk_tb(error.__traceback__):
        lines.append(Line(frame.f_code.co_filename, number))
        owner = frame.f_locals.get("self")
        if isinstance(owner, nn.Module) and layout.paths.get(owner):
            where = f"{layout.paths[owner]} ({type(owner).__name__})"
        elif frame.f_code is PlacedInterpreter.run_node.__code__:
            place = frame.f_locals["self"].places[frame.f_locals["node"]]
            lines += filter(None, [place.line])
            if place.stack:
                graph_path = layout.paths[frame.f_locals["self"].module]
                path = layout.traced_path(graph_path, place.stack[-1].path)
                where = f"{path} ({place.stack[-1].type.rpartition('.')[2]})"
    line = model_line(reversed(lines))
    text = " ".join(str(error).strip().split("\n\n")[0].split())
    hint = next((hint for sign, hint in _HINTS.items() if sign in text), "")
    # The rest of torch's message is guesswork.
    text = text.partition(". This could be")[0] if hint else text
    text = text if len(text) <= _MAX_CAUSE_CHARS else text[:_MAX_CAUSE_CHARS] + "..."
    cause = f"{type(error).__name__}: {text}" if text else type(error).__name__
    at = f" (at {line.in_full})" if line else ""
    message = f"the model fails in {where}{at}: {cause}"
    return f"{message.rstrip('.')}. {hint or advice}" if hint or advice else message


def explain_failure(module: nn.Module, batch: Batch, error: BaseException) -> str:
    """Describes the expected and the actual input. Returns "" if the error is not about the
    input."""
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
    # A conv accepts an unbatched sample.
    if _LACKS_AN_AXIS in str(error) and batch.inputs[0].ndim == 3:
        hints.append("The first axis must count samples. For a single one: x[None].")
    return " ".join([f"In the data, {found}.", *filter(None, hints)]) if is_shape or is_type else ""


def _expectations(module: nn.Module, error: BaseException) -> Iterator[tuple[Shape, Shape | None]]:
    """Yields (expected shape, actual shape) pairs. An actual shape of None means the first
    input."""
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
    """The input shape that a layer expects. It reads attributes, so quantized layers work too."""
    if not isinstance(layer, nn.Module):
        return ()
    channels, features = getattr(layer, "in_channels", None), getattr(layer, "in_features", None)
    kernel = getattr(layer, "kernel_size", None)
    if isinstance(channels, int) and isinstance(kernel, tuple):
        return (None, channels, *[None] * len(kernel))
    if isinstance(layer, nn.BatchNorm2d):
        return (None, layer.num_features, None, None)
    return (*[None] * max(axes - 1, 1), features) if isinstance(features, int) else ()
