"""Changes to a circuit that round a tensor or a weight as other options of a recipe would."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pipeline.analysis.ranges.fit import overflowed_channels
from pipeline.data.batch import Data
from pipeline.models.base import along
from pipeline.models.layer_graph import Key, Kind
from pipeline.models.rescaling import Slot, spread
from pipeline.models.torch_ao.quantizers import observer_qparams
from pipeline.quantize.equalization import channel_factors
from pipeline.quantize.layer_inputs import LayerInput
from pipeline.quantize.observers import PercentileObserver
from pipeline.quantize.quantizer import activation_observer, weight_qparams
from pipeline.quantize.recipe import Activations, Recipe, Weights
from pipeline.quantize.simulator.parts import (
    ActivationSwitch,
    Name,
    Op,
    QuantSim,
    WeightSwitch,
    rounder,
)
from pipeline.quantize.simulator.products import Product
from pipeline.quantize.simulator.runs import show
from pipeline.quantize.weight_rounding import mean_error, round_weight

_STEPS_16_PER_8 = 257
_BIAS_STEPS = 2**30  # half of int32, which leaves the rest to the sum of products


@dataclass(frozen=True, eq=False)
class Rounded:
    """A tensor with a quantizer: one switch, or one for each layer that reads it."""

    switches: tuple[ActivationSwitch, ...]
    consumers: tuple[Op, ...]
    readers: frozenset[Key | None]  # but for a layer that rounds it again after padding it
    can_equalize: bool

    @property
    def products(self) -> list[Op]:
        return [op for op in self.consumers if op.product]

    @property
    def bits(self) -> int:
        qparams = self.switches[0].qparams
        return 16 if qparams and qparams.dtype.endswith("16") else 8

    def touches(self, keys: Collection[Key]) -> bool:
        """Whether one of these layers reads or writes it."""
        owners = (switch.members[-1].key for switch in self.switches)
        return any(key in keys for key in (*owners, *self.readers))

    def is_equalized_by(self, recipe: Recipe) -> bool:
        covers = ([member.layer for member in op.members] for op in self.products)
        return any(recipe.for_layer(own).activations.equalize for own in covers)


def rounded_tensors(sim: QuantSim) -> list[Rounded]:
    by_source: dict[Name, list[ActivationSwitch]] = defaultdict(list)
    for switch in sim.activations:
        by_source[switch.source].append(switch)
    shared = {op.members[0].layer for op in sim.products if op.members and op.members[0].call}
    inner = {(s.source, s.members[-1].key) for s in sim.activations if not s.by_writer}
    found = []
    for switches in by_source.values():
        consumers = tuple(op for switch in switches for op in sim.consumers(switch.name))
        can_equalize = _can_equalize(sim, switches, consumers, shared)
        readers = frozenset(op.key for op in consumers if (op.writes[0], op.key) not in inner)
        found.append(Rounded(tuple(switches), consumers, readers, can_equalize))
    return found


def _can_equalize(
    sim: QuantSim, switches: Sequence[ActivationSwitch], readers: Sequence[Op], shared: set[str]
) -> bool:
    """What `quantize.equalization` asks of a graph, as far as a circuit shows it."""
    axes = {op.product and op.product.channel_axis for op in readers}
    if len(axes) != 1 or None in axes or any(switch.qparams is None for switch in switches):
        return False
    if any(not op.members or op.members[0].layer in shared for op in readers):
        return False
    first = switches[0]
    if not all(_only_pools_follow(sim, switch.name) for switch in switches):
        return False
    if not first.by_writer:
        return True
    writers = [op for op in sim.products if op.key == first.members[-1].key]
    passes_factors = (
        first.members[-1].kind is not Kind.RELU6 and first.members[0].layer not in shared
    )
    is_output = first.name in sim.outputs.values()
    return (
        passes_factors and not is_output and {product_of(op).channel_axis for op in writers} == axes
    )


def _only_pools_follow(sim: QuantSim, name: Name) -> bool:
    moves = [op for op in sim.readers[name] if op.keeps_grid]
    return all(op.is_max_pool and _only_pools_follow(sim, op.writes[0]) for op in moves)


def product_of(op: Op) -> Product:
    assert op.product is not None
    return op.product


def float_weight(sim: QuantSim, op: Op) -> Tensor:
    return sim.constants[op.reads[product_of(op).weight]]


def factors_for(
    sim: QuantSim, tensor: Rounded, inputs: dict[Op, LayerInput], strength: float
) -> Tensor:
    peaks = torch.stack([inputs[op].peaks for op in tensor.products]).amax(0)
    readers = [(product_of(op), float_weight(sim, op)) for op in tensor.products]
    return channel_factors(peaks, readers, strength)


def with_weights(
    sim: QuantSim,
    op: Op,
    options: Weights,
    given: LayerInput,
    factors: Tensor | None = None,
    output_factors: Tensor | None = None,
) -> dict[Name, Tensor | Op]:
    """The factors are those of equalisation. They are taken out again after rounding."""
    product, weight = product_of(op), float_weight(sim, op)
    gain: Any = 1.0
    if factors is not None:
        gain = spread(1 / factors, Slot("", 1 - product.output_axis, product.groups), weight)
    if output_factors is not None:
        gain = gain * spread(output_factors, Slot("", product.output_axis), weight)
    scaled = weight * gain
    qparams = weight_qparams(scaled, options, product.output_axis)
    rounded, error = round_weight(scaled, qparams, options, given, factors)
    changes = _unrounded_biases(sim, op)
    changes[op.reads[product.weight]] = rounded / gain
    if options.bias_correction:
        changes |= _shifted(op, error if output_factors is None else error / output_factors)
    return changes


def with_float_bias(sim: QuantSim, op: Op, given: LayerInput | None) -> dict[Name, Tensor | Op]:
    """With the layer's input `given`, the bias still corrects the weights as they are rounded."""
    changes, product = _unrounded_biases(sim, op), product_of(op)
    if changes and given:
        name = op.reads[product.weight]
        rounded = next(switch.on for switch in sim.weights if switch.name == name)
        changes |= _shifted(op, mean_error(product.matrix(rounded - sim.constants[name]), given))
    return changes


