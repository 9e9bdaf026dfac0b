"""Reads the layer graph of an ONNX file, and finds tensors that can be read without side
effects."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import onnx_ir as ir

from pipeline.models.layer_graph import LayerGraph, LayerGraphBuilder, Output, Tap
from pipeline.models.onnx import nodes, ops
from pipeline.models.onnx.kv_cache import MASK, cache_names
from pipeline.models.onnx.quant_params import qparams_of, qparams_of_integers
from pipeline.models.quant_params import QuantParams


@dataclass(frozen=True)
class TapPoint:
    """A layer's output. With `qparams`, it is the integer tensor that the kernel really writes.

    Tapping the float tensor between a Conv and its QuantizeLinear would stop onnxruntime from
    fusing them, and we would measure other kernels than the ones that run.
    """

    name: str
    qparams: QuantParams | None
    copies: tuple[TapPoint, ...] = ()  # some tools give each reader a quantizer of its own
    part: nodes.Part | None = None  # set if the layer is only a part of the last axis


def read_layer_graph(
    graph: ir.Graph, output_paths: Sequence[str]
) -> tuple[LayerGraph, dict[Tap, TapPoint]]:
    builder = LayerGraphBuilder()
    points: dict[Tap, TapPoint] = {}
    # A language model's cache and mask belong to no layer, nor does anything computed only from
    # them.
    cache = cache_names(graph)
    idle = {value for value in graph.inputs if cache and value.name in (*cache, MASK)}
    idle |= {it for it in graph.outputs if it.name in cache.values() and not it.uses()}
    parts: dict[ir.Value, list[nodes.Part]] = defaultdict(list)
    for position, value in enumerate(nodes.real_inputs(graph)):
        if value not in idle:
            point = _tap_point(value)
            points[builder.add_input(position, value, _output(value, point))] = point
    for node, given in nodes.data_nodes(graph):
        if not (reads := [value for value in given if value not in idle]):
            idle.update(node.outputs)
            continue
        if ops.is_quantizer(node):
            builder.pass_through(reads[0], node.outputs[0])
            continue
        for layer_id, part in nodes.parts_of(node):
            pieces: list[Any] = [[(v, it) for it in parts[v] if part in (None, it)] for v in reads]
            pieces = [own or [value] for own, value in zip(pieces, reads, strict=True)]
            writes = {value: (value, part) if part else value for value in node.outputs}
            step = builder.add(
                layer_id.members, chain(*pieces), writes.values(), layer_id.parameters
            )
            if step is None:
                continue
            parts[node.outputs[0]] += [part] if part else []
            step.source = step.source or layer_id.source
            for path, value in nodes.layer_outputs(node).items():
                if value not in idle:
                    point = replace(_tap_point(value), part=part)
                    tap = builder.add_output(step, path, writes[value], _output(value, point))
                    points[tap] = point
    outputs = dict(zip(output_paths, nodes.real_outputs(graph), strict=True))
    scales = {path: _output_scale(value) for path, value in outputs.items()}
    return builder.finish(outputs, scales), points


def _tap_point(value: ir.Value) -> TapPoint:
    users = nodes.readers(value)
    is_rounded = bool(users) and _round_alike(users) and not value.is_graph_output()
    stored = [user.outputs[0] for user in users] if is_rounded else [value]
    points = (TapPoint(str(each.name), qparams_of_integers(each)) for each in stored)
    first, *rest = sorted(points, key=lambda point: -(_scalar_scale(point.qparams) or 0))
    return replace(first, copies=tuple(rest)) if first.qparams else TapPoint(str(value.name), None)


def _round_alike(users: Sequence[ir.Node]) -> bool:
    """Whether all users are quantizers that are equal, or whose ranges all start at zero (a
    ReLU)."""
    if any(user.op_type != ops.QUANTIZE for user in users):
        return False
    if len(users) == 1:
        return True
    first, *rest = every = [qparams_of(user) for user in users]
    are_equal = all(first and other and first.is_same(other) for other in rest)
    return are_equal or all(qparams and qparams.span[0] == 0 for qparams in every)


def _output(value: ir.Value, point: TapPoint) -> Output:
    return Output(None if value.shape is None else len(value.shape), _scalar_scale(point.qparams))


def _output_scale(value: ir.Value) -> float | None:
    node = value.producer()
    return _scalar_scale(qparams_of(node)) if node and node.op_type == ops.DEQUANTIZE else None


def _scalar_scale(qparams: QuantParams | None) -> float | None:
    has_one_step = qparams and qparams.is_integer and qparams.axis is None
    return abs(float(qparams.scale)) if has_one_step and qparams and qparams.scale else None
