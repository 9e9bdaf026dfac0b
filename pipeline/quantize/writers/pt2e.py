"""Writes encodings into a `torch.export` graph, as the quantize and dequantize ops of PT2E.

The float weights are kept. GPTQ and bias correction become offsets in front of the quantizer.
"""

from __future__ import annotations

import copy
import operator
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from pipeline.core.errors import InputError
from pipeline.models.graph import nodes
from pipeline.models.graph.quantizers import quantizer_ops
from pipeline.models.quant_params import QuantParams
from pipeline.models.rescaling import Rescaling
from pipeline.quantize.encodings import Encodings, LayerEncoding
from pipeline.quantize.simulator.parts import Name, Op
from pipeline.quantize.writers.edits import write

_TYPES = "uint8", "int8", "uint16", "int16", "int32"
_EPSILON = torch.finfo(torch.float32).eps


def to_pt2e(encodings: Encodings) -> tuple[GraphModule, list[Rescaling]]:
    """A fake-quantized copy of the simulator's graph, and what equalisation did to it."""
    writer = _Writer(encodings)
    rescalings = write(encodings, writer)
    return nodes.tidy(writer.module), rescalings


class _Writer:
    def __init__(self, encodings: Encodings) -> None:
        source = encodings.sim.source
        self.module: GraphModule = copy.deepcopy(source)
        self._graph = self.module.graph
        self._nodes: dict[Any, Node] = dict(zip(source.graph.nodes, self._graph.nodes, strict=True))
        stored = self._graph.find_nodes(op="get_attr")
        self._uses = Counter(node.target for node in stored for _ in node.users)
        self._scales = 0
        self._read: dict[tuple[Node, Node], Node] = {}  # what a reader now gets instead

    def write_layer(self, op: Op, layer: LayerEncoding) -> None:
        node = self._nodes[op.writes[0]]
        reads, at = node.all_input_nodes, op.operands
        weight = reads[at.weight if at else op.table or 0]
        bias = None if at is None or at.bias is None else reads[at.bias]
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

    def round(self, name: Name, qparams: QuantParams, readers: Sequence[Op] | None) -> None:
        node = self._nodes[name]
        if readers is None:
            users, place = list(node.users), node.next
        else:
            users, place = [self._nodes[op.writes[0]] for op in readers], None
        rounded = self._round(self._read.get((node, users[0]), node), qparams, users, place)
        self._read.update(zip(((node, user) for user in users), rounded, strict=True))

    def multiply(
        self, name: Name, factors: Tensor, readers: Sequence[Op], qparams: QuantParams | None
    ) -> None:
        node, users = self._nodes[name], [self._nodes[op.writes[0]] for op in readers]
        first = min(users)
        stored = nodes.store(
            self.module, first, f"equalization_{first.name}", factors, trains=False
        )
        with self._graph.inserting_before(first):
            given = self._read.get((node, first), node), stored
            product = self._graph.call_function(torch.ops.aten.mul.Tensor, given)
        product.meta["val"] = node.meta["val"]  # the layer graph follows only nodes that have one
        if qparams:
            self._round(stored, qparams, [product])
        for user in users:
            user.replace_input_with(self._read.get((node, user), node), product)
            self._read[node, user] = product

    def _replace(self, layer: Node, old: Node, value: Tensor) -> Node:
        """Gives a layer a new weight or bias. A tensor that only this layer reads keeps its
        name."""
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
    ) -> list[Node]:
        """Each reader gets a dequantize of its own, which back ends fuse with it."""
        place = place or min(readers)
        quantize, dequantize = quantizer_ops(per_channel=qparams.axis is not None)
        given: list[Any]
        limits = qparams.low, qparams.high
        if qparams.dynamic:
            quantize, dequantize = (op.overloadpacket.tensor for op in (quantize, dequantize))
            choose = torch.ops.quantized_decomposed.choose_qparams.tensor
            with self._graph.inserting_before(place):
                both = self._graph.call_function(choose, (value, *limits, _EPSILON, torch.uint8))
                given = [self._graph.call_function(operator.getitem, (both, n)) for n in (0, 1)]
        else:
            given = self._fixed_parameters(qparams, place)
        given += [*limits, getattr(torch, qparams.dtype)]
        with self._graph.inserting_before(place):
            levels = self._graph.call_function(quantize, (value, *given))
            found = [self._graph.call_function(dequantize, (levels, *given)) for _ in readers]
        for reader, rounded in zip(readers, found, strict=True):
            reader.replace_input_with(value, rounded)
        return found

    def _fixed_parameters(self, qparams: QuantParams, place: Node) -> list[Any]:
        if qparams.scale is None or qparams.block_size or qparams.dtype not in _TYPES:
            raise InputError(
                f"an algorithm asks for {qparams.dtype} per {qparams.granularity}. A PT2E graph "
                f"needs fixed scales per tensor or channel, and one of {', '.join(_TYPES)}."
            )
        zero_point = qparams.zero_point
        if zero_point is None:
            zero_point = torch.zeros_like(qparams.scale, dtype=torch.int32)
        if qparams.axis is None:
            return [float(qparams.scale.max()), int(zero_point.max())]
        stored = [
            nodes.store(self.module, place, f"{name}_{self._scales}", part, trains=False)
            for name, part in {"_scale": qparams.scale, "_zero_point": zero_point}.items()
        ]
        self._scales += 1
        return [*stored, qparams.axis]
