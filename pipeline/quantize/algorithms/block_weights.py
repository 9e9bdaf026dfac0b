"""Quantizes the blockwise weights, and predicts the error that each causes at the output.

Three quarters of the samples give the moments. The others decide whether the recipe's methods beat
plain rounding in a layer, and give its predicted error.
"""

from __future__ import annotations

import tempfile
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from pipeline.profiling.memory.heap import keeping_freed_blocks, return_freed_blocks
from pipeline.quantize.algorithms.block_rounding import Moments, round_matrix
from pipeline.quantize.blocks import Blocks, matrix_of
from pipeline.quantize.encodings import Encodings
from pipeline.quantize.plan import BlockLayer
from pipeline.quantize.simulator.parts import Name, Op, QuantSim
from pipeline.quantize.statistics import Statistics
from pipeline.quantize.sweep import Block, Signal, Sweep


@dataclass
class Rounding:
    """One quantized tensor. `error` is the task's error with only this tensor quantized."""

    blocks: Blocks
    error: float = 0.0
    plain_error: float = 0.0  # with min-max scales and the nearest levels


def round_blocks(encodings: Encodings, statistics: Statistics) -> None:
    wanted = [it for it in encodings.plan.blocks if it not in encodings.blocks]
    found = roundings(statistics, wanted)
    encodings.blocks |= {layer: it.blocks for layer, it in zip(wanted, found, strict=True)}


@torch.no_grad()
def roundings(statistics: Statistics, layers: Sequence[BlockLayer]) -> list[Rounding]:
    """Each layer's result. One sweep computes all that are not cached. A tensor may be listed with
    several schemes."""
    known: dict[BlockLayer, Rounding] = statistics.block_roundings
    if not known.keys() >= set(layers):
        known |= _Survey(statistics, layers).run()
    return [known[layer] for layer in layers]


class _Survey:
    def __init__(self, statistics: Statistics, layers: Sequence[BlockLayer]) -> None:
        self._statistics, self._sim = statistics, statistics.sim
        self._layers: dict[Op, list[BlockLayer]] = defaultdict(list)
        for layer in dict.fromkeys(layers):
            for op in layer.ops:
                self._layers[op].append(layer)
        self._found: dict[BlockLayer, Rounding] = {}
        # Kept on disk, since the levels in both precisions are a third of the float model's size.
        sizes = {it: matrix_of(self._sim, it.ops[0]).numel() * it.scheme.bits // 8 for it in layers}
        with tempfile.TemporaryFile() as file:
            room = torch.from_numpy(np.memmap(file, np.uint8, "w+", shape=sum(sizes.values())))
        self._places = dict(zip(sizes, room.split(list(sizes.values())), strict=True))

    @keeping_freed_blocks()
    def run(self) -> dict[BlockLayer, Rounding]:
        statistics, (*fitted, held) = self._statistics, map(list, self._statistics.parts)
        batches = [batch for part in fitted for batch in part]
        fit, batches = range(len(batches)), batches + held
        judge = range(len(fit), len(batches)) or fit
        given = self._sim, self._layers, batches, statistics.task, statistics.shapes
        sweep = Sweep(*given, "rounding weights")
        for block in sweep:
            self._visit(block, fit, judge)
            return_freed_blocks()
        total = sum(sweep.totals[number] for number in judge) or 1.0
        statistics.underivable |= sweep.underivable
        for it in self._found.values():
            it.error, it.plain_error = it.error / total, it.plain_error / total
        return self._found

    def _visit(self, block: Block, fit: range, judge: range) -> None:
        """Quantizes one block's layers. A shared tensor is fitted to its last reader, and its error
        is summed over all of them."""
        new = {it: op for op in block.layers for it in self._layers[op] if it not in self._found}
        linears = [op for op in dict.fromkeys(new.values()) if op.product]
        moments = _moments(self._sim, linears, map(block.signals, fit if linears else ()))
        rivals: dict[BlockLayer, list[Rounding]] = {}
        for layer, op in new.items():
            matrix, schemes = matrix_of(self._sim, op), (layer.scheme.plain, layer.scheme)
            made = (round_matrix(matrix, it, moments.get(op)) for it in dict.fromkeys(schemes))
            rivals[layer] = list(map(Rounding, made))
        for signals in map(block.signals, judge):
            for op, signal in signals.items():
                tried = [
                    it for own in self._layers[op] for it in rivals.get(own) or [self._found[own]]
                ]
                errors = _errors(matrix_of(self._sim, op), [it.blocks for it in tried], signal)
                for it, error in zip(tried, errors, strict=True):
                    it.error, it.plain_error = it.error + error, it.plain_error + error
        for layer, (plain, *others) in rivals.items():
            best = min([*others, plain], key=lambda it: it.error)
            levels = self._places.pop(layer).copy_(best.blocks.levels.flatten())
            blocks = replace(best.blocks, levels=levels.view(best.blocks.levels.shape))
            self._found[layer] = Rounding(blocks, best.error, plain.error)


def _moments(
    sim: QuantSim, linears: Sequence[Op], signals: Iterable[Mapping[Op, Signal]]
) -> dict[Op, Moments]:
    """The moments of each layer's input. Each token is weighted by its gradient, since early tokens
    affect all that follow."""
    groups: dict[Name, list[Op]] = defaultdict(list)
    for op in linears:
        groups[sim.input_of(op)].append(op)
    widths = {name: matrix_of(sim, ops[0]).shape[1] for name, ops in groups.items()}
    sums = {name: torch.zeros(width, width) for name, width in widths.items()}
    energies = {op: torch.zeros(len(matrix_of(sim, op))) for op in linears}
    rows = dict.fromkeys(groups, 0)
    for own in signals:
        for name, ops in groups.items():
            sizes = torch.stack([own[op].gradients.norm(dim=1) for op in ops]).norm(dim=0)
            inputs = own[ops[0]].inputs * (sizes.sqrt()[:, None] if sizes.any() else 1)
            sums[name].addmm_(inputs.nan_to_num_(0, 0, 0).T, inputs)
            rows[name] += len(inputs)
            for op in ops:
                energies[op] += own[op].gradients.norm(dim=0).square().nan_to_num_(0, 0, 0)
        del own  # free them before the next batch
    found: dict[Op, Moments] = {}
    for name, ops in groups.items():
        readers = [(matrix_of(sim, op), energies[op]) for op in ops]
        found |= dict.fromkeys(ops, Moments(sums[name], rows[name], readers))
    return found


def _errors(matrix: Tensor, tried: Sequence[Blocks], signal: Signal) -> list[float]:
    found = [0.0] * len(tried)
    if signal.inputs.is_floating_point():
        at_inputs, errors = signal.gradients @ matrix, (b.input_error(signal.inputs) for b in tried)
        found = [float(it.mul_(at_inputs).square_().nansum()) for it in errors]
    for rows, gradients in signal.at_weights(len(matrix)):
        exact = matrix[rows].contiguous()
        for at, it in enumerate(tried):
            found[at] += float(it.matrix(rows).sub_(exact).mul_(gradients).sum(1).square().nansum())
    return found
