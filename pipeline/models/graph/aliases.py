"""A module that has two paths goes by its first. Export records whichever path a call used."""

from __future__ import annotations

import copy
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from pipeline.models.base import Model
from pipeline.models.eager import EagerModel
from pipeline.models.graph.model import GraphModel
from pipeline.models.layer_graph import Key, Member
from pipeline.models.layer_ids import layer_id_of, set_layer_id
from pipeline.models.naming import ROLES


def with_one_path_per_module(models: Mapping[str, Model]) -> dict[str, Model]:
    """A graph that was exported elsewhere cannot tell that two paths are one module, but the
    module that it came from can."""
    source = next((model for model in models.values() if isinstance(model, EagerModel)), None)
    aliases = _aliases(source.module) if source else {}
    return {
        name: _renamed(model, aliases) if aliases and isinstance(model, GraphModel) else model
        for name, model in models.items()
    }


def _aliases(root: nn.Module) -> dict[str, str]:
    first = {module: path for path, module in root.named_modules()}
    every = root.named_modules(remove_duplicate=False)
    return {path: first[module] for path, module in every if path != first[module]}


def _renamed(model: GraphModel, aliases: Mapping[str, str]) -> Model:
    def layer_name(layer: str) -> str:
        path, *rest = re.split("(:)", layer, maxsplit=1)
        return "".join([aliases.get(path, path), *rest])

    def tensor_name(name: str) -> str:
        path, dot, own = name.rpartition(".")
        return aliases.get(path, path) + dot + own

    layer_ids = filter(None, map(layer_id_of, model.module.graph.nodes))
    members = {member.key: member for layer_id in layer_ids for member in layer_id.members}
    if all(layer_name(key.layer) == key.layer for key in members):
        return model
    shared = {layer_name(key.layer) for key in members if layer_name(key.layer) != key.layer}
    calls: Counter[str] = Counter()
    renamed: dict[Key, Member] = {}
    for key, member in members.items():
        if (layer := layer_name(key.layer)) in shared:
            renamed[key] = replace(member, layer=layer, call=calls[layer])
            calls[layer] += 1
    module = copy.deepcopy(model.module)
    for node in module.graph.nodes:
        if node.meta.get("custom") and (layer_id := layer_id_of(node)):
            own = tuple(renamed.get(member.key, member) for member in layer_id.members)
            parameters = layer_id.parameters
            if parameters:
                stored = ((role, getattr(parameters, role)) for role in ROLES)
                names: dict[str, Any] = {role: tensor_name(name) for role, name in stored if name}
                parameters = replace(parameters, **names)
            set_layer_id(node, replace(layer_id, members=own, parameters=parameters))
    return GraphModel(module, model.provenance, device=model.device).with_names(model.name_map)
