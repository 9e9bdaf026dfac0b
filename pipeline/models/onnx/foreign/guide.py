"""The guide is the model whose layer names a foreign file takes."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from pipeline.models.layer_graph import Key, Kind, LayerGraph, Member, Parameters, Tap
from pipeline.models.layer_ids import LayerId


@dataclass(eq=False)
class Call:
    """One layer's call in the guide. A fused group is a chain of these."""

    member: Member
    parameters: Parameters
    order: int
    outputs: list[str] = field(default_factory=list)
    source: str | None = None
    is_model_output: bool = False
    writers: list[Call | None] = field(default_factory=list)  # None: an input of the model
    readers: list[Call] = field(default_factory=list)

    @property
    def scope(self) -> str:
        """The path of the module itself or, for a function, of the module that calls it."""
        return self.member.layer if self.member.is_module else self.member.layer.rpartition(":")[0]

    @property
    def next_in_line(self) -> Call | None:
        """The call's only reader, if that reader has no other input."""
        is_alone = len(self.readers) == 1 and not self.is_model_output
        return self.readers[0] if is_alone and self.readers[0].writers == [self] else None


@dataclass(frozen=True)
class Relative:
    """The layer names of the nodes and tensors in an ONNX file that this file was made from."""

    layer_ids: Mapping[str, LayerId] = field(default_factory=dict)
    tensors: Mapping[str, Tap] = field(default_factory=dict)
    outputs: Mapping[str, str] = field(default_factory=dict)  # each model output's path


class Guide:
    def __init__(
        self, layer_graph: LayerGraph | None = None, relative: Relative | None = None
    ) -> None:
        self.layer_graph = layer_graph or LayerGraph({}, {}, {})
        self.relative = relative or Relative()
        self.calls: dict[Key, Call] = {}
        self._read(self.layer_graph)
        members = [call.member for call in self.calls.values()]
        self.modules = {member.layer: member for member in members if member.is_module}
        self.call_counts = Counter(member.layer for member in members)
        self.containers = {path for call in self.calls.values() for path in parents(call.scope)}
        self.containers |= {c.scope for c in self.calls.values() if not c.member.is_module}
        self._by_last_name: dict[str, list[str]] = defaultdict(list)
        for path in {*self.modules, *self.containers}:
            self._by_last_name[path.rpartition(".")[2]].append(path)

    def knows(self, path: str) -> bool:
        return path in self.modules or path in self.containers

    def completed(self, path: str) -> str | None:
        """Completes a module path that may have names missing. None unless exactly one path
        fits."""
        if self.knows(path):
            return path
        names = path.split(".")
        found = [
            full
            for full in self._by_last_name[names[-1]]
            if _holds_in_order(full.split("."), names)
        ]
        return found[0] if len(found) == 1 else None

    def _read(self, layer_graph: LayerGraph) -> None:
        for step in layer_graph.steps.values():
            if step.kind in (Kind.INPUT, Kind.IDENTITY):
                continue
            writers = list(dict.fromkeys(self.calls.get(key) for key in step.inputs))
            for position, member in enumerate(step.members):
                stored = Parameters() if position else step.parameters
                self.calls[member.key] = call = Call(member, stored, len(self.calls), [""])
                call.writers, call.source = writers, step.source
                for writer in filter(None, writers):
                    writer.readers.append(call)
                writers = [call]
            call.outputs, call.is_model_output = list(step.outputs), step.is_model_output


def parents(path: str) -> Iterator[str]:
    """The module paths above this one, nearest first. The root's is empty."""
    while path:
        path = path.rpartition(".")[0]
        yield path


def _holds_in_order(whole: list[str], part: list[str]) -> bool:
    rest = iter(whole)
    return all(name in rest for name in part)
