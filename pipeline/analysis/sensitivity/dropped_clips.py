"""Finds the ReLUs and clips that another tool dropped from a file and left to its quantizers."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from pipeline.analysis.ranges.fit import static
from pipeline.data.batch import Batch
from pipeline.quantize.simulator.parts import ActivationSwitch, Name, Op, QuantSim
from pipeline.quantize.simulator.runs import Run

Bounds = tuple[float | None, float | None]
Gap = Callable[[Mapping[str, Tensor]], float]  # from the outputs to the reference's

_CLEARLY_NEARER = 0.1


@torch.no_grad()
def restore_clips(sim: QuantSim, batch: Batch, gap_of: Gap) -> None:
    """The file does not say which there were. So every quantizer starts out cutting at its ends,
    as in the file, and then each in turn cuts only what brings the outputs to the reference's."""
    ends = {switch: own for switch in sim.activations if (own := _ends(switch))}
    chosen: dict[Name, Op] = {s.name: _cutting(s, own) for s, own in ends.items()}
    run = Run(sim, batch, chosen, keep=sim.writers)
    for switch, (low, high) in ends.items():
        value = run.values[switch.source]
        if not value.numel() or low <= value.min() <= value.max() <= high:
            chosen[switch.name] = switch.off
            continue
        bounds: list[Bounds] = [(None, None), (low, None), (None, high), (low, high)]
        options = [switch.off, *(_cutting(switch, each) for each in bounds)]
        gaps = [gap_of(run.outputs_with({switch.name: op})) for op in options]
        chosen[switch.name] = options[gaps.index(min(gaps))]
        run = Run(sim, batch, chosen, keep=sim.writers)
    before, after = (gap_of(Run(sim, batch, own).outputs) for own in ({}, chosen))
    for switch in ends if after < _CLEARLY_NEARER * before else ():
        switch.off.call = chosen[switch.name].call


def keep_negative_outputs(sim: QuantSim, expected: Mapping[str, Tensor]) -> None:
    """No ReLU was dropped from an output that goes below 0 in the reference. A range that starts
    at 0 clips it."""
    switches = {switch.name: switch for switch in sim.activations}
    for path, name in sim.outputs.items():
        if path not in expected or not (expected[path] < 0).any():
            continue
        while (op := sim.writers.get(name)) and (name in switches or op.keeps_grid):
            if name in switches and (ends := _ends(switches[name])) and ends[0] == 0:
                op.call = _cutting(switches[name], (None, None)).call
            name = op.reads[0]


def _ends(switch: ActivationSwitch) -> tuple[float, float] | None:
    if (qparams := static(switch.qparams)) is None:
        return None
    low, high = (_roundest(end, float(qparams.scale)) for end in qparams.span)
    return low, high


def _roundest(value: float, step: float) -> float:
    """A grid is shifted to hold zero, so its end only comes near a bound such as 1."""
    rounded = (round(value, digits) for digits in range(3))
    return next((each for each in rounded if abs(each - value) <= 0.51 * step), value)


def _cutting(switch: ActivationSwitch, bounds: Bounds) -> Op:
    def call(x: Tensor, *_: object) -> list[Tensor]:
        return [x.view_as(x) if bounds == (None, None) else x.clamp(*bounds)]

    return Op(switch.off.reads, switch.off.writes, call)
