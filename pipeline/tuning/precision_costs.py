"""What each precision level of each layer would save in error, and roughly cost in time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace

import torch

from pipeline.analysis.sensitivity.costs import macs, value_sizes
from pipeline.quantize.plan import Plan, rounds_its_output
from pipeline.quantize.recipe import Recipe
from pipeline.tuning.forecast import Forecast, equalized_inputs
from pipeline.tuning.mixed_precision import LEVELS, Level, MixedPrecision, Precision, Rounding

# Extra time for each multiply-accumulate, in those of an int8 kernel. They only put the choices
# in order: every speed that is reported, or held against a goal, is measured.
_ON_A_CPU: dict[Level, float] = {"uint8": 0.4, "float": 1.0, "16 bits": 3.0}
_WITH_VNNI: dict[Level, float] = {"uint8": 1.5, "float": 1.6, "16 bits": 4.0}  # only int8 gains
_ON_AN_INTEGER_TARGET: dict[Level, float] = {"uint8": 0.4, "16 bits": 1.0}
_PER_CONVERTED_VALUE = 25.0


def mixed_precision(forecast: Forecast, recipe: Recipe, integers_only: bool) -> MixedPrecision:
    sim, plan = forecast.sim, forecast.calibrator.plan(recipe)
    sizes = value_sizes(sim, forecast.calibrator.data.first())
    work: dict[str, float] = defaultdict(float)
    values: dict[str, float] = defaultdict(float)  # that a layer reads and writes
    for op in plan.weights:
        work[op.covers[0]] += macs(sim, op, sizes)
    weighted = set(work)
    for tensor in plan.activations:
        for op in filter(None, (forecast.writer_of(tensor), *tensor.consumers)):
            values[op.covers[0]] += sizes[tensor.name]
    rates = _ON_AN_INTEGER_TARGET if integers_only else _WITH_VNNI if _has_vnni() else _ON_A_CPU
    costs = {
        Precision(name, level): rate * work[name]
        + (level != "uint8") * _PER_CONVERTED_VALUE * count
        for name, count in values.items()
        for level, rate in rates.items()
    }
    parts = list(_parts(forecast, plan))
    plans: dict[Hashable, Plan] = {}
    for number, (now, finer, *_) in enumerate(parts):
        plans |= {number: now} | ({} if finer == now else {(number, "finer"): finer})
    noise = forecast.noises(plans)
    roundings = [
        Rounding(noise[n], noise.get((n, "finer"), noise[n]), frozenset(holders), frozenset(finer))
        for n, (_, _, holders, finer) in enumerate(parts)
    ]
    return MixedPrecision(roundings, costs, weighted)


def _parts(forecast: Forecast, plan: Plan) -> Iterator[tuple[Plan, Plan, set[str], set[Precision]]]:
    """Each rounding as it is and at a finer level, with its holders and its refiners."""
    for op, given in equalized_inputs(plan).items():
        name, now = op.covers[0], plan.weights[op]
        finer = now.model_copy(update=LEVELS["uint8"]["weights"])
        plans = (Plan(given.activations, {op: own}) for own in (now, finer))
        yield next(plans), next(plans), {name}, {Precision(name, "uint8")}
    for tensor, own in plan.activations.items():
        wide = own.model_copy(update=LEVELS["16 bits"]["activations"])
        readers = {op.covers[0] for op in tensor.consumers}
        if writer := forecast.writer_of(tensor):
            layers = readers | {writer.covers[0]}
            pieces = {tensor: layers if rounds_its_output(writer.members[0].kind) else readers}
        else:  # it is rounded for each reader, until that one is float
            layers = readers
            pieces = {replace(tensor, consumers=(op,)): {op.covers[0]} for op in tensor.consumers}
        refiners = {Precision(name, "16 bits") for name in layers}
        for piece, holders in pieces.items():
            yield Plan({piece: own}), Plan({piece: wide}), holders, refiners


def _has_vnni() -> bool:
    flags: Mapping[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    return bool(flags.get("avx512_vnni") or flags.get("avx_vnni"))
