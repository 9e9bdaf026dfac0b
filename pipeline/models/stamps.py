"""The layer name that a graph node carries through quantization, saving and ONNX export."""

from __future__ import annotations

import dataclasses
import json
import operator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from torch.fx import Node

from pipeline.models.flow import Key, Kind, Member, Parameters

STAMP_KEY = "quantscope.layer"


@dataclass(frozen=True)
class Stamp:
    members: tuple[Member, ...]
    output: str | None = None  # set on the node whose value is that output of the layer
    parameters: Parameters | None = None
    # On an op that returns several tensors: (its name, position, the layer's output path).
    # The `getitem` nodes that pick them out lose their own metadata whenever a graph is traced.
    items: tuple[tuple[str, int, str], ...] = ()
    source: str | None = None  # `file.py:12`, with no folder, since saved models are passed on

    @property
    def key(self) -> Key:
        return self.members[-1].key

    @property
    def covers(self) -> list[str]:
        return [member.layer for member in self.members]

    def to_json(self) -> str:
        members = [dataclasses.astuple(member) for member in self.members]
        parameters = dataclasses.asdict(self.parameters) if self.parameters else None
        fields: dict[str, Any] = {
            "members": members,
            "output": self.output,
            "parameters": parameters,
        }
        fields |= {"items": self.items, "source": self.source}
        return json.dumps(fields, separators=(",", ":"))


@lru_cache(maxsize=16384)
def parse_stamp(text: str) -> Stamp:
    fields = json.loads(text)
    members = tuple(
        Member(layer, call, type_name, Kind(kind), peers)
        for layer, call, type_name, kind, peers in fields["members"]
    )
    parameters = Parameters(**fields["parameters"]) if fields["parameters"] else None
    items = tuple(map(tuple, fields["items"]))
    return Stamp(members, fields["output"], parameters, items, fields.get("source"))


def stamp_of(node: Node) -> Stamp | None:
    if node.target is operator.getitem and (whole := stamp_of(node.all_input_nodes[0])):
        paths = {(op, position): path for op, position, path in whole.items}
        return Stamp(whole.members, paths.get(_item(node)), source=whole.source)
    text = node.meta.get("custom", {}).get(STAMP_KEY)
    return parse_stamp(text) if text and node.op == "call_function" else None


def mark_output(node: Node, path: str | None) -> None:
    """Say that a stamped node's value is this output of its layer, or with None that it is none."""
    holder = node.all_input_nodes[0] if node.target is operator.getitem else node
    stamp = stamp_of(holder)
    assert stamp is not None
    if holder is node:
        set_stamp(node, replace(stamp, output=path))
    else:
        kept = tuple(item for item in stamp.items if item[:2] != _item(node))
        added = () if path is None else ((*_item(node), path),)
        set_stamp(holder, replace(stamp, output=None, items=kept + added))


def _item(getitem: Node) -> tuple[str, int]:
    return str(getitem.all_input_nodes[0].target), int(str(getitem.args[1]))


def set_stamp(node: Node, stamp: Stamp) -> None:
    """A node that is stamped again keeps its source line."""
    if stamp.source is None and (before := stamp_of(node)):
        stamp = replace(stamp, source=before.source)
    # torch.export keeps `custom` when it retraces, decomposes and saves. Copies of a graph
    # share the dict, so it is replaced and never edited.
    node.meta["custom"] = {**node.meta.get("custom", {}), STAMP_KEY: stamp.to_json()}
