"""torch computes in true float16, so a call that gives infinity is made again in float32."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from pipeline.analysis.ranges.float16.probe import FLOAT16_MAX, OVERFLOWS_AT, Place, Probe, Run
from pipeline.data.batch import Batch
from pipeline.models.base import Model
from pipeline.models.naming import function_name
from pipeline.models.nested import flatten
from pipeline.models.scopes import Scope
from pipeline.models.state import to_cpu

_IN_PLACE_OPERATORS = ("__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__")


def torch_probe(model: Model, first: Batch) -> Probe | None:
    return partial(_run, model) if model.has_half_weights else None


def _run(model: Model, batch: Batch, overflowing: Collection[Place]) -> Run:
    """Where an overflow is not let through, the tensor gets float16's largest value instead."""
    peaks: dict[Place, float] = {}

    def around(
        scope: Scope,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        name = getattr(function, "__name__", "call").partition(".")[0]
        in_place = name in _IN_PLACE_OPERATORS or (name[-1] == "_" and name[0] != "_")
        before = [_widened(args[0]), *args[1:]] if in_place and args else args
        result = function(*args, **kwargs)
        if not _is_half(result) or result.isfinite().all():
            return result
        wide_args, wide_kwargs = tree_map(_widened, (list(before), dict(kwargs)))
        true = wide_args[0] if name == "half" else function(*wide_args, **wide_kwargs)
        beyond = true.isfinite() & (true.abs() >= OVERFLOWS_AT)
        if beyond.any():
            place = Place(scope.layer, function_name(name), str(scope.call))
            ends = map(float, true[beyond].aminmax())
            peaks[place] = max(peaks.get(place, 0), *ends, key=abs)
            if place not in overflowing:
                result[beyond] = true[beyond].clamp(-FLOAT16_MAX, FLOAT16_MAX).half()
        return result

    with model.scoped_call(batch, around) as call:
        outputs = flatten(call())
    return Run({path: to_cpu(tensor) for path, tensor in outputs.items()}, peaks)


def _is_half(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.float16


def _widened(value: Any) -> Any:
    return torch.float32 if value is torch.float16 else value.float() if _is_half(value) else value
