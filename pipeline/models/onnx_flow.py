"""Reads the flow of an ONNX graph, and finds the tensors that can be tapped without harm."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from pipeline.models import onnx_graph as nodes
from pipeline.models.flow import Flow, FlowBuilder, Output, Tap


@dataclass(frozen=True)
class TapPoint:
    """A layer's output. With a grid, it is the integer tensor that the kernel really writes.

    Tapping the float tensor between a Conv and its QuantizeLinear would stop onnxruntime from
    fusing them, and we would measure other kernels than the ones that run.
    """

    name: str
    grid: nodes.Grid | None
    is_tensor_of_floats: bool


def read_flow(graph: ir.Graph, output_paths: Sequence[str]) -> tuple[Flow, dict[Tap, TapPoint]]:
    builder = FlowBuilder()
    points: dict[Tap, TapPoint] = {}
    for position, value in enumerate(nodes.real_inputs(graph)):
        point = _tap_point(value)
        tap = builder.add_input(position, value, _output(value, point))
        if point.grid:
            points[tap] = point
    for node, reads in nodes.data_nodes(graph):
        if nodes.is_quantizer(node):
            builder.pass_through(reads[0], node.outputs[0])
            continue
        stamp = nodes.stamp_of(node)
        step = builder.add(stamp.members, reads, node.outputs, stamp.parameters)
        for path, value in nodes.layer_outputs(node).items() if step else ():
            points[Tap(*stamp.key, path)] = point = _tap_point(value)
            step.outputs[path] = _output(value, point)  # type: ignore[union-attr]
    outputs = dict(zip(output_paths, graph.outputs, strict=True))
    scales = {path: _output_scale(value) for path, value in outputs.items()}
    return builder.finish(outputs, scales), points


def _tap_point(value: ir.Value) -> TapPoint:
    users = nodes.readers(value)
    if len(users) == 1 and users[0].op_type == nodes.QUANTIZE and not value.is_graph_output():
        integers = users[0].outputs[0]
        # The readers' own parameters, since they decide what the integers mean from here on.
        grids = [nodes.grid_of(n) for n in nodes.readers(integers) if n.op_type == nodes.DEQUANTIZE]
        if grids and grids[0]:
            return TapPoint(str(integers.name), grids[0], True)
    return TapPoint(str(value.name), None, bool(value.dtype and value.dtype.is_floating_point()))


def _output(value: ir.Value, point: TapPoint) -> Output:
    return Output(None if value.shape is None else len(value.shape), _scalar_scale(point.grid))


def _output_scale(value: ir.Value) -> float | None:
    node = value.producer()
    return _scalar_scale(nodes.grid_of(node)) if node and node.op_type == nodes.DEQUANTIZE else None


def _scalar_scale(grid: nodes.Grid | None) -> float | None:
    return float(grid.scale.item()) if grid and grid.scale.size == 1 else None
