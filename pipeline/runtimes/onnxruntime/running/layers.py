"""Gives each node of the optimised graph a layer: one that it computes, or one that it serves."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from pipeline.models.layer_graph import Key, Member
from pipeline.models.layer_ids import LAYER_ID_KEY, LayerId
from pipeline.models.onnx import nodes, ops
from pipeline.profiling.ops.events import Role
from pipeline.runtimes.onnxruntime.running.roles import FREE_OPS


def own_layers(
    origins: Mapping[ir.Node, Sequence[ir.Node]], sources: Iterable[ir.Node]
) -> dict[ir.Node, tuple[Member, ...]]:
    """The calls that each node computes. `sources` is every node of the file."""
    holders = _holders(sources)
    layer_ids: dict[ir.Node, list[LayerId]] = {}
    homes: dict[Key, ir.Node] = {}  # the node that holds each layer's conv or matrix product
    for node, own in origins.items():
        layer_ids[node] = []
        for source in [source for source in own if source.op_type not in FREE_OPS] or own[:1]:
            if layer_id := _layer_id(source, holders):
                layer_ids[node].append(layer_id)
                if ops.plain_op(source) in nodes.WEIGHTED_OPS:
                    homes.setdefault(layer_id.key, node)

    def members(node: ir.Node) -> tuple[Member, ...]:
        # A norm that takes in a linear's bias does not stand for that linear.
        kept = [layer_id for layer_id in layer_ids[node] if homes.get(layer_id.key, node) is node]
        if layer_ids[node] and not kept:  # a lesser part of a layer goes by the name of its group
            return members(homes[layer_ids[node][-1].key])
        # By key: where a quantizer has replaced some of a layer's nodes, their types differ.
        return tuple(
            {member.key: member for layer_id in kept for member in layer_id.members}.values()
        )

    return {node: members(node) for node in origins}


def served_nodes(
    roles: Mapping[ir.Node, Role], named: Collection[ir.Node]
) -> dict[ir.Node, ir.Node]:
    """For conversions, and work on shapes and constants: the named node that each is there for."""
    holders, known = _holders(roles), {node: roles[node] for node in named}
    served = {}
    for node in roles:
        reader = _nearest(node, ir.Node.successors, known)
        writer = _nearest(node, ir.Node.predecessors, known)
        feeds_integers = reader is not None and roles[reader] == "integer"
        sides = (writer, reader) if _serves_writer(node, feeds_integers) else (reader, writer)
        if chosen := next(filter(None, (*sides, holders.get(node.graph))), None):
            served[node] = chosen
    return served


def _holders(everything: Iterable[ir.Node]) -> dict[Any, ir.Node]:
    """The node that each subgraph belongs to."""
    return {graph: node for node in everything for graph in nodes.subgraphs(node)}


def _layer_id(source: ir.Node | None, holders: Mapping[Any, ir.Node]) -> LayerId | None:
    """A subgraph's nodes belong to the layer of the node that holds it."""
    while source is not None and LAYER_ID_KEY not in source.metadata_props:
        source = holders.get(source.graph)
    return None if source is None else nodes.layer_id_of(source)


def _serves_writer(node: ir.Node, feeds_integers: bool) -> bool:
    """A quantizer is there for an integer kernel after it, or else for the layer that it rounds."""
    if node.op_type == ops.QUANTIZE:
        return not feeds_integers
    if node.op_type == "Transpose":
        return any(
            ops.rounded_result(writer) or writer.op_type.startswith("Nhwc")
            for writer in node.predecessors()
        )
    return node.op_type == "ReorderOutput"


def _nearest(
    start: ir.Node,
    neighbours: Callable[[ir.Node], Sequence[ir.Node]],
    known: Mapping[ir.Node, Role],
) -> ir.Node | None:
    """The nearest named node on one side. A quantizer looks past reshapes and the like."""
    waiting, seen, passed = deque([start]), {start}, None
    while waiting:
        for node in neighbours(waiting.popleft()):
            if node in known:
                if known[node] != "other" or not ops.is_quantizer(start):
                    return node
                passed = passed or node
            if node not in seen:
                seen.add(node)
                waiting.append(node)
    return passed
