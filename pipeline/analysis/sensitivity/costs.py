"""The work in a simulator's operations, for one sample."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pipeline.data.batch import Batch
from pipeline.quantize.simulator.parts import Name, Op, QuantSim
from pipeline.quantize.simulator.runs import Run


@torch.no_grad()
def value_sizes(sim: QuantSim, batch: Batch) -> dict[Name, float]:
    sizes, samples = {}, sim.fixed_batch_size or 1

    def watch(name: Name, value: Any) -> Any:
        sizes[name] = value.numel() / samples if isinstance(value, Tensor) else 0.0
        return value

    Run(sim, batch.resized(1), watch=watch)
    return sizes


def macs(sim: QuantSim, op: Op, sizes: Mapping[Name, float]) -> float:
    """The multiply-accumulates of a conv or a linear, and 0 for any other."""
    if not op.operands or not isinstance(weight := sim.constants.get(sim.weight_of(op)), Tensor):
        return 0.0
    axis = 1 if op.operands.output_axis is None else op.operands.output_axis
    return sizes[op.writes[0]] * weight.numel() / weight.shape[axis]
