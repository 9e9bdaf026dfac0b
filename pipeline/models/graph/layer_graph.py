"""Reads a graph's layers from their ids, and finds the nodes that hold each layer's output."""

from __future__ import annotations

from collections import defaultdict

from torch.fx import GraphModule, Node

from pipeline.models.graph import nodes
from pipeline.models.layer_graph import LayerGraph, LayerGraphBuilder, Output, Tap
from pipeline.models.layer_ids import layer_id_of
from pipeline.models.nested import paths_of
from pipeline.models.state import per_tensor


def read_layer_graph(module: GraphModule) -> tuple[LayerGraph, dict[Node, list[Tap]]]:
    builder = LayerGraphBuilder()
    points: dict[Node, list[Tap]] = defaultdict(list)
    for position, node in enumerate(module.graph.find_nodes(op="placeholder")):
        tap = builder.add_input(position, node, _output(node))
        for holder in nodes.after_quantizer(node):
            points[holder].append(tap)
    for node in module.graph.nodes:
        layer_id = layer_id_of(node)
        if nodes.is_quantizer_node(node) or (
            node.all_input_nodes and not layer_id and nodes.gives_tensors(node)
        ):
            builder.pass_through(node.all_input_nodes[0], node)
        elif layer_id and nodes.gives_tensors(node):
            reads = paths_of((node.args, node.kwargs), Node).values()
            step = builder.add(layer_id.members, reads, [node], layer_id.parameters)
            if step is None:
                continue
            step.source = step.source or layer_id.source
            if layer_id.output is not None:
                tap = builder.add_output(step, layer_id.output, node, _output(node))
                for holder in nodes.after_quantizer(node):
                    points[holder].append(tap)
    outputs = output_paths(module)
    scales = {path: per_tensor(nodes.scale_at(node)) for path, node in outputs.items()}
    return builder.finish(outputs, scales), dict(points)


def output_paths(module: GraphModule) -> dict[str, Node]:
    """The nodes of the model's tensor outputs, by path."""
    nested = module.graph.process_outputs(nodes.output_nodes(module.graph))
    return paths_of(nested, Node)


def _output(node: Node) -> Output:
    return Output(node.meta["val"].ndim, per_tensor(nodes.scale_at(nodes.after_quantizer(node)[0])))
