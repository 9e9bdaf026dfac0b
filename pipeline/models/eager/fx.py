"""Recovers the modules that a symbolically traced graph's nodes were called under."""

from __future__ import annotations

import inspect
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule, Interpreter, Node

from pipeline.models.eager.layout import Layout
from pipeline.models.naming import Frame
from pipeline.models.source_lines import Line, model_line, printed_frames

Stack = tuple[Frame, ...]


@dataclass(frozen=True)
class Place:
    """Where a node was in the float model. Paths and calls are relative to the graph."""

    node: Node
    stack: Stack
    line: Line | None

    @property
    def scale_name(self) -> str | None:
        """The name under which `convert_fx` stored the scale that this node rounds to."""
        names = (str(n.target) for n in self.node.all_input_nodes if n.op == "get_attr")
        return next(filter(is_scale_name, names), None)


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
    nodes = list(module.graph.nodes)
    frames = {node: printed_frames(node.meta.get("stack_trace") or "") for node in nodes}
    known = {node: _recorded_stack(node) for node in nodes if "nn_module_stack" in node.meta}
    chains = {node: _call_chain(frames[node]) for node in nodes}
    found = {}
    for position, node in enumerate(nodes):
        place = Place(node, known.get(node, ()), model_line(line for line, _ in frames[node][::-1]))
        if node not in known and len(chains[node]) > 1:
            before = [other for other in nodes[:position] if other in known][::-1]
            after = [other for other in nodes[position:] if other in known]
            place = Place(node, _lost_stack(place, before, after, known, chains), place.line)
        found[node] = place
    return found


def is_scale_name(attribute: str) -> bool:
    return re.fullmatch(r"\w*_scale_\d+", attribute) is not None


def calls_per_run(found: dict[Node, Place]) -> Counter[str]:
    calls: Counter[str] = Counter()
    for frame in (frame for place in found.values() for frame in place.stack):
        calls[frame.path] = max(calls[frame.path], frame.call + 1)
    return calls


def packed_stems(layout: Layout, graph_path: str) -> dict[str, str]:
    """`convert_fx` packs a functional layer's weight and bias, and drops their names. For each
    such attribute, what goes before `weight` and `bias`: the path of the module that used them."""
    stems: dict[str, str] = {}
    for node in layout.graphs[graph_path].graph.find_nodes(op="get_attr"):
        if "_packed_weight_" in str(node.target) and node.users:
            user = next(iter(node.users))
            stack = _recorded_stack(user)
            path = layout.traced_path(graph_path, stack[-1].path if stack else "")
            stem = f"{path}." if path else ""
            stems[str(node.target)] = f"{stem}{user.name}." if stem in stems.values() else stem
    return stems


def _recorded_stack(node: Node) -> Stack:
    """Repeated calls are keyed `path@1`, `path@2`."""
    stack = []
    for key, (path, kind) in node.meta.get("nn_module_stack", {}).items():
        call = key.rpartition("@")[2]
        name = kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__qualname__}"
        stack.append(Frame(path, name, int(call) if "@" in key and call.isdigit() else 0))
    return tuple(stack)


def _call_chain(frames: list[tuple[Line, str]]) -> list[Line | None]:
    """The line that was running in the root's forward, and in that of each module below."""
    chain: list[Line | None] = [None]
    for line, function in frames:
        if function == "_call_impl":
            chain.append(None)
        elif chain[-1] is None:
            chain[-1] = line
    return chain


def _lost_stack(
    place: Place,
    before: list[Node],
    after: list[Node],
    known: dict[Node, Stack],
    chains: dict[Node, list[Line | None]],
) -> Stack:
    """`convert_fx` rebuilds add, mul and matmul with their stack trace, but not their modules.

    A neighbour that was reached through the same lines is in the same modules. In a loop both
    may be, and then the scale's name or the order of the lines decides.
    """
    chain = chains[place.node]
    for depth in range(len(chain) - 1, 0, -1):
        fitting = [
            node
            for node in (*before[:1], *after[:1])
            if chains[node][:depth] == chain[:depth] and len(known[node]) >= depth
        ]
        if len({known[node][:depth] for node in fitting}) > 1:
            named = [node for node in fitting if _is_named_after(place, known[node][depth - 1])]
            in_order = (chains[fitting[0]][depth:] or [None])[0] or Line("", 0)
            follows = in_order <= (chain[depth] or in_order)
            fitting = named if len(named) == 1 else fitting[:1] if follows else fitting[1:]
        if fitting:
            return known[fitting[0]][:depth]
    return ()


def _is_named_after(place: Place, frame: Frame) -> bool:
    return (place.scale_name or "").startswith(frame.path.replace(".", "_") + "_")
