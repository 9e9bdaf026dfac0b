"""A module that has two paths goes by its first. Export records whichever path a call used."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from torch.fx import GraphModule

from pipeline.models.layer_graph import Key, Member
from pipeline.models.layer_ids import layer_id_of, set_layer_id


def under_first_paths(module: GraphModule, aliases: Mapping[str, str]) -> GraphModule:
    """A renamed copy, or the module itself if it uses none of the aliases."""

    def layer_name(layer: str) -> str:
        path, colon, function = layer.partition(":")
        return aliases.get(path, path) + colon + function

    def tensor_name(name: str) -> str:
        path, dot, own = name.rpartition(".")
        return aliases.get(path, path) + dot + own

    layer_ids = filter(None, map(layer_id_of, module.graph.nodes))
    members = {member.key: member for layer_id in layer_ids for member in layer_id.members}
    shared = {layer_name(key.layer) for key in members if layer_name(key.layer) != key.layer}
    if not shared:
        return module
    calls: Counter[str] = Counter()
    renamed: dict[Key, Member] = {}
    for key, member in members.items():
        if (layer := layer_name(key.layer)) in shared:
            renamed[key] = replace(member, layer=layer, call=calls[layer])
            calls[layer] += 1
    module = copy.deepcopy(module)
    for node in module.graph.nodes:
        if node.meta.get("custom") and (layer_id := layer_id_of(node)):
            own = tuple(renamed.get(member.key, member) for member in layer_id.members)
            parameters = layer_id.parameters and layer_id.parameters.renamed(tensor_name)
            set_layer_id(node, replace(layer_id, members=own, parameters=parameters))
    return module
