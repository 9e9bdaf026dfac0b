"""Reads the nodes of an ONNX graph: which work on data, and the layers that they belong to."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import onnx_ir as ir
from torch import Tensor

from pipeline.models.layer_graph import Kind, Member, Parameters
from pipeline.models.layer_ids import LAYER_ID_KEY, LayerId, parse_layer_id
from pipeline.models.onnx import ops
from pipeline.models.onnx.kv_cache import cache_names

OUTPUTS_KEY = "quantscope.outputs"  # on a node: {position of its output: the layer's output path}
# On the nodes of concatenated linears: each member's share of the outputs.
SHARES_KEY = "quantscope.shares"
COVERS_KEY = "quantscope.covers"  # the operators of another format that a node describes
WEIGHTED_OPS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


class Part(NamedTuple):
    """A slice of an axis that is divided into `total` equal pieces."""

    start: int
    size: int
    total: int

    def of(self, tensor: Tensor, axis: int) -> Tensor:
        """This slice of the tensor. An axis that only broadcasts stays as it is."""
        piece = tensor.shape[axis] // self.total
        return tensor.narrow(axis, self.start * piece, self.size * piece) if piece else tensor


def has_quantized_weights(node: ir.Node) -> bool:
    if ops.plain_op(node) not in WEIGHTED_OPS:
        return False
    weight = ops.operand(node, 1).value
    writer = ops.before(weight, ("Transpose", "Identity")).producer() if weight else None
    return ops.is_integer_op(node) or (writer is not None and writer.op_type == ops.DEQUANTIZE)


def readers(value: ir.Value) -> list[ir.Node]:
    """The nodes that read a tensor's values, and not just its shape."""
    return [node for node in value.consumers() if node.op_type not in ops.SHAPE_READERS]


def real_inputs(graph: ir.Graph) -> list[ir.Value]:
    return [value for value in graph.inputs if not value.is_initializer()]


def real_outputs(graph: ir.Graph) -> list[ir.Value]:
    """The graph's outputs without a language model's cache, which is state and not a result."""
    cache = set(cache_names(graph).values())
    return [value for value in graph.outputs if value.name not in cache]


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    """The branches of an If, or the body of a Loop or a Scan."""
    attributes = (node.attributes[name] for name in sorted(node.attributes))
    return [item.as_graph() for item in attributes if item.type == ir.AttributeType.GRAPH]


def all_graphs(graph: ir.Graph) -> Iterator[ir.Graph]:
    """The graph, and then every subgraph within it."""
    yield graph
    for inner in (inner for node in graph for inner in subgraphs(node)):
        yield from all_graphs(inner)


def inner_nodes(node: ir.Node) -> list[ir.Node]:
    """The nodes of a node's subgraphs, at any depth."""
    return [part for own in subgraphs(node) for graph in all_graphs(own) for part in graph]


def data_nodes(
    graph: ir.Graph, with_subgraphs: bool = False, outer_data: Iterable[ir.Value] = ()
) -> Iterator[tuple[ir.Node, list[ir.Value]]]:
    """Each node that works on the model's data, with those of its inputs that carry the data.

    A node with subgraphs reads what they read. `with_subgraphs` lists their nodes before it.
    """
    data = {*real_inputs(graph), *outer_data}
    for node in graph:
        parts = (node, *inner_nodes(node))
        reads = [value for part in parts for value in part.inputs if value in data and value]
        if reads and node.op_type not in ops.SHAPE_READERS:
            for inner in subgraphs(node) if with_subgraphs else ():
                yield from data_nodes(inner, with_subgraphs, reads)
            data.update(node.outputs)
            yield node, reads


def layer_id_of(node: ir.Node) -> LayerId:
    """A node's layer id. A node that belongs to no layer is its own layer, under its own name."""
    if LAYER_ID_KEY in node.metadata_props:
        return parse_layer_id(node.metadata_props[LAYER_ID_KEY])
    return LayerId((Member(node.name or str(node.outputs[0].name), 0, node.op_type, Kind.OTHER),))


def parts_of(node: ir.Node) -> list[tuple[LayerId, Part | None]]:
    """The node's layer or, for concatenated linears, each of them with its part of the outputs."""
    whole, shares = layer_id_of(node), json.loads(node.metadata_props.get(SHARES_KEY, "[]"))
    if not shares:
        return [(whole, None)]
    return [
        (
            LayerId((it,), parameters=Parameters.of_module(it.layer)),
            Part(sum(shares[:n]), shares[n], sum(shares)),
        )
        for n, it in enumerate(whole.members)
    ]


def layer_outputs(node: ir.Node) -> dict[str, ir.Value]:
    """The node's outputs that its layer returns, by path."""
    marks = json.loads(node.metadata_props.get(OUTPUTS_KEY, "{}"))
    return {path: node.outputs[int(position)] for position, path in marks.items()}
