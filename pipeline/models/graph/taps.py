"""Interpreters that keep, and on request replace, tensors while a graph runs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from pipeline.models.graph import nodes
from pipeline.models.graph.quick_rounding import quick_form
from pipeline.models.layer_graph import Tap
from pipeline.models.state import to_cpu


class _QuickInterpreter(Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        is_usual = kwargs.keys() <= {"out_dtype"}
        return (quick_form(target) if is_usual else target)(*args, **kwargs)


class Tapper(_QuickInterpreter):
    def __init__(
        self,
        module: GraphModule,
        points: Mapping[Node, list[Tap]],
        taps: frozenset[Tap],
        forced: Mapping[Tap, Tensor],
    ) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.kept: dict[Tap, Tensor] = {}
        self._points = points
        self._taps = taps
        self._forced = forced

    def run_node(self, n: Node) -> Any:
        value = super().run_node(n)
        for tap in self._points.get(n, ()):
            if tap in self._taps and tap not in self.kept:
                self.kept[tap] = to_cpu(value)
            if _can_force(value, self._forced.get(tap)):
                target = value if nodes.mutates(n) else torch.empty_like(value)
                value = target.copy_(self._forced[tap])
        return value


class InputReader(_QuickInterpreter):
    """Keeps the first argument of the named nodes."""

    def __init__(self, module: GraphModule, names: Mapping[Node, str]) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.kept: dict[str, list[Tensor]] = {}
        self._names = names

    def run_node(self, n: Node) -> Any:
        if n in self._names:
            given = self.env[n.all_input_nodes[0]]
            assert isinstance(given, Tensor)
            self.kept.setdefault(self._names[n], []).append(to_cpu(given))
        return super().run_node(n)


def _can_force(own: Tensor, forced: Tensor | None) -> bool:
    return forced is not None and own.is_floating_point() and own.shape == forced.shape
