"""Runs a symbolically traced graph node by node, tracking which float module each node came
from."""

from __future__ import annotations

import inspect
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.fx import Graph, GraphModule, Interpreter, Node

from pipeline.models.eager.layout import Layout
from pipeline.models.naming import Frame
from pipeline.models.source_lines import Line, printed_frames, traced_line

Stack = tuple[Frame, ...]


@dataclass(frozen=True)
class Place:
    """Where a node was in the float model. Paths and calls are relative to the graph."""

    node: Node
    stack: Stack
    line: Line | None


class PlacedInterpreter(Interpreter):
    """Runs a graph as its `forward` would, and reports each node's place before the node runs."""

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
    """For each packed weight attribute, the name prefix that its `weight` and `bias` should have.

    `convert_fx` packs a functional layer's weight and bias, and drops their names. The prefix is
    the path of the module that used them.
    """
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


class Scopes:
    """Recovers the module stack of nodes that lost it.

    `convert_fx` rebuilds add, mul and matmul with their stack trace, but without their modules.
    Such a node gets the modules of a neighbour that was reached through the same source lines.
    """

    def __init__(self, graph: Graph) -> None:
        recorded = [node for node in graph.nodes if "nn_module_stack" in node.meta]
        self.stacks = {node: recorded_stack(node) for node in recorded}
        self._chains = {node: _call_chain(node) for node in graph.nodes}
        self._classes = dict(item for n in recorded for item in n.meta["nn_module_stack"].values())
        self._placed: set[tuple[Stack, Line | None, Any]] = set()
        upcoming = iter(recorded)
        before, after = None, next(upcoming, None)
        for node in graph.nodes:
            if node is after:
                before, after = node, next(upcoming, None)
            elif len(self._chains[node]) > 1:
                self.stacks[node] = self._lost_stack(node, [n for n in (before, after) if n])
                self._placed.add((self.stacks[node], self._chains[node][-1], node.target))
                before = node

    def _lost_stack(self, node: Node, neighbours: list[Node]) -> Stack:
        """The node's module stack. If no node of its module kept a stack, it gets the parent's."""
        chain = self._chains[node]
        for depth in range(len(chain) - 1, 0, -1):
            fitting = [
                other
                for other in neighbours
                if self._chains[other][:depth] == chain[:depth]
                and len(self.stacks[other]) >= depth
                and _is_in_forward(chain[depth], self._classes[self.stacks[other][depth - 1].path])
            ]
            stacks = [self.stacks[other][:depth] for other in fitting]
            if len(set(stacks)) > 1:
                return stacks[0] if self._ends_a_call(node, fitting[0], *stacks) else stacks[1]
            if stacks:
                return stacks[0]
        return ()

    def _ends_a_call(self, node: Node, before: Node, earlier: Stack, later: Stack) -> bool:
        """Whether a node between two modules of one class, called in a loop, belongs to the
        earlier."""
        name = scale_name(node) or ""
        named = [name.startswith(f"{s[-1].path.replace('.', '_')}_") for s in (earlier, later)]
        if named[0] != named[1]:
            return named[0]
        last, own = (self._chains[each][len(earlier) :][:1] for each in (before, node))
        if last != own and None not in (*last, *own):
            return last < own
        return (earlier, self._chains[node][-1], node.target) not in self._placed


def recorded_stack(node: Node) -> Stack:
    """The module stack that FX recorded for a node. Repeated calls are keyed `path@1`, `path@2`."""
    stack = []
    for key, (path, kind) in node.meta.get("nn_module_stack", {}).items():
        call = key.rpartition("@")[2]
        name = kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__qualname__}"
        stack.append(Frame(path, name, int(call) if "@" in key and call.isdigit() else 0))
    return tuple(stack)


def scale_name(node: Node) -> str | None:
    """The name under which `convert_fx` stored the node's output scale."""
    names = (str(given.target) for given in node.all_input_nodes if given.op == "get_attr")
    return next(filter(is_scale_name, names), None)


def is_scale_name(attribute: str) -> bool:
    return re.fullmatch(r"\w*_scale_\d+", attribute) is not None


def _call_chain(node: Node) -> list[Line | None]:
    """The line that was running in the root's forward, and in that of each module below."""
    chain: list[Line | None] = [None]
    for line, function in printed_frames(node.meta.get("stack_trace") or ""):
        if function == "_call_impl":
            chain.append(None)
        elif chain[-1] is None:
            chain[-1] = line
    return chain


def _is_in_forward(line: Line | None, module_class: Any) -> bool:
    code = getattr(getattr(module_class, "forward", None), "__code__", None)
    if code is None or line is None:
        return False
    return line.file == code.co_filename and any(line.number == n for *_, n in code.co_lines())
