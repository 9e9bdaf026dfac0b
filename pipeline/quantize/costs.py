"""The time that each operation takes in float and in integers, from the runtime's table."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch

from pipeline.data.batch import Batch
from pipeline.quantize.operators import GATES, gated_input
from pipeline.quantize.simulator.parts import Name, Op, QuantSim
from pipeline.quantize.simulator.runs import Run
from pipeline.runtimes.support import Cost

Shapes = Mapping[Name, tuple[int, ...]]  # for one sample, or one batch where its size is fixed


_FOR_EACH_WEIGHT = Cost(8, 2)  # reading a weight, which matters when there are few positions
_ANY_OTHER = 15.0


@torch.no_grad()
def shapes_of(sim: QuantSim, batch: Batch) -> Shapes:
    found = {}

    def watch(name: Name, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            found[name] = tuple(value.shape)
        return value

    Run(sim, batch, watch=watch)
    return found


def macs_for_each_value(sim: QuantSim, op: Op) -> float:
    """The multiply-accumulates for each output value of a conv or a linear. 0 for other ops."""
    if not op.operands or (weight := sim.constants.get(sim.weight_of(op))) is None:
        return 0.0
    axis = 1 if op.operands.output_axis is None else op.operands.output_axis
    return float(weight.numel() / weight.shape[axis])


class Costs:
    """Estimated times, each as a share of the float model's time."""

    def __init__(self, sim: QuantSim, shapes: Shapes) -> None:
        self._sim, self._shapes = sim, shapes
        self._costs = {op: self._cost(op) for op in sim.ops}
        self._total = sum(cost.in_float for cost in self._costs.values()) or 1.0

    def saved_by_integers(self, op: Op) -> float:
        return (self._costs[op].in_float - self._costs[op].in_integers) / self._total

    def for_each_value(self, name: Name, cost: float) -> float:
        return cost * self._size(name) / self._total

    def conversion(self, name: Name, axis: int | None) -> float:
        """The time to quantize or dequantize a tensor whose channels are on that axis."""
        own = self._sim.support
        return self.for_each_value(name, own.conversion + own.new_layout * (axis not in (None, -1)))

    def _size(self, name: Name) -> int:
        return math.prod(self._shapes.get(name, (0,)))

    def _cost(self, op: Op) -> Cost:
        if op.keeps_scale or op.reads_shape_only or not op.writes or not op.is_float32:
            return Cost(0, 0)
        values, weights = self._size(op.reads[0] if op.type == "AveragePool" else op.writes[0]), 0
        if op.operands:
            weight = self._sim.constants[self._sim.weight_of(op)]
            weights, depth = weight.numel(), macs_for_each_value(self._sim, op)
            kind = _kind_of(op, weight.shape[1])
            is_gated = any(it.type in GATES for it in self._sim.readers[op.writes[0]])
            if is_gated and f"{kind}, gated" in self._sim.support.products:
                kind += ", gated"
        elif op.type == "MatMul":
            kind, depth = "two tensors", self._shapes.get(op.reads[0], (1,))[-1]
        else:
            other = Cost(*[_ANY_OTHER * (op.type != "Relu")] * 2)
            cost = self._sim.support.by_value.get(op.type, other)
            source = gated_input(self._sim, op)
            is_hardswish = source and any(
                it.type == "HardSigmoid" for it in self._sim.readers[source]
            )
            return Cost(0 if is_hardswish else cost.in_float * values, cost.in_integers * values)
        parts = zip(*self._sim.support.products[kind], _FOR_EACH_WEIGHT, strict=True)
        return Cost(*((mac * depth + own) * values + each * weights for mac, own, each in parts))


def _kind_of(op: Op, channels: int) -> str:
    if op.product is None:
        return "transposed"
    if op.product.kernel and channels == 1 < op.product.groups:
        return "depthwise"
    return "few channels" if op.product.kernel and channels < 4 else "dense"
