"""Folds BatchNorm into the layer before it, and groups each activation with its layer."""

from __future__ import annotations

import copy
from collections import defaultdict
from dataclasses import replace

import torch
from torch.fx import GraphModule, Node

from pipeline.core.errors import InputError
from pipeline.data.batch import Data
from pipeline.models.base import Model
from pipeline.models.export_check import HALF_PRECISION_DB, SAME_KERNELS_DB, ExportCheck
from pipeline.models.graph import nodes
from pipeline.models.graph.layer_graph import read_layer_graph
from pipeline.models.graph.model import GraphModel
from pipeline.models.graph.program import half_types, in_float32
from pipeline.models.layer_graph import ACTIVATIONS, WEIGHTED, Key, Kind, Step
from pipeline.models.layer_ids import LayerId, layer_id_of, set_layer_id
from pipeline.models.naming import ROLES
from pipeline.models.onnx.model import OnnxModel
from pipeline.models.patterns import bias_name, fold_batch_norm, foldable_pairs
from pipeline.quantize.capture import to_graph
from pipeline.quantize.onnx_graph.preparation import prepare


def prepared(model: Model, data: Data) -> Model:
    """A float model of either format, ready to quantize."""
    if isinstance(model, OnnxModel) and model.provenance.precision == "float":
        return prepare(model, data)
    if graph := model.source_graph():
        return model.with_graph(fuse(graph, data), data)
    return fuse(model, data)


def fuse(model: Model, data: Data, keep_float16: bool = False) -> GraphModel:
    """Exports a float model as a graph, with BatchNorm folded and activations grouped.

    An add stays a separate step, as it does on onnxruntime's integer kernels. A half-precision
    model becomes float32, which quantization starts from.
    """
    if model.provenance.precision != "float":
        raise InputError("this needs a float model, and was given one that is quantized already")
    graph = to_graph(model, data)
    source, half = model.on("cpu"), half_types(graph.module)
    if half and not (keep_float16 and half == {torch.float16}):
        ExportCheck(graph, source, data, HALF_PRECISION_DB).require_same()
        source = graph = GraphModel(in_float32(graph.module), graph.provenance)
    if graph.provenance.fused:
        return graph
    module = copy.deepcopy(graph.module)
    _fold_batch_norms(module)
    _group_activations(module)
    fused = GraphModel(nodes.tidy(module), replace(graph.provenance, fused=True))
    least_db = HALF_PRECISION_DB if half_types(module) else SAME_KERNELS_DB
    ExportCheck(fused, source, data, least_db).require_same()
    return fused


def _fold_batch_norms(module: GraphModule) -> None:
    by_layer = _nodes_by_layer(module)
    for layer, norm in foldable_pairs(read_layer_graph(module)[0]):
        weighted = _node_with_parameters(by_layer[layer.key])
        norm_arguments = nodes.arguments(_node_with_parameters(by_layer[norm.key]))
        statistics = {
            role: nodes.constant_value(norm_arguments[key]).detach()
            for role, key in ROLES.items()
            if norm_arguments.get(key)
        }
        given = nodes.arguments(weighted)
        weight = nodes.constant_value(given["weight"]).detach()
        bias = nodes.constant_value(given["bias"]).detach() if given.get("bias") else None
        weight, bias, _ = fold_batch_norm(layer.kind, weight, bias, statistics, norm.parameters.eps)
        names = replace(layer.parameters, bias=bias_name(layer.parameters))
        weighted.args = (
            weighted.args[0],
            nodes.store(module, weighted, f"{names.weight}_folded", weight),
            nodes.store(module, weighted, f"{names.bias}_folded", bias),
            *weighted.args[3:],
        )
        for node, layer_id in reversed(by_layer[norm.key]):
            if layer_id.output is not None:
                node.replace_all_uses_with(weighted)
        for node, layer_id in by_layer[layer.key]:
            parameters = names if node is weighted else layer_id.parameters
            set_layer_id(node, LayerId(layer.members + norm.members, layer_id.output, parameters))
    module.graph.eliminate_dead_code()


def _group_activations(module: GraphModule) -> None:
    by_layer = _nodes_by_layer(module)
    layer_graph = read_layer_graph(module)[0]
    for step in layer_graph.steps.values():
        activation = layer_graph.sole_reader(step)
        if activation is None or activation.kind not in ACTIVATIONS or not _takes_activation(step):
            continue
        members = step.members + activation.members
        for node, layer_id in by_layer[step.key]:
            set_layer_id(node, replace(layer_id, members=members, output=None))
        for node, layer_id in by_layer[activation.key]:
            set_layer_id(node, replace(layer_id, members=members))


def _takes_activation(step: Step) -> bool:
    return step.kind in WEIGHTED or (step.kind is Kind.ADD and len(step.inputs) == 2)


def _nodes_by_layer(module: GraphModule) -> dict[Key, list[tuple[Node, LayerId]]]:
    found = defaultdict(list)
    for node in module.graph.nodes:
        if layer_id := layer_id_of(node):
            found[layer_id.key].append((node, layer_id))
    return found


def _node_with_parameters(layer: list[tuple[Node, LayerId]]) -> Node:
    kinds = WEIGHTED | {Kind.BATCH_NORM}
    return next(
        node for node, layer_id in layer if layer_id.parameters and nodes.op_kind(node) in kinds
    )
