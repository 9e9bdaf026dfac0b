"""The part of a fingerprint that is a torch module or a graph."""

from __future__ import annotations

import types
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule
from torch.fx.node import map_aggregate

from pipeline.models.layer_ids import LAYER_ID_KEY

if TYPE_CHECKING:
    from pipeline.cache.values import Fingerprint

CONTAINERS = ("_modules", "_parameters", "_buffers")

_COMPILED = "_orig_mod"  # where `torch.compile` keeps the module that it wraps
_NAMING_NOTES = ("nn_module_stack", "torch_fn")
# Of a graph module's other attributes, some follow from its graph and the rest are torch's notes.
_GRAPH_STATE = (*CONTAINERS, "training", "_graph", "_non_persistent_buffers_set")


def add_module(into: Fingerprint, module: nn.Module) -> None:
    """Every attribute counts, not only the `state_dict`."""
    if list(module._modules) == [_COMPILED] and type(module).__name__ == "OptimizedModule":
        into.add(("compiled", module._modules[_COMPILED]))
        return
    hooks = {name: item for name, item in vars(module).items() if _is_hook_table(name, item)}
    state = {name: item for name, item in vars(module).items() if name not in hooks}
    if isinstance(module, GraphModule):
        state = graph_state(module)
    else:
        into.add(type(module))
    into.add_named(dict(sorted(state.items())))
    add_hooks(into, hooks)


def graph_state(module: GraphModule) -> dict[str, Any]:
    """The attributes that decide what a graph module computes."""
    reads = (node for node in module.graph.nodes if node.op in ("get_attr", "call_module"))
    names = {*_GRAPH_STATE, *(str(node.target).partition(".")[0] for node in reads)}
    return {name: item for name, item in vars(module).items() if name in names}


def global_hooks() -> dict[str, list[Any]]:
    """Those that torch runs for every module."""
    tables = vars(nn.modules.module).items()
    return {n: list(item.values()) for n, item in tables if _is_hook_table(n, item) and item}


def add_hooks(into: Fingerprint, tables: dict[str, dict[int, Any]]) -> None:
    """A hook's number counts all hooks that the process has ever had, so its rank stands in."""
    numbers = sorted({number for table in tables.values() for number in table})
    into.add_named(
        {
            name: tuple((numbers.index(number), hook) for number, hook in table.items())
            for name, table in tables.items()
            if table
        }
    )


def add_graph(into: Fingerprint, graph: Graph) -> None:
    into.add(repr(getattr(graph._codegen, "pytree_info", None)))
    for node in graph.nodes:
        into.add((node.op, node.name, node.target))
        into.add(_frozen((node.args, node.kwargs)))
        # Not all of `custom`: every export adds to it, in each graph that shares it.
        into.add(node.meta.get("custom", {}).get(LAYER_ID_KEY))
        into.add(repr([node.meta.get(name) for name in _NAMING_NOTES]))
        into.add(repr(map_aggregate(node.meta.get("val"), _described)))


def _is_hook_table(name: str, item: Any) -> bool:
    is_named_so = name.startswith("_") and "_hooks" in name
    return is_named_so and isinstance(item, dict) and all(type(key) is int for key in item)


def _frozen(arguments: Any) -> Any:
    """Whether two nodes share one list of arguments is an accident."""
    if isinstance(arguments, dict):
        return "dict", *map(_frozen, arguments.items())
    if isinstance(arguments, list | tuple):
        return isinstance(arguments, list), *map(_frozen, arguments)
    if isinstance(arguments, slice):
        return "slice", *map(_frozen, (arguments.start, arguments.stop, arguments.step))
    return arguments


def _described(example: Any) -> Any:
    """What export noted of a node's value: its type, and its lengths with their examples."""
    if isinstance(example, Tensor):
        return example.dtype, [_described(length) for length in example.shape]
    if isinstance(example, torch.SymInt | torch.SymFloat | torch.SymBool):
        return str(example), example.node.hint
    return example if isinstance(example, int | float | types.NoneType) else type(example).__name__
