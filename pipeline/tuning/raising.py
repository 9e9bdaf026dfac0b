"""Builds the ladder for a model: what each raise would save, and roughly what it would cost."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from pipeline.analysis.sensitivity import variants
from pipeline.models.layer_graph import Key, Kind
from pipeline.quantize.recipe import Recipe
from pipeline.quantize.simulator.parts import Changes, Name, switched_on
from pipeline.quantize.simulator.runs import Run
from pipeline.tuning.forecast import Forecast
from pipeline.tuning.ladder import OPTIONS, Ladder, Level, Raise, Source

# Extra time for each multiply-accumulate, in those of an int8 kernel. They only put the
# raises in order: every speed that is reported, or held against a goal, is measured.
_ON_A_CPU: dict[Level, float] = {"uint8": 0.4, "float": 1.0, "16 bits": 3.0}
_WITH_VNNI: dict[Level, float] = {"uint8": 1.5, "float": 1.6, "16 bits": 4.0}  # only int8 gains
_ON_AN_INTEGER_TARGET: dict[Level, float] = {"uint8": 0.4, "16 bits": 1.0}
_PER_CONVERTED_VALUE = 25.0


def make_ladder(forecast: Forecast, recipe: Recipe, integers_only: bool) -> Ladder:
    layers = forecast.subject.layers
    names: dict[Key | None, str] = {key: layer.covers[0] for key, layer in layers.items()}
    wanted = _variants(forecast, recipe)
    noise = forecast.noises(wanted)
    sources = []
    for key, layer in layers.items():
        if layer.weights:
            name, finer = names[key], noise.get((layer, "uint8"))
            refiners = frozenset() if finer is None else frozenset({Raise(name, "uint8")})
            sources.append(Source(noise[layer], finer or 0, frozenset({name}), refiners))
    for tensor in forecast.tensors:
        readers = {names[key] for key in tensor.readers if key in names}
        owners = {names[switch.members[-1].key] for switch in tensor.switches}
        refiners = frozenset(Raise(name, "16 bits") for name in readers | owners)
        for switch in tensor.switches:
            holders = {names[switch.members[-1].key]}
            if switch.by_writer:  # a linear's output is only rounded for its readers
                holders = readers if switch.members[0].kind is Kind.LINEAR else holders | readers
            finer = noise.get((switch, "16 bits"), noise[switch])
            sources.append(Source(noise[switch], finer, frozenset(holders), refiners))
    macs, values = _sizes(forecast, names)
    rates = _ON_AN_INTEGER_TARGET if integers_only else _WITH_VNNI if _has_vnni() else _ON_A_CPU
    costs = {
        Raise(name, level): rate * macs[name]
        + (level != "uint8") * _PER_CONVERTED_VALUE * values[name]
        for name in dict.fromkeys(names.values())
        for level, rate in rates.items()
    }
    return Ladder(sources, costs, {names[key] for key, layer in layers.items() if layer.weights})


def _has_vnni() -> bool:
    flags: Mapping[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    return bool(flags.get("avx512_vnni") or flags.get("avx_vnni"))


def _variants(forecast: Forecast, recipe: Recipe) -> dict[Hashable, Changes]:
    found: dict[Hashable, Changes] = {}
    layers = [layer for layer in forecast.subject.layers.values() if layer.weights]
    now = {layer: recipe.for_layer(layer.covers).weights for layer in layers}
    inputs = forecast.layer_inputs(any(own.rounding != "nearest" for own in now.values()))
    for layer in layers:
        found[layer] = switched_on(layer.weights)
        finer = now[layer].model_copy(update=OPTIONS["uint8"]["weights"])
        products = [op for op in forecast.products if op.key == layer.key]
        if products and finer.model_dump() != now[layer].model_dump():
            parts = (variants.with_weights(forecast.sim, op, finer, inputs[op]) for op in products)
            found[layer, "uint8"] = {name: item for part in parts for name, item in part.items()}
    for tensor in forecast.tensors:
        wide = variants.with_16_bits(tensor)
        for switch in tensor.switches:
            found[switch] = switched_on([switch])
            if switch.name in wide:
                found[switch, "16 bits"] = {switch.name: wide[switch.name]}
    return found


@torch.no_grad()
def _sizes(forecast: Forecast, names: dict[Key | None, str]) -> tuple[Counter[str], Counter[str]]:
    """For one batch, each layer's multiply-accumulates, and the values that it reads and writes."""
    sim, counts = forecast.sim, {}

    def watch(name: Name, value: Any) -> Any:
        counts[name] = value.numel() if isinstance(value, Tensor) else 0
        return value

    Run(sim, forecast.subject.data.first(), watch=watch)
    macs: Counter[str] = Counter()
    values: Counter[str] = Counter()
    for switch in (switch for switch in sim.weights if switch.on.ndim > 1):
        op = switch.reader
        outputs = switch.on.shape[op.product.output_axis if op.product else 1]
        macs[names[op.key]] += counts[op.writes[0]] * switch.on.numel() // outputs
    for tensor in forecast.tensors:
        keys = {*tensor.readers, tensor.switches[0].members[-1].key}
        for key in keys & names.keys():
            values[names[key]] += counts[tensor.switches[0].name]
    return macs, values
