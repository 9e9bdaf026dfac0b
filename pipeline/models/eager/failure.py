"""Says where in a model its `forward` failed."""

from __future__ import annotations

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from pipeline.core.errors import InputError
from pipeline.data.batch import Batch
from pipeline.models.eager.fx import PlacedInterpreter
from pipeline.models.eager.input_faults import explain_failure
from pipeline.models.eager.layout import Layout
from pipeline.models.source_lines import Line, model_line

_MAX_CAUSE_CHARS = 300
_HINTS = {
    "from the 'QuantizedCPU' backend": "That operation has no kernel for quantized tensors. Use a "
    "FloatFunctional for +, * and cat, or put a DeQuantStub before it and a QuantStub after.",
    "Could not run 'quantized::": "A quantized layer was given a float tensor. Put a QuantStub "
    "before it, or wrap the model in a QuantWrapper before it is prepared.",
}


class ForwardError(InputError, RuntimeError):
    """The model cannot run the batch. Callers may catch it as torch's own RuntimeError."""

    root: nn.Module | None = None  # the model, so that an analysis can tell which of its own it is


@contextmanager
def located(layout: Layout, batch: Batch) -> Iterator[None]:
    """Reword any failure of the model with its module's path and the line of its code."""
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
    text = text.partition(". This could be")[0] if hint else text  # torch goes on to guess
    text = text if len(text) <= _MAX_CAUSE_CHARS else text[:_MAX_CAUSE_CHARS] + "..."
    cause = f"{type(error).__name__}: {text}" if text else type(error).__name__
    at = f" (at {line.in_full})" if line else ""
    message = f"the model fails in {where}{at}: {cause}"
    return f"{message.rstrip('.')}. {hint or advice}" if hint or advice else message
