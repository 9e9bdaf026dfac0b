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


class Tapper(Interpreter):
    """`readers` names the quantizers whose inputs it keeps too."""

    def __init__(
        self,
        module: GraphModule,
        points: Mapping[Node, list[Tap]],
        taps: frozenset[Tap],
        forced: Mapping[Tap, Tensor],
        readers: Mapping[Node, str],
    ) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.kept: dict[Tap, Tensor] = {}
        self.read: dict[str, list[Tensor]] = {}
        self._points, self._taps, self._forced, self._readers = points, taps, forced, readers
        self._must_copy = nodes.writes_in_place(module)

    def call_function(self, target: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        is_usual = kwargs.keys() <= {"out_dtype"}
        return (quick_form(target) if is_usual else target)(*args, **kwargs)

    def run_node(self, n: Node) -> Any:
        if n in self._readers:
            given = self.env[n.all_input_nodes[0]]
            self.read.setdefault(self._readers[n], []).append(self._held(given))
        value = super().run_node(n)
        for tap in self._points.get(n, ()):
            if tap in self._taps and tap not in self.kept:
                self.kept[tap] = self._held(value)
            if _can_force(value, self._forced.get(tap)):
                target = value if nodes.mutates(n) else torch.empty_like(value)
                value = target.copy_(self._forced[tap])
        return value

    def _held(self, value: Any) -> Tensor:
        return to_cpu(value) if self._must_copy else value.detach().cpu()


def _can_force(own: Tensor, forced: Tensor | None) -> bool:
    return forced is not None and own.is_floating_point() and own.shape == forced.shape
