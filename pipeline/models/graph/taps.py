"""Runs a graph node by node: to keep or replace its tensors, or each node in its layer's scope."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from pipeline.models.graph import nodes
from pipeline.models.graph.quick_rounding import quick_form
from pipeline.models.layer_graph import Member, Tap
from pipeline.models.layer_ids import layer_id_of
from pipeline.models.scopes import Around, Scope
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


class ScopedInterpreter(Interpreter):
    def __init__(self, module: GraphModule, around: Around) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._around = around
        self._scopes = {
            node: Scope.of(_owner(node), _converts(node))
            for node in module.graph.nodes
            if node.op in ("call_function", "call_module")
        }

    def run_node(self, n: Node) -> Any:
        if n not in self._scopes:
            return super().run_node(n)
        function = self.fetch_attr(n.target) if isinstance(n.target, str) else n.target
        return self._around(self._scopes[n], function, *self.fetch_args_kwargs_from_env(n))


def _converts(node: Node) -> bool:
    return nodes.is_quantizer_node(node) or nodes.op_name(node).startswith("choose_qparams")


def _owner(node: Node) -> tuple[Member, ...]:
    """Rounding goes to the layer that wrote the tensor, and dequantizing to the first to read it.

    At the model's inputs and outputs, and for weights, there is only one of the two.
    """
    if not _converts(node):
        layer_id = layer_id_of(node)
        return layer_id.members if layer_id else ()
    writer, readers = [nodes.source_of(node)], list(_readers(node))
    for neighbour in readers + writer if nodes.is_dequantize(node) else writer + readers:
        if not _converts(neighbour) and (layer_id := layer_id_of(neighbour)):
            return layer_id.members
    return ()


def _readers(node: Node) -> Iterator[Node]:
    for user in node.users:
        if _converts(user) or layer_id_of(user) is None:
            yield from _readers(user)
        else:
            yield user
