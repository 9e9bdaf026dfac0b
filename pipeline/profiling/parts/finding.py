"""Finds a module in a model of any form."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from pipeline.data.batch import Batch
from pipeline.models.base import Model
from pipeline.models.eager import EagerModel
from pipeline.models.eager.fx import calls_per_run, places
from pipeline.models.onnx.model import OnnxModel
from pipeline.profiling.parts.onnx_parts import Cut, find_cut
from pipeline.profiling.parts.selection import NoSuchModuleError, layers_under
from pipeline.profiling.parts.torch_parts import (
    ModuleCall,
    called_module,
    exported_module,
    traced_module,
)

Capture = Callable[[Any, Batch], ModuleCall]
Part = Cut | Capture  # either one also finds the module in a copy that another process has loaded


def find_part(model: Model, path: str, call: int, batch: Batch) -> Part:
    """`path` is the float model's."""
    if isinstance(model, EagerModel):
        return _eager_part(model, path, call)
    layer_graph, own_keys = model.name_map.rename_layer_graph(model.layer_graph(batch))
    layers = {own_keys[key] for key in layers_under(layer_graph, path, call)}
    if isinstance(model, OnnxModel):
        return find_cut(model.graph, layers)
    return partial(exported_module, layers)


def _eager_part(model: EagerModel, path: str, call: int) -> Capture:
    layout = model.layout()
    own_paths = {module: own for own, module in model.module.named_modules()}
    found: dict[str, Capture] = {}
    for own, module in model.module.named_modules(remove_duplicate=False):
        found[model.name_map(own)] = partial(called_module, own_paths[module], call)
    for shared, module in layout.modules.items():
        found[model.name_map(shared)] = partial(called_module, own_paths[module], call)
    for graph_path, graph in layout.graphs.items():
        for traced in calls_per_run(places(graph)):
            shared = model.name_map(layout.traced_path(graph_path, traced))
            found[shared] = partial(traced_module, own_paths[graph], traced, call)
    if path not in found:
        raise NoSuchModuleError(path, found)
    return found[path]
