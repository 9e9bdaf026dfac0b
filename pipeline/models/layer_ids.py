"""The layer name that a graph node carries through quantization, saving and ONNX export."""

from __future__ import annotations

import json
import operator
from dataclasses import dataclass, replace
from functools import lru_cache

from torch.fx import Node

from pipeline.models.layer_graph import Key, Kind, Member, Parameters

LAYER_ID_KEY = "quantscope.layer"


@dataclass(frozen=True)
class LayerId:
    members: tuple[Member, ...]
    output: str | None = None  # set on the node whose value is that output of the layer
    parameters: Parameters | None = None
    # For an op that returns several tensors: (op name, position, the layer's output path). They are
    # kept here because `getitem` nodes lose their metadata whenever a graph is traced.
    items: tuple[tuple[str, int, str], ...] = ()
    source: str | None = None  # `file.py:12`, without folders, since saved models are shared

    @property
    def key(self) -> Key:
        return self.members[-1].key

    @property
    def covers(self) -> list[str]:
        return [member.layer for member in self.members]

    def to_json(self) -> str:
        fields = vars(self) | {
            "members": [list(vars(member).values()) for member in self.members],
            "parameters": self.parameters and vars(self.parameters),
        }
        return json.dumps(fields, separators=(",", ":"))


@lru_cache(maxsize=16384)
def parse_layer_id(text: str) -> LayerId:
    fields = json.loads(text)
    members = tuple(
        Member(layer, call, type_name, Kind(kind), peers)
        for layer, call, type_name, kind, peers in fields["members"]
    )
    parameters = Parameters(**fields["parameters"]) if fields["parameters"] else None
    items = tuple(map(tuple, fields["items"]))
    return LayerId(members, fields["output"], parameters, items, fields.get("source"))


def layer_id_of(node: Node) -> LayerId | None:
    if node.target is operator.getitem and (whole := layer_id_of(node.all_input_nodes[0])):
        paths = {(op, position): path for op, position, path in whole.items}
        return LayerId(whole.members, paths.get(_item(node)), source=whole.source)
    text = node.meta.get("custom", {}).get(LAYER_ID_KEY)
    return parse_layer_id(text) if text and node.op == "call_function" else None


def mark_output(node: Node, path: str | None) -> None:
    """Marks a node as the output `path` of its layer. None removes the mark."""
    holder = node.all_input_nodes[0] if node.target is operator.getitem else node
    layer_id = layer_id_of(holder)
    assert layer_id is not None
    if holder is node:
        set_layer_id(node, replace(layer_id, output=path))
    else:
        kept = tuple(item for item in layer_id.items if item[:2] != _item(node))
        added = () if path is None else ((*_item(node), path),)
        set_layer_id(holder, replace(layer_id, output=None, items=kept + added))


def _item(getitem: Node) -> tuple[str, int]:
    return str(getitem.all_input_nodes[0].target), int(str(getitem.args[1]))


def set_layer_id(node: Node, layer_id: LayerId) -> None:
    """Sets a node's layer id. If the new id has no source line, the node keeps its old one."""
    if layer_id.source is None and (before := layer_id_of(node)):
        layer_id = replace(layer_id, source=before.source)
    # torch.export keeps `custom` when it retraces, decomposes and saves. Copies of a graph
    # share the dict, so it is replaced and never edited.
    node.meta["custom"] = {**node.meta.get("custom", {}), LAYER_ID_KEY: layer_id.to_json()}
