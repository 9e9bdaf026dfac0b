"""The layer name that a graph node carries through quantization, saving and ONNX export."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass
from functools import lru_cache

from torch.fx import Node

from pipeline.models.flow import Key, Kind, Member, Parameters

STAMP_KEY = "quantscope.layer"


@dataclass(frozen=True)
class Stamp:
    members: tuple[Member, ...]
    output: str | None = None  # set on the node whose value is that output of the layer
    parameters: Parameters | None = None

    @property
    def key(self) -> Key:
        return self.members[-1].key

    @property
    def covers(self) -> list[str]:
        return [member.layer for member in self.members]

    def to_json(self) -> str:
        members = [dataclasses.astuple(member) for member in self.members]
        parameters = dataclasses.asdict(self.parameters) if self.parameters else None
        fields = {"members": members, "output": self.output, "parameters": parameters}
        return json.dumps(fields, separators=(",", ":"))


@lru_cache(maxsize=16384)
def parse_stamp(text: str) -> Stamp:
    fields = json.loads(text)
    members = tuple(
        Member(layer, call, type_name, Kind(kind), peers)
        for layer, call, type_name, kind, peers in fields["members"]
    )
    parameters = Parameters(**fields["parameters"]) if fields["parameters"] else None
    return Stamp(members, fields["output"], parameters)


def stamp_of(node: Node) -> Stamp | None:
    text = node.meta.get("custom", {}).get(STAMP_KEY)
    return parse_stamp(text) if text and node.op == "call_function" else None


def set_stamp(node: Node, stamp: Stamp) -> None:
    # torch.export keeps `custom` when it retraces, decomposes and saves. Copies of a graph
    # share the dict, so it is replaced and never edited.
    node.meta["custom"] = {**node.meta.get("custom", {}), STAMP_KEY: stamp.to_json()}
