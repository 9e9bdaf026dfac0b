"""Finds the quantized tensors that must share channel factors, and the layers that absorb those.

A factor passes unchanged through ReLUs, pools, pads and gates, and must be the same on all sides of
an add. It goes into the weights of the layers at each end of such a stretch. Where there is no such
layer, it needs an extra multiplication.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import torch

from pipeline.quantize.costs import Shapes
from pipeline.quantize.histograms import by_channel
from pipeline.quantize.operators import BY_CHANNEL, GATES, gated_input
from pipeline.quantize.plan import Plan, QuantizedTensor
from pipeline.quantize.simulator.parts import Name, Op, QuantSim


@dataclass(eq=False)
class ChannelGroup:
    tensors: list[QuantizedTensor]
    writers: list[Op] = field(default_factory=list)  # layers whose weights take the factors
    readers: list[Op] = field(default_factory=list)  # and those whose weights undo them
    # For each value, the other readers, for which a multiplication undoes the factors.
    restored: dict[Name, list[Op]] = field(default_factory=lambda: defaultdict(list))

    @classmethod
    def of_one(cls, tensor: QuantizedTensor) -> ChannelGroup:
        """The group of a single tensor that `can_equalize`."""
        return cls([tensor], list(filter(None, [tensor.writer])), list(tensor.consumers))


def channel_groups(sim: QuantSim, plan: Plan, shapes: Shapes) -> Iterator[ChannelGroup]:
    """The groups in a float model whose channels can be scaled."""
    groups = {tensor: [tensor] for tensor in plan.activations}
    written = {tensor.source: tensor for tensor in groups if tensor.source}
    for tensor in plan.activations:
        for op in tensor.consumers:
            if op in written and _passes(sim, op, tensor) and tensor not in groups[written[op]]:
                merged = groups[written[op]] + groups[tensor]
                groups |= dict.fromkeys(merged, merged)
    order = {tensor: position for position, tensor in enumerate(plan.activations)}
    for tensors in {id(own): own for own in groups.values()}.values():
        group = ChannelGroup(sorted(tensors, key=order.__getitem__))
        counts = {_channels(shapes, tensor.name, tensor.axis) for tensor in tensors}
        is_open = len(counts) == 1 == len({t.axis for t in tensors}) and min(counts) > 1
        if is_open and all(_join(sim, plan, shapes, group, tensor) for tensor in group.tensors):
            others = [op for own in group.restored.values() for op in own]
            restores_floats = any(op not in plan.integer for op in others)
            if restores_floats or not all(tensor.by_writer for tensor in tensors):
                is_open = sim.support.scales_floats
            if is_open and (group.readers or restores_floats):
                yield group


def _passes(sim: QuantSim, op: Op, tensor: QuantizedTensor) -> bool:
    return op.type in BY_CHANNEL or gated_input(sim, op) in (tensor.name, *tensor.carriers)


def _channels(shapes: Shapes, name: Name, axis: int | None) -> int:
    shape = shapes.get(name, ())
    return shape[axis] if axis is not None and len(shape) >= -axis else 0


def _join(
    sim: QuantSim, plan: Plan, shapes: Shapes, group: ChannelGroup, tensor: QuantizedTensor
) -> bool:
    """Adds the tensor's writers and readers to the group. False if one of them prevents scaling."""
    if (source := tensor.source) and source.product and sim.has_own_weights(source):
        group.writers.append(source)
    elif source and not any(
        source in t.consumers and _passes(sim, source, t) for t in group.tensors
    ):
        return False
    if source and (conv := plan.fused_adds.get(source)):
        if not (conv.product and sim.has_own_weights(conv)):
            return False
        group.writers.append(conv)
    names = tensor.name, *tensor.carriers
    if tensor.by_writer and not set(names).isdisjoint(sim.outputs.values()):
        return False
    for name, axis in axes_of(sim, shapes, tensor).items():
        if axis is None:
            return False
        readers: Collection[Op] = sim.readers[name] if tensor.by_writer else tensor.consumers
        for op in (op for op in readers if not op.reads_shape_only and op.writes[0] not in names):
            has_weights = op in plan.weights and op.product and sim.has_own_weights(op)
            if has_weights and op.as_product.channel_axis == axis:
                group.readers.append(op)
            elif op not in plan.integer or (op.type in GATES and tensor.by_writer):
                group.restored[name].append(op)
            elif not (_passes(sim, op, tensor) and axis == tensor.axis):
                return False
    return True


def axes_of(sim: QuantSim, shapes: Shapes, tensor: QuantizedTensor) -> dict[Name, int | None]:
    """The channel axis of the tensor and of each carrier. None where that mixes the channels."""
    axes, count = {tensor.name: tensor.axis}, _channels(shapes, tensor.name, tensor.axis)
    for name in tensor.carriers:
        op, shape = sim.writers[name], shapes.get(name, ())
        before, old, new = shapes.get(op.reads[0], ()), axes.get(op.reads[0]), None
        if op.type in BY_CHANNEL and tensor.axis != -1 and shape[:2] == before[:2]:
            new = old
        elif shape[1:] == (count,) and math.prod(before[1:]) == count:  # after a global pool
            new = -1
        is_kept = count and old and new and _keeps_order(sim, op, before, old, new)
        axes[name] = new if is_kept else None
    return axes


def _keeps_order(sim: QuantSim, op: Op, shape: tuple[int, ...], old: int, new: int) -> bool:
    """Whether the op keeps the channels in order. Shapes do not show a flip or a shift, so it is
    run on marked channels."""
    if any(name not in sim.constants for name in op.reads[1:]):  # it reads sizes
        return True
    marks = torch.arange(1.0, shape[old] + 1)
    given = torch.ones(shape) * marks.reshape(-1, *[1] * (-1 - old))
    found = op.call(given, *(sim.constants[name] for name in op.reads[1:]))[0]
    return by_channel(found, new).amax(0).equal(marks)