def _unrounded_biases(sim: QuantSim, op: Op) -> dict[Name, Tensor | Op]:
    biases = (s for s in sim.weights if s.reader.key == op.key and s.on.ndim == 1)
    return {s.name: sim.constants[s.name] for s in biases if s.reader is op or not s.reader.product}


def _shifted(op: Op, error: Tensor) -> dict[Name, Tensor | Op]:
    product = product_of(op)
    if not product.has_bias:
        return {}
    shift = _along_channels(error, product)
    return {op.writes[0]: replace(op, call=lambda *values: [op.call(*values)[0] - shift])}


def overflows(sim: QuantSim, switch: WeightSwitch) -> list[int]:
    """The channels in which a bias does not fit in int32."""
    qparams, bias = switch.qparams, sim.constants[switch.name]
    if qparams is None or qparams.dtype != "int32" or qparams.scale is None:
        return []
    return (
        overflowed_channels(bias, qparams.scale)
        if qparams.scale.numel() in (1, bias.numel())
        else []
    )


def with_room_for_bias(
    sim: QuantSim, bias: WeightSwitch, layer: Sequence[WeightSwitch]
) -> dict[Name, Tensor | Op]:
    """A bias's scale is its input's times its weights', so the two are widened together."""
    assert bias.qparams is not None and bias.qparams.scale is not None
    steps = sim.constants[bias.name].flatten().abs() / bias.qparams.scale.flatten()
    factors = (steps / _BIAS_STEPS).clamp_min(1)
    factors = factors if bias.qparams.scale.numel() > 1 else factors.amax(0, keepdim=True)
    changes: dict[Name, Tensor | Op] = {}
    for switch in layer:
        qparams, exact = switch.qparams, sim.constants[switch.name]
        if qparams is None or qparams.scale is None or qparams.scale.numel() != len(factors):
            continue
        if switch is bias or exact.ndim > 1:
            product = switch.reader.product if exact.ndim > 1 else None
            axis = product.output_axis if product else qparams.axis or 0
            scale = along(qparams.scale.flatten() * factors, exact, axis)
            changes[switch.name] = (exact / scale).round() * scale
    return changes


def with_16_bits(tensor: Rounded) -> dict[Name, Tensor | Op]:
    """The same range in finer steps."""
    changes: dict[Name, Tensor | Op] = {}
    for switch in tensor.switches:
        own: Any = switch.qparams
        if own is not None and own.high - own.low < 2**8:
            finer = {n: getattr(own, n) * _STEPS_16_PER_8 for n in ("low", "high")}
            point, scale = own.zero_point.long() * _STEPS_16_PER_8, own.scale / _STEPS_16_PER_8
            changes[switch.name] = switch.using(
                rounder(replace(own, scale=scale, zero_point=point, **finer))
            )
    return changes


class Recalibration:
    """A tensor's quantizer under other options, once `observe` has shown it the data."""

    def __init__(
        self, tensor: Rounded, options: Activations, factors: Tensor | None = None
    ) -> None:
        self.tensor = tensor
        self.observer = activation_observer(options)
        self._factors = None
        if factors is not None:
            self._factors = _along_channels(factors, product_of(tensor.products[0]))

    def add(self, value: Tensor) -> None:
        self.observer(value if self._factors is None else value * self._factors)

    def changes(self) -> dict[Name, Tensor | Op]:
        qparams, factors = observer_qparams(self.observer), self._factors
        if qparams is None or qparams.scale is None:
            return {}
        plain = rounder(qparams)
        rounding = plain if factors is None else lambda x: plain(x * factors).div_(factors)
        return {switch.name: switch.using(rounding) for switch in self.tensor.switches}


def observe(sim: QuantSim, data: Data, recalibrations: Sequence[Recalibration]) -> None:
    def add(items: Sequence[Recalibration], value: Tensor) -> None:
        for item in items:
            item.add(value)

    def run(wanted: Sequence[Recalibration]) -> None:
        by_name = defaultdict(list)
        for item in wanted:
            by_name[item.tensor.switches[0].name].append(item)
        for batch in data.tracked("trying ranges") if wanted else ():
            show(sim, batch, {name: partial(add, items) for name, items in by_name.items()})

    run(recalibrations)
    twice = [item for item in recalibrations if isinstance(item.observer, PercentileObserver)]
    for item in twice:
        item.observer.start_second_pass()
    run(twice)


def _along_channels(values: Tensor, product: Product) -> Tensor:
    return values.reshape(-1, *[1] * len(product.kernel))
