"""Lists an ONNX graph's quantizers, and where the input of each can be read."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import onnx_ir as ir
from torch import Tensor

from pipeline.models.layer_graph import Kind, Tap, input_member
from pipeline.models.onnx import nodes, ops
from pipeline.models.onnx.layer_graph import TapPoint
from pipeline.models.onnx.quant_params import level_type, operand_qparams, qparams_of
from pipeline.models.onnx.units import after_quantizers, before_quantizers
from pipeline.models.onnx.weights import OnnxWeight
from pipeline.models.quant_params import Quantizer, QuantParams

_RELU6_TOP = 6.0


@dataclass(frozen=True)
class Probe:
    """The tensor that goes into a quantizer."""

    point: TapPoint
    # The bounds of a ReLU or Clip that the quantizer's range replaces. Clipping to them is
    # intended.
    low: float | None = None
    high: float | None = None

    def meant_for_rounding(self, tensor: Tensor) -> Tensor:
        return tensor if self.low is None else tensor.clamp(self.low, self.high)


def activation_quantizers(graph: ir.Graph) -> tuple[list[Quantizer], dict[str, Probe]]:
    quantizers: list[Quantizer] = []
    probes: dict[str, Probe] = {}
    taps = {v: Tap(*input_member(n).key, "") for n, v in enumerate(nodes.real_inputs(graph))}
    for node, _ in nodes.data_nodes(graph, with_subgraphs=True):
        key = nodes.layer_id_of(node).key
        taps |= {value: Tap(*key, path) for path, value in nodes.layer_outputs(node).items()}
        name, result = str(node.outputs[0].name), ops.rounded_result(node)
        source = node.outputs[0] if result else node.inputs[0]
        qparams = operand_qparams(result) if result else None
        qparams = qparams_of(node) if node.op_type == ops.QUANTIZE else qparams
        is_dynamic = node.op_type.startswith("DynamicQuantize")
        if source is None or not (result or is_dynamic or node.op_type == ops.QUANTIZE):
            continue
        dtype = "uint8" if is_dynamic else level_type(result or ops.Operand(node.outputs[0]))
        known = qparams or QuantParams.of(dtype, dynamic=True)
        known = replace(known, rounds_in_kernel=True) if result else known
        origin = before_quantizers(source)
        quantizers += _placed(known.placed(name, "", "outputs", tap=taps.get(origin)), node, origin)
        if qparams is not None and node.graph is graph:  # a subgraph's tensors cannot be tapped
            point = TapPoint(str(source.name), qparams if result else None)
            probes[name] = Probe(point, *meant_bounds(origin, qparams))
    return quantizers, probes


def weight_quantizers(weights: Mapping[str, OnnxWeight]) -> Iterator[Quantizer]:
    for name, weight in weights.items():
        if weight.qparams is not None:
            qparams = replace(weight.qparams, calibrated=True)
            yield qparams.placed(name, weight.layer or name, "weights", weight=name)


def _placed(quantizer: Quantizer, node: ir.Node, origin: ir.Value) -> list[Quantizer]:
    """Assigns a quantizer to the layer before it if all readers use it, or else to each reader."""
    writer = origin.producer()
    layer_id = writer and nodes.layer_id_of(writer)
    has_row = layer_id and (
        layer_id.members[-1].is_module or layer_id.members[-1].kind is not Kind.MOVE
    )
    is_for_all = quantizer.rounds_in_kernel or len(nodes.readers(origin)) == 1
    if layer_id and has_row and is_for_all and not quantizer.dynamic:
        return [replace(quantizer, layer=layer_id.key.layer, call=layer_id.key.call)]
    forms = after_quantizers(node.outputs[0]) if ops.is_quantizer(node) else ()
    readers = [n for value in forms for n in nodes.readers(value) if not ops.is_quantizer(n)]
    keys = dict.fromkeys(nodes.layer_id_of(reader).key for reader in readers or [node])
    return [replace(quantizer, part="inputs", layer=key.layer, call=key.call) for key in keys]


def meant_bounds(origin: ir.Value, qparams: QuantParams) -> tuple[float | None, float | None]:
    """The bounds of a ReLU or ReLU6 that a tool dropped, leaving its work to the quantizer's
    range."""
    writer = origin.producer()
    if writer is None or not qparams.is_integer or qparams.axis is not None:
        return None, None
    if writer.op_type in ("Mul", "MatMul") and not nodes.layer_outputs(writer):
        return None, None  # it equalises the channels, or the bias is still to be added
    (low, high), (least, most) = qparams.span, qparams.limits
    last = nodes.layer_id_of(writer).members[-1].kind
    if low != 0 and last not in (Kind.RELU, Kind.RELU6):
        return None, None
    ends_at_six = abs(high - _RELU6_TOP) < (high - low) / (most - least)
    return 0.0, _RELU6_TOP if last is Kind.RELU6 or ends_at_six else None
