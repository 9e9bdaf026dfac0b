"""A pickle that brings a graph module back node for node.

A .pt2 file would not do: it is traced anew, which renames and reorders nodes, and loading it takes
almost as long as making it. FX's own pickle traces the generated code, and drops all metadata.
"""

from __future__ import annotations

import importlib
import operator
import pickle
from pickle import Unpickler, load  # noqa: F401 - torch.load looks for both here
from typing import Any

import torch
from torch import nn
from torch._ops import OperatorBase, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.node import map_arg

from pipeline.cache.code import operator_name
from pipeline.cache.modules import graph_state

# Where a node came from, and what a quantizer once planned for it. Nothing reads them again.
_SPENT_NOTES = ("from_node", "quantization_annotation", "desc")
# What is known of the lengths that stay open. torch renamed the first.
_SYMBOL_TABLES = ("var_to_val", "backed_var_to_val", "var_to_range", "replacements", "size_like")
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Pickler(pickle.Pickler):
    """For `torch.save`, which takes this module as its `pickle_module`."""

    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, GraphModule):
            return _module, (type(item).__name__, _attributes(item))
        if isinstance(item, Graph):
            return _graph, (list(map(_node_fields, item.nodes)), item._codegen, item._tracer_cls)
        if isinstance(item, OperatorBase | OpOverloadPacket):
            return _operator, (operator_name(item),)
        if isinstance(item, FakeTensor):
            layout = tuple(item.shape), item.stride(), item.dtype, item.requires_grad
            return _example, (item.fake_mode, item.device, *layout)
        if isinstance(item, FakeTensorMode):
            return _fake_mode, (item.shape_env,)
        if isinstance(item, ShapeEnv):
            return _shape_env, ({n: t for n, t in vars(item).items() if n in _SYMBOL_TABLES},)
        if isinstance(item, _SYMBOLIC):
            node = item.node
            return _symbolic, (type(item), node.expr, node.shape_env, node.pytype, node.hint)
        if isinstance(item, Node):
            raise pickle.PicklingError(f"the node {item.name} is held outside its graph")
        return NotImplemented


class _NodeName(str):
    """Stands for a node among another's arguments."""


def _attributes(module: GraphModule) -> dict[str, Any]:
    counters = {name: item for name, item in vars(module).items() if type(item) is int}
    return counters | graph_state(module)


def _module(class_name: str, attributes: dict[str, Any]) -> GraphModule:
    module = GraphModule(nn.Module(), Graph(), class_name)
    vars(module).update(attributes)
    module.graph = attributes["_graph"]
    return module


def _node_fields(node: Node) -> tuple[Any, ...]:
    args, kwargs = map_arg((node.args, node.kwargs), lambda read: _NodeName(read.name))
    notes = {name: note for name, note in node.meta.items() if name not in _SPENT_NOTES}
    readers = [reader.name for reader in node.users]
    return node.name, node.op, node.target, args, kwargs, node.type, notes, readers


def _graph(fields: list[tuple[Any, ...]], codegen: Any, tracer_cls: Any) -> Graph:
    graph = Graph(tracer_cls=tracer_cls)
    nodes: dict[str, Node] = {}
    for name, op, target, args, kwargs, value_type, notes, _ in fields:
        args, kwargs = torch.fx.node.map_aggregate(
            (args, kwargs), lambda item: nodes[item] if isinstance(item, _NodeName) else item
        )
        nodes[name] = graph.create_node(op, target, args, kwargs, name, value_type)
        nodes[name].name, nodes[name].meta = name, notes
    for name, *_, readers in fields:  # edits have left them in an order of their own
        nodes[name].users = dict.fromkeys(nodes[reader] for reader in readers)
    graph.set_codegen(codegen)
    return graph


def _operator(name: str) -> Any:
    if name.startswith("quantized_decomposed."):
        try:  # torchao takes them from here, and takes seconds to import
            importlib.import_module("torch.ao.quantization.fx._decomposed")
        except ImportError:
            importlib.import_module("torchao.quantization.pt2e.quantize_pt2e")
    return operator.attrgetter(name)(torch.ops)


def _example(
    mode: FakeTensorMode,
    device: torch.device,
    shape: tuple[Any, ...],
    strides: tuple[Any, ...],
    dtype: torch.dtype,
    requires_grad: bool,
) -> FakeTensor:
    empty = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    return FakeTensor(mode, empty.requires_grad_(requires_grad), device)


def _fake_mode(shape_env: ShapeEnv | None) -> FakeTensorMode:
    return FakeTensorMode(allow_non_fake_inputs=True, shape_env=shape_env)


def _shape_env(tables: dict[str, Any]) -> ShapeEnv:
    shape_env = ShapeEnv()
    vars(shape_env).update(tables)
    return shape_env


def _symbolic(kind: type, expr: Any, shape_env: ShapeEnv, pytype: type, hint: Any) -> Any:
    return kind(SymNode(expr, shape_env, pytype, hint))
