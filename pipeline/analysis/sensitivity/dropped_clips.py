"""Finds the ReLUs and clips that another tool dropped from a file and left to its quantizers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from pipeline.analysis.sensitivity.measuring import Meter
from pipeline.core.errors import InputError
from pipeline.data.batch import Batch
from pipeline.metrics.error_sums import ErrorSums, shaped_like
from pipeline.models.base import Model
from pipeline.quantize.simulator.parts import ActivationSwitch, Name, Op, QuantSim
from pipeline.quantize.simulator.runs import Run

Outputs = Mapping[str, Tensor]
Bounds = tuple[float | None, float | None]

SAME_MODEL_NOISE = 1e-7
_FLOAT_NOISE = 1e-6  # an output below this is only float noise
_CLEARLY_NEARER, _FAR_WORSE, _SLIGHT_NOISE, _ENOUGH_VALUES = 0.1, 4.0, 1e-3, 8


def gap_between(expected: Outputs, found: Outputs, paths: Sequence[str]) -> float | None:
    """The sum of the outputs' relative noises. None if no output can be compared."""
    sums = {path: ErrorSums() for path in paths if path in expected}
    for path, own in sums.items():
        if (output := shaped_like(found[path], expected[path])).shape == expected[path].shape:
            own.add(expected[path], output)
    live = [p for p in sums if (expected[p].double().abs() > _FLOAT_NOISE).any()] or sums
    return sum(sums[p].noise for p in live) if any(own.count for own in sums.values()) else None


@torch.no_grad()
def restore_clips(
    meter: Meter, names: tuple[str, str], reference: Model, model: Model, weights_moved: bool
) -> float:
    """Puts dropped ReLUs and clips back into the simulator, and returns the largest remaining noise
    against the reference. It checks every batch, since the first may have nothing to clip."""
    sim, largest = meter.sim, 0.0

    def gap_to(expected: Outputs, found: Outputs) -> float:
        return gap_between(expected, found, meter.paths) or 0.0

    for batch in meter.data.tracked("looking for dropped activations"):
        expected = reference.run(batch)
        _keep_negative_outputs(sim, expected)
        gap = gap_to(expected, Run(sim, batch).outputs)
        if gap > max(SAME_MODEL_NOISE, _FAR_WORSE * largest) and not weights_moved:
            gap = _restore(sim, batch, partial(gap_to, expected))
            values = sum(expected[path].numel() for path in meter.axes if path in expected)
            as_quantized = gap_to(expected, model.run(batch))
            if values >= _ENOUGH_VALUES and gap > max(_FAR_WORSE * as_quantized, _SLIGHT_NOISE):
                raise InputError(
                    f"{names[1]} is further from {names[0]} with its quantizers off than on. They "
                    "must replace operators that were removed from the file, so they cannot be "
                    "switched off one by one. Use featuremap_similarity to see each layer's own "
                    "error."
                )
        largest = max(largest, gap)
    return largest


def _restore(sim: QuantSim, batch: Batch, gap_of: Callable[[Outputs], float]) -> float:
    """Finds the dropped clips, which the file does not record. Every quantizer starts out clipping
    at its ends. Each in turn then keeps only the bounds that bring the outputs closest to the
    reference's."""
    ends = {switch: own for switch in sim.activations if (own := _ends(switch))}
    chosen: dict[Name, Op] = {s.name: cutting(s, own) for s, own in ends.items()}
    run = Run(sim, batch, chosen, keep=sim.writers)
    for switch, (low, high) in ends.items():
        value = run.values[switch.source]
        if not value.numel() or low <= value.min() <= value.max() <= high:
            chosen[switch.name] = switch.off
            continue
        bounds: list[Bounds] = [(None, None), (low, None), (None, high), (low, high)]
        options = [switch.off, *(cutting(switch, each) for each in bounds)]
        gaps = [gap_of(run.outputs_with({switch.name: op})) for op in options]
        chosen[switch.name] = options[gaps.index(min(gaps))]
        run = Run(sim, batch, chosen, keep=sim.writers)
    before, after = (gap_of(Run(sim, batch, own).outputs) for own in ({}, chosen))
    if not after < _CLEARLY_NEARER * before:
        return before
    for switch in ends:
        switch.off.call = chosen[switch.name].call
    return after


def _keep_negative_outputs(sim: QuantSim, expected: Outputs) -> None:
    """Restores no ReLU at an output that is negative in the reference. There, a range that starts
    at 0 really clips."""
    switches = {switch.name: switch for switch in sim.activations}
    for path, name in sim.outputs.items():
        if path not in expected or not (expected[path] < 0).any():
            continue
        while (op := sim.writers.get(name)) and (name in switches or op.keeps_scale):
            if name in switches and (ends := _ends(switches[name])) and ends[0] == 0:
                op.call = cutting(switches[name], (None, None)).call
            name = op.reads[0]


def _ends(switch: ActivationSwitch) -> tuple[float, float] | None:
    if switch.qparams is None or switch.qparams.scale is None:
        return None
    low, high = (_roundest(end, float(switch.qparams.scale)) for end in switch.qparams.span)
    return low, high


def _roundest(value: float, step: float) -> float:
    """The roundest number within half a step. A range is shifted so that zero is exact, so its end
    only comes near a bound such as 1."""
    rounded = (round(value, digits) for digits in range(3))
    return next((each for each in rounded if abs(each - value) <= 0.51 * step), value)


def cutting(switch: ActivationSwitch, bounds: Bounds) -> Op:
    def call(x: Tensor, *_: object) -> list[Tensor]:
        return [x.view_as(x) if bounds == (None, None) else x.clamp(*bounds)]

    return Op(switch.off.reads, switch.off.writes, call)
