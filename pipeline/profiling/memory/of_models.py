"""The memory of a model in any form."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

from pipeline.data.batch import Batch
from pipeline.models.base import Model
from pipeline.models.layer_ids import LAYER_ID_KEY
from pipeline.models.onnx.model import OnnxModel
from pipeline.profiling.memory.default_session import default_peak_bytes
from pipeline.profiling.memory.onnx_usage import onnx_usage
from pipeline.profiling.memory.torch_usage import TorchModel, torch_layers, torch_usage
from pipeline.profiling.memory.usage import LayerUsage, Usage
from pipeline.runtimes.onnxruntime.running.tags import all_nodes


def usage_meter(model: Model, batch: Batch, threads: int) -> Callable[[Model], Usage]:
    """A call that measures this model, or the copy that another process has loaded."""
    if not isinstance(model, OnnxModel):
        return partial(_torch_usage, batch, threads)
    layer_ids = [node.metadata_props.get(LAYER_ID_KEY) for node in all_nodes(model.graph)]
    return partial(_stamped_usage, layer_ids, batch, threads)


def layer_usage(
    model: Model, usage: Usage, batch: Batch, device: str, threads: int
) -> list[LayerUsage]:
    """A torch model runs again here, where it knows the names that other models have lent it.
    Its allocator's counts are the same in any process."""
    if isinstance(model, OnnxModel):
        return usage.layers
    return torch_layers(cast(TorchModel, model.on(device)), batch, threads)


def _torch_usage(batch: Batch, threads: int, model: Model) -> Usage:
    usage = torch_usage(cast(TorchModel, model), batch, threads)
    return replace(usage, default_peak_bytes=usage.peak_bytes)


def _stamped_usage(
    layer_ids: Sequence[str | None], batch: Batch, threads: int, model: Model
) -> Usage:
    """A foreign file does not hold the layer names that it was given."""
    assert isinstance(model, OnnxModel)
    for node, layer_id in zip(all_nodes(model.graph), layer_ids, strict=True):
        if layer_id is not None:
            node.metadata_props[LAYER_ID_KEY] = layer_id
    usage = onnx_usage(model, batch, threads)
    return replace(usage, default_peak_bytes=default_peak_bytes(model, batch, threads, usage))
