"""Writes encodings into a `torch.export` graph, as the quantize and dequantize ops of PT2E.

The float weights stay at hand: a correction is an offset on the way to the quantizer.
"""

from __future__ import annotations

import copy
from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from pipeline.core.errors import InputError
from pipeline.models.graph import nodes
from pipeline.models.graph.quantizers import quantizer_ops
from pipeline.models.quant_params import QuantParams
from pipeline.models.rescaling import Rescaling, Slot, pack
from pipeline.quantize.encodings import ActivationEncoding, Encodings, LayerEncoding
from pipeline.quantize.plan import QuantizedTensor
from pipeline.quantize.simulator.parts import Op, QuantSim

_TYPES = "uint8", "int8", "uint16", "int16", "int32"


def to_pt2e(encodings: Encodings) -> tuple[GraphModule, list[Rescaling]]:
    """A fake-quantized copy of the simulator's graph, and what equalisation did to it."""
    writer, activations = _Writer(encodings), encodings.activations.items()
    rescalings = [
        _rescaling(encodings.sim, t, own.factors)
        for t, own in activations
        if own.factors is not None
    ]
    for op, layer in encodings.layers.items():
        writer.write_layer(op, layer)
    for tensor, own in activations:
        writer.write_activation(tensor, own)
    return nodes.tidy(writer.module), rescalings


def _rescaling(sim: QuantSim, tensor: QuantizedTensor, factors: Tensor) -> Rescaling:
    divided = [
        Slot(_names(op)[0], 1 - op.as_product.output_axis, op.as_product.groups)
        for op in tensor.consumers
    ]
    layers, multiplied = [], []
    if tensor.writer:
        layers = [sim.writers[name].key for name in (tensor.name, *tensor.carriers)]
        axes = tensor.writer.as_product.output_axis, 0
        multiplied = list(map(Slot, _names(tensor.writer), axes))
    keys = tuple(dict.fromkeys(filter(None, layers)))
    packed = pack(factors.flatten())
    return Rescaling(packed, tensor.channel_axis, keys, tuple(multiplied), tuple(divided))


def _names(op: Op) -> list[str]:
    return list(filter(None, op.operands.names if op.operands else ()))


class _Writer:
    def __init__(self, encodings: Encodings) -> None:
        source = encodings.sim.source
        self.module: GraphModule = copy.deepcopy(source)
        self._graph = self.module.graph
        self._nodes: dict[Any, Node] = dict(zip(source.graph.nodes, self._graph.nodes, strict=True))
        stored = self._graph.find_nodes(op="get_attr")
        self._uses = Counter(node.target for node in stored for _ in node.users)
        self._scales = 0

    def write_layer(self, op: Op, layer: LayerEncoding) -> None:
        node = self._nodes[op.writes[0]]
        assert op.operands is not None
        reads, at = node.all_input_nodes, op.operands
        weight, bias = reads[at.weight], None if at.bias is None else reads[at.bias]
        if layer.input_factors is not None or layer.output_factors is not None:
            weight = self._replace(node, weight, layer.weight)
        if bias and layer.bias is not None and layer.output_factors is not None:
            bias = self._replace(node, bias, layer.bias)
        if layer.rounded is not None:
            weight = self._add_offset(node, weight, layer.rounded - layer.weight)
        self._round(weight, layer.qparams, [node])
        if bias and layer.bias_shift is not None:
            bias = self._add_offset(node, bias, layer.bias_shift)
        if bias and layer.bias_qparams:
            self._round(bias, layer.bias_qparams, [node])

    def write_activation(self, tensor: QuantizedTensor, own: ActivationEncoding) -> None:
        node = self._nodes[tensor.name]
        readers = [self._nodes[op.writes[0]] for op in tensor.consumers]
        if tensor.by_writer:
            for each in (node, *map(self._nodes.__getitem__, tensor.carriers)):
                self._round(each, own.qparams, list(each.users), each.next)
            return
        if own.factors is not None:
            name = f"equalization_{readers[0].name}"
            factors = nodes.store(self.module, readers[0], name, own.factors, trains=False)
            example = node.meta["val"]  # the layer graph follows only nodes that have one
            node = self._combine(torch.ops.aten.mul.Tensor, node, factors, readers)
            node.meta["val"] = example
        self._round(node, own.qparams, readers)

    def _replace(self, layer: Node, old: Node, value: Tensor) -> Node:
        """A tensor that only this layer reads keeps its name."""
        value = value.contiguous()
        if self._uses[old.target] == 1:
            owner, _, name = str(old.target).rpartition(".")
            setattr(self.module.get_submodule(owner), name, torch.nn.Parameter(value))
            return old
        new = nodes.store(self.module, layer, f"{old.target}_equalized", value)
        layer.replace_input_with(old, new)
        return new

    def _add_offset(self, layer: Node, operand: Node, offset: Tensor) -> Node:
        name = f"{nodes.OFFSET_PREFIX}{layer.name}_{operand.name}"
        stored = nodes.store(self.module, layer, name, offset.contiguous(), trains=False)
        return self._combine(torch.ops.aten.add.Tensor, operand, stored, [layer])

    def _combine(self, function: Any, value: Node, stored: Node, readers: list[Node]) -> Node:
        with self._graph.inserting_before(readers[0]):
            result = self._graph.call_function(function, (value, stored))
        for reader in readers:
            reader.replace_input_with(value, result)
        return result

    def _round(
        self, value: Node, qparams: QuantParams, readers: list[Node], place: Node | None = None
    ) -> None:
        """Each reader gets a dequantize of its own, which back ends fuse with it."""
        place = place or readers[0]
        if qparams.scale is None or qparams.block_size or qparams.dtype not in _TYPES:
            raise InputError(
                f"an algorithm asks for {qparams.dtype} per {qparams.granularity}. A PT2E graph "
                f"needs fixed scales per tensor or channel, and one of {', '.join(_TYPES)}."
            )
        zero_point = qparams.zero_point
        if zero_point is None:
            zero_point = torch.zeros_like(qparams.scale, dtype=torch.int32)
        given: tuple[Any, ...] = (float(qparams.scale.max()), int(zero_point.max()))
        if qparams.axis is not None:
            parts = {"_scale": qparams.scale, "_zero_point": zero_point}
            stored = [
                nodes.store(self.module, place, f"{name}_{self._scales}", part, trains=False)
                for name, part in parts.items()
            ]
            given, self._scales = (*stored, qparams.axis), self._scales + 1
        given += (qparams.low, qparams.high, getattr(torch, qparams.dtype))
        quantize, dequantize = quantizer_ops(per_channel=qparams.axis is not None)
        with self._graph.inserting_before(place):
            levels = self._graph.call_function(quantize, (value, *given))
            for reader in readers:
                rounded = self._graph.call_function(dequantize, (levels, *given))
                reader.replace_input_with(value, rounded)
