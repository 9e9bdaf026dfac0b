"""Decides which operations compute in integers, and which in float with int8 weights.

Integers save time in some kernels and lose it in others, each conversion between the two takes
time, and each quantized tensor adds noise. The best mixture is a minimum cut, found as a linear
program.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np
from scipy import optimize, sparse
from torch import Tensor

from pipeline.quantize.algorithms.equalization import choose_factors
from pipeline.quantize.algorithms.noise import limits_of, weight_noise
from pipeline.quantize.encodings import Encodings
from pipeline.quantize.gradients import Gradients
from pipeline.quantize.operators import useful_range
from pipeline.quantize.plan import Plan, QuantizedTensor, make_plan
from pipeline.quantize.recipe import Activations, Recipe
from pipeline.quantize.simulator.parts import Op, QuantSim
from pipeline.quantize.statistics import Statistics

_UNLIKE_PEAKS = 16  # parts of a concat that lie this far apart are values of different kinds
# A layer keeps float weights if their noise outweighs the bytes saved, up to a share of all
# weights.
_NOISE_FOR_SIZE, _MOST_FLOAT_WEIGHTS = 0.02, 0.04
_RUINOUS_NOISE = 0.03  # above this noise (15 dB), a layer's weights stay float whatever their size
_SAVED_BYTES = 0.75
_UNKNOWN_NOISE = 1.0  # without a gradient, assume that quantizing loses the whole signal


def choose_plan(statistics: Statistics, recipe: Recipe) -> Plan:
    """A recipe's plan, with each `arithmetic: auto` decided. If the recipe needs gradients, this
    makes one pass over the data, which also serves all earlier requests."""
    sim = statistics.sim
    plan = make_plan(sim, recipe)
    options = {op: recipe.for_layer(op.covers).activations for op in plan.integer}
    free = [op for op, own in options.items() if own.chooses_arithmetic]
    if not free and not any(own.needs_gradients for own in options.values()):
        return plan
    gradients = statistics.gradients()
    integer = [op for op in plan.integer if not _joins_unlike_values(sim, gradients, op)]
    plan = make_plan(sim, recipe, integer)
    if free := [op for op in free if op in plan.integer]:
        left_float = set(free) - _cheapest(Encodings(sim, plan), statistics, free, options)
        plan = make_plan(sim, recipe, [op for op in integer if op not in left_float])
        for op in _worth_float_weights(Encodings(sim, plan), gradients, left_float):
            plan.leave_float(op)
    return plan


def _joins_unlike_values(sim: QuantSim, gradients: Gradients, op: Op) -> bool:
    """Whether this is a concat of inputs with very different sizes. It then stays float, so that
    its reader can give each channel its own scale."""
    parts = [(name, gradients.histograms.get(name)) for name in op.reads if op.type == "Concat"]
    peaks = [float(it.peaks(useful_range(sim, n)).max()) for n, it in parts if it and it.channels]
    return bool(peaks) and max(peaks) > _UNLIKE_PEAKS * min(peaks)


def _cheapest(
    encodings: Encodings, statistics: Statistics, free: list[Op], options: Mapping[Op, Activations]
) -> set[Op]:
    """The operations among `free` that are best run in integers."""
    sim, costs, gradients = encodings.sim, statistics.costs, statistics.gradients()
    noises, factors = tensor_noises(encodings, statistics)
    program, sizes = _Program(), {op: it.weight.numel() for op, it in encodings.layers.items()}
    for op in encodings.plan.integer:
        more_noise = 0.0
        if op in encodings.layers and op in factors:
            plain = weight_noise(encodings, gradients, op)
            more_noise = max(weight_noise(encodings, gradients, op, factors[op]) - plain, 0)
        if op in encodings.plan.fused_adds:  # the residual's noise then goes down the skip path too
            more_noise = sum(noise for tensor, noise in noises.items() if op in tensor.consumers)
        price = more_noise / options[op].noise_for_time - costs.saved_by_integers(op)
        if op in sizes and not sim.support.unpacks_weights:  # float layers cost size here too
            price -= _SAVED_BYTES * sizes[op] / sum(sizes.values())
        program.add(op, price, op not in free)
    for add, conv in encodings.plan.fused_adds.items():
        program.require(conv, add)
    for tensor, noise in noises.items():
        writer = tensor.source if tensor.source and sim.writes_integers(tensor.source) else None
        rounded, there, back = ((tensor, role) for role in ("rounded", "there", "back"))
        program.add(rounded, noise / encodings.activations[tensor].options.noise_for_time)
        for conversion in (there, back):
            program.add(conversion, costs.conversion(tensor.name, tensor.axis))
        for op in tensor.consumers:
            program.require(rounded, op)
            program.require(there, op, unless=writer)
        if writer:
            program.require(rounded, writer)
            for it in _readers(sim, tensor):
                program.require(back, writer, unless=it if it in tensor.consumers else None)
    is_chosen = program.solve()
    return {op for op in free if is_chosen[op]}


def tensor_noises(
    encodings: Encodings, statistics: Statistics
) -> tuple[dict[QuantizedTensor, float], dict[Op, Tensor]]:
    """Each tensor's noise with its best channel factors, including what those cost in time, and the
    factors for each reader."""
    gradients, noises, factors = statistics.gradients(), {}, dict[Op, Tensor]()
    for tensor, own in encodings.activations.items():
        limits = limits_of(encodings.sim, tensor.name, own.qparams)
        seen = gradients.histograms[tensor.name]
        noise = seen.noise(limits, (None, None)) / gradients.signal
        noises[tensor] = noise if seen.is_reached else _UNKNOWN_NOISE
    for group, choice in choose_factors(encodings, statistics):
        noises |= choice.noises
        factors |= dict.fromkeys(group.readers, choice.factors)
    return noises, factors


def _readers(sim: QuantSim, tensor: QuantizedTensor) -> Iterator[Op | None]:
    """The ops that read the tensor. None stands for the model's output."""
    names = tensor.name, *tensor.carriers
    yield from (None for name in names if name in sim.outputs.values())
    for op in (op for name in names for op in sim.readers[name]):
        if not op.reads_shape_only and op.writes[0] not in names:
            yield op


