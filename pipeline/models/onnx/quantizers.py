"""Lists an ONNX graph's quantizers, and where to see what each of them gets."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import onnx_ir as ir
from torch import Tensor

from pipeline.models.flow import Kind, Tap, input_member
from pipeline.models.onnx import nodes, ops
from pipeline.models.onnx.flow import TapPoint
from pipeline.models.onnx.grids import Grid, grid_of, operand_grid
from pipeline.models.onnx.units import after_quantizers, before_quantizers
from pipeline.models.onnx.weights import OnnxWeight
from pipeline.models.quantizers import Quantizer

_RELU6_TOP = 6.0


@dataclass(frozen=True)
class Probe:
    """The tensor that a quantizer rounds."""

    point: TapPoint
    # Bounds that are meant to cut: those of a ReLU or Clip that the quantizer's range stands for.
    low: float | None = None
    high: float | None = None

    def meant_for_rounding(self, tensor: Tensor) -> Tensor:
        return tensor if self.low is None else tensor.clamp(self.low, self.high)


def activation_quantizers(graph: ir.Graph) -> tuple[list[Quantizer], dict[str, Probe]]:
    quantizers: list[Quantizer] = []
    probes: dict[str, Probe] = {}
    taps = {v: Tap(*input_member(n).key, "") for n, v in enumerate(nodes.real_inputs(graph))}
    for node, _ in nodes.data_nodes(graph, with_subgraphs=True):
        key = nodes.stamp_of(node).key
        taps |= {value: Tap(*key, path) for path, value in nodes.layer_outputs(node).items()}
        name, result = str(node.outputs[0].name), ops.rounded_result(node)
        source = node.outputs[0] if result else node.inputs[0]
        grid = operand_grid(result) if result else None
        grid = grid_of(node) if node.op_type == ops.QUANTIZE else grid
        is_dynamic = node.op_type.startswith("DynamicQuantize")
        if source is None or not (result or is_dynamic or node.op_type == ops.QUANTIZE):
            continue
        quantizer = replace(_described(name, grid), rounds_in_kernel=bool(result))
        origin = before_quantizers(source)
        quantizers += _placed(replace(quantizer, tap=taps.get(origin)), node, origin)
        if grid is not None and node.graph is graph:  # a subgraph's tensors cannot be tapped
            point = TapPoint(str(source.name), grid if result else None)
            probes[name] = Probe(point, *meant_bounds(origin, grid))
    return quantizers, probes


def weight_quantizers(weights: Mapping[str, OnnxWeight]) -> Iterator[Quantizer]:
    for name, weight in weights.items():
        grid, scale = weight.grid, weight.scale
        if grid is None or scale is None:
            continue
        own = replace(_described(name, grid), part="weights", weight=name, calibrated=True)
        varying = [axis for axis, length in enumerate(scale.shape) if length > 1]
        axis = varying[0] if len(varying) == 1 else None
        yield replace(own, layer=weight.layer or name, axis=axis)


def _described(name: str, grid: Grid | None) -> Quantizer:
    if grid is None:
        return Quantizer(name, "", "outputs", "uint8", 0, 255, dynamic=True)
    return grid.described().placed(name, "", "outputs")


def _placed(quantizer: Quantizer, node: ir.Node, origin: ir.Value) -> list[Quantizer]:
    """It is its writer's if every reader gets the rounded tensor, and else each reader's."""
    writer = origin.producer()
    stamp = writer and nodes.stamp_of(writer)
    has_row = stamp and (stamp.members[-1].is_module or stamp.members[-1].kind is not Kind.MOVE)
    is_for_all = quantizer.rounds_in_kernel or len(nodes.readers(origin)) == 1
    if stamp and has_row and is_for_all and not quantizer.dynamic:
        return [replace(quantizer, layer=stamp.key.layer, call=stamp.key.call)]
    forms = after_quantizers(node.outputs[0]) if ops.is_quantizer(node) else ()
    readers = [n for value in forms for n in nodes.readers(value) if not ops.is_quantizer(n)]
    keys = dict.fromkeys(nodes.stamp_of(reader).key for reader in readers or [node])
    return [replace(quantizer, part="inputs", layer=key.layer, call=key.call) for key in keys]


def meant_bounds(origin: ir.Value, grid: Grid) -> tuple[float | None, float | None]:
    """Quantization tools drop a ReLU or a ReLU6 and leave its work to the quantizer's range."""
    writer = origin.producer()
    if writer is None or grid.limits is None or grid.scale.size > 1:
        return None, None
    if writer.op_type in ("Mul", "MatMul") and not nodes.layer_outputs(writer):
        return None, None  # it equalises the channels, or the bias is still to be added
    zero_point, scale = float(grid.zero_point.item()), float(grid.scale.item())
    last = nodes.stamp_of(writer).members[-1].kind
    if zero_point != grid.limits[0] and last not in (Kind.RELU, Kind.RELU6):
        return None, None
    ends_at_six = abs((grid.limits[1] - zero_point) * scale - _RELU6_TOP) < scale
    return 0.0, _RELU6_TOP if last is Kind.RELU6 or ends_at_six else None
