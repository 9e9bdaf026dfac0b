"""Runs a graph with each node in the scope of its layer."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch.fx import GraphModule, Interpreter, Node

from pipeline.models.graph import nodes
from pipeline.models.layer_graph import Member
from pipeline.models.layer_ids import layer_id_of
from pipeline.models.scopes import Around, Scope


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