def _worth_float_weights(encodings: Encodings, gradients: Gradients, ops: set[Op]) -> Iterator[Op]:
    sizes = {op: layer.weight.numel() for op, layer in encodings.layers.items()}
    total, room = sum(sizes.values()), _MOST_FLOAT_WEIGHTS
    noises = {op: weight_noise(encodings, gradients, op) for op in sizes if op in ops}
    for op in sorted(noises, key=lambda op: noises[op] / sizes[op], reverse=True):
        share = sizes[op] / total
        if _NOISE_FOR_SIZE * share < noises[op] and share <= room:
            room -= share
            yield op
        elif noises[op] > _RUINOUS_NOISE and (layer := encodings.layers[op]).options.bits == 8:
            rounded = layer.qparams.fit(layer.weight).fake_quantize(layer.weight)
            if not rounded.allclose(layer.weight, atol=0):  # exact weights add no noise
                yield op


class _Program:
    """An integer program of yes-or-no choices, each with a price for yes."""

    def __init__(self) -> None:
        self._places: dict[object, int] = {}
        self._prices: list[float] = []
        self._least: list[bool] = []
        self._terms: list[tuple[int, int, int]] = []  # a rule's number, a choice's, and its sign
        self._rules = 0

    def add(self, choice: object, price: float, is_forced: bool = False) -> None:
        self._places[choice] = len(self._prices)
        self._prices.append(price)
        self._least.append(is_forced)

    def require(self, choice: object, when: object, unless: object = None) -> None:
        signs = [(choice, 1), (when, -1), *([(unless, 1)] if unless else [])]
        self._terms += [(self._rules, self._places[each], sign) for each, sign in signs]
        self._rules += 1

    def solve(self) -> dict[object, bool]:
        rows, columns, signs = zip(*self._terms, strict=True)
        rules = sparse.csr_array((signs, (rows, columns)), (self._rules, len(self._prices)))
        found = optimize.milp(
            np.clip(np.nan_to_num(self._prices, nan=1), -1, 2) * 1e6,  # scaled for the solver
            constraints=optimize.LinearConstraint(rules, lb=0),
            integrality=np.ones(len(self._prices)),
            bounds=optimize.Bounds(np.array(self._least, float), 1),
        )
        return dict(zip(self._places, found.x > 0.5, strict=True))
