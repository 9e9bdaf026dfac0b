"""What stayed float in a quantized model, and its share of the bytes and of the time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from pipeline.analysis.speed.op_profile import profiled
from pipeline.core.errors import InputError
from pipeline.data.batch import Data
from pipeline.models.base import Model
from pipeline.models.onnx.model import has_kv_cache
from pipeline.profiling.ops.events import Plan
from pipeline.profiling.ops.merging import Merged
from pipeline.runtimes.base import NotMeasuredError
from pipeline.runtimes.readings import LayerKernel, few_tokens


@dataclass
class FloatPart:
    model: str
    kind: str
    count: int
    layers: list[str]
    operators: list[str]
    bytes_share: float | None
    time_share: float | None
    time_reason: str | None


def float_parts(
    name: str, model: Model, layers: Sequence[LayerKernel], data: Data
) -> list[FloatPart]:
    """One part for each `float_kind` in the model. Time shares come from a few profiled runs."""
    by_kind: dict[str, list[LayerKernel]] = defaultdict(list)
    for layer in layers:
        if layer.float_kind:
            by_kind[layer.float_kind].append(layer)
    if not by_kind:
        return []
    times, reason = _time_shares(model, data)
    size = model.size_bytes()
    return [
        FloatPart(
            name,
            kind,
            len(own),
            list(dict.fromkeys(layer.covers[0] for layer in own)),
            sorted(set(map(_operator, own))),
            sum(layer.stored_bytes for layer in own) / size if size else None,
            None if reason else sum(times.get((it.layer, it.call)) or 0 for it in own),
            reason,
        )
        for kind, own in by_kind.items()
    ]


def _operator(layer: LayerKernel) -> str:
    """The layer's operator, or its kernel if fusion made it something else: a BiasGelu is not an
    Add."""
    return layer.op if layer.op in (layer.kernel or layer.op) else str(layer.kernel)


def _time_shares(
    model: Model, data: Data
) -> tuple[dict[tuple[str, int], float | None], str | None]:
    plan = Plan(skip_first=1, active=3, repeat=1, threads=torch.get_num_threads())
    batch = few_tokens(data.first()) if has_kv_cache(model) else data.first()
    try:
        merged = Merged(profiled(model, model.device, batch, plan))
    except (InputError, NotMeasuredError) as error:
        return {}, str(error)
    shares = {key: merged.share(tally.total_ms) for key, tally in merged.layers.items()}
    return shares, merged.not_measured.get("device_ms")
