"""Runs a symbolically traced graph node by node, each in its place in the float model."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule, Interpreter, Node

from pipeline.models.eager.fx_scopes import Scopes, Stack, recorded_stack
from pipeline.models.eager.layout import Layout
from pipeline.models.source_lines import Line, traced_line


@dataclass(frozen=True)
class Place:
    """Where a node was in the float model. Paths and calls are relative to the graph."""

    node: Node
    stack: Stack
    line: Line | None


class PlacedInterpreter(Interpreter):
    """Runs a graph as its `forward` would, and says where each node belongs before it runs."""

    def __init__(self, module: GraphModule, arrive: Callable[[Place], None]) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.places = places(module)
        self._signature = inspect.signature(module.forward)
        self._arrive = arrive

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        flat = self.graph.process_inputs(*bound.arguments.values())
        inputs = dict(zip(self.graph.find_nodes(op="placeholder"), flat, strict=True))
        return self.graph.process_outputs(self.run(initial_env=inputs, enable_io_processing=False))

    def run_node(self, node: Node) -> Any:
        self._arrive(self.places[node])
        return super().run_node(node)


def places(module: GraphModule) -> dict[Node, Place]:
    stacks = Scopes(module.graph).stacks
    return {
        node: Place(node, stacks.get(node, ()), traced_line(node.meta.get("stack_trace") or ""))
        for node in module.graph.nodes
    }


def calls_per_run(found: dict[Node, Place]) -> Counter[str]:
    calls: Counter[str] = Counter()
    for frame in (frame for place in found.values() for frame in place.stack):
        calls[frame.path] = max(calls[frame.path], frame.call + 1)
    return calls


def packed_stems(layout: Layout, graph_path: str) -> dict[str, str]:
    """`convert_fx` packs a functional layer's weight and bias, and drops their names. For each
    such attribute, what goes before `weight` and `bias`: the path of the module that used them."""
    stems: dict[str, str] = {}
    taken: set[str] = set()
    for node in layout.graphs[graph_path].graph.find_nodes(op="get_attr"):
        if "_packed_weight_" in str(node.target) and node.users:
            user = next(iter(node.users))
            stack = recorded_stack(user)
            path = layout.traced_path(graph_path, stack[-1].path if stack else "")
            stem = f"{path}." if path else ""
            stems[str(node.target)] = f"{stem}{user.name}." if stem in taken else stem
            taken.add(stem)
    return stems
