"""Scales a tensor's channels, and the weights around it the other way. The result is the same,
but no channel sets the quantizer's range for all."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from pipeline.models.quant_params import QuantParams
from pipeline.quantize.algorithms.channel_groups import ChannelGroup, axes_of, channel_groups
from pipeline.quantize.algorithms.noise import limits_of, weight_noise
from pipeline.quantize.encodings import ActivationEncoding, Encodings, Equalization, Restoration
from pipeline.quantize.operators import GATES
from pipeline.quantize.plan import QuantizedTensor
from pipeline.quantize.simulator.parts import Product
from pipeline.quantize.statistics import Range, Statistics

# A channel that was quiet in calibration may not stay so, and must not be scaled up without end.
_QUIETEST_CHANNEL = 1 / 8
_LIGHTEST_WEIGHTS = 1 / 1024
# The settings that `auto` tries: the strength, and the largest factor.
_SETTINGS = ((0.5, 8), (1.0, 3), (0.75, 16), (1.0, 63))
_LEAST_GAIN = 0.1
_SAY_BY_NOISE = 0.35  # weights tensors by noise: a quiet one can afford uneven channels


class Choice(NamedTuple):
    factors: Tensor
    halves: tuple[Tensor, Tensor]  # the same, from each half of the samples alone
    noises: dict[QuantizedTensor, float]  # with a share of what the multiplications cost


def equalize(encodings: Encodings, statistics: Statistics) -> Iterator[None]:
    sim = encodings.sim
    ranges = {
        tensor: statistics.request(tensor.name, Range, tensor.axis)
        for tensor, own in encodings.activations.items()
        if own.options.strength
    }
    yield
    for group, choice in list(choose_factors(encodings, statistics)):
        _apply(encodings, statistics, group, choice.factors)
        for tensor in group.tensors:
            encodings.activations[tensor].halves = choice.halves
    for tensor, seen in (item for item in ranges.items() if item[1].count):
        # The model's own weights, so that a layer's factors do not depend on its neighbours'.
        readers = [(op.as_product, sim.constants[sim.weight_of(op)]) for op in tensor.consumers]
        strength = encodings.activations[tensor].options.strength
        factors = _channel_factors(seen.high.maximum(-seen.low), readers, strength)
        _apply(encodings, statistics, ChannelGroup.of_one(tensor), factors)


def choose_factors(
    encodings: Encodings, statistics: Statistics
) -> Iterator[tuple[ChannelGroup, Choice]]:
    """The factors for `equalize: auto`, for the groups where factors fitted to one half of the
    samples help on the other half."""
    wanted = {t for t, own in encodings.activations.items() if own.options.equalize == "auto"}
    if not wanted:
        return
    gradients, sim = statistics.gradients(), encodings.sim
    for group in channel_groups(sim, encodings.plan, statistics.shapes):
        seen = {tensor: gradients.histograms[tensor.name] for tensor in group.tensors}
        if not all(t in wanted and own.channels and own.axis == t.axis for t, own in seen.items()):
            continue
        if not any(own.has_both_halves for own in seen.values()):  # no half to check them on
            continue
        limits = {t: limits_of(sim, t.name, encodings.activations[t].qparams) for t in seen}
        multiplied = [*group.restored, *(t.name for t in seen if not t.by_writer)]
        price = min(encodings.activations[t].options.noise_for_time for t in seen) * sum(
            statistics.costs.for_each_value(name, sim.support.channel_factor) for name in multiplied
        )
        before = {t: own.noise(limits[t], (None, None)) for t, own in seen.items()}
        if (plain := sum(before.values()) / gradients.signal) <= price:
            continue
        least = (1 - _LEAST_GAIN) * plain
        least += sum(weight_noise(encodings, gradients, op) for op in group.readers)
        peaks = [
            {t: own.peaks(limits[t].useful, half).amax(1) for t, own in seen.items()}
            for half in (None, 0, 1)
        ]
        says = {t: (noise / max(before.values())) ** _SAY_BY_NOISE for t, noise in before.items()}
        best, steps = None, _factors_in_bytes(encodings, group).limits[1]
        for setting in _SETTINGS:
            factors, one, other = (
                _even_factors([(own[t], says[t], limits[t].highest) for t in seen], *setting, steps)
                for own in peaks
            )
            total = sum(weight_noise(encodings, gradients, op, factors) for op in group.readers)
            if total + price >= least:
                continue
            noises = {
                t: own.noise(limits[t], (one, other)) / gradients.signal + price / len(seen)
                for t, own in seen.items()
            }
            if (total := total + sum(noises.values())) < least:
                least, best = total, Choice(factors, (one, other), noises)
        if best:
            yield group, best


def _even_factors(
    tensors: Sequence[tuple[Tensor, float, float]], strength: float, most: int, steps: float
) -> Tensor:
    """Factors that even out the channels of a group's tensors.

    `tensors` has, for each tensor, its channels' peaks, its weight, and the limit of any ReLU6 that
    writes it. No factor is below 1, so that limit never cuts what the quantizer would have kept.
    The factors' reciprocals are multiples of 1 / `steps`, so an integer kernel can apply them.
    """
    greatest = torch.stack([peaks * say for peaks, say, _ in tensors]).amax(0)
    shares = ((greatest / greatest.max()).nan_to_num(0) ** strength).clamp_min(1 / most)
    for peaks, _, limit in tensors:
        shares = shares.maximum(peaks / limit)
    return steps / (shares.clamp_max(1) * steps).ceil()


def _factors_in_bytes(encodings: Encodings, group: ChannelGroup) -> QuantParams:
    """The 8-bit parameters for the factors, signed like the tensors that they multiply."""
    is_signed = encodings.activations[group.tensors[0]].options.symmetric
    dtype, steps = ("int8", 127) if is_signed else ("uint8", 255)
    return QuantParams.of(dtype, scale=torch.tensor(1 / steps), zero_point=torch.tensor(0))


def _apply(
    encodings: Encodings, statistics: Statistics, group: ChannelGroup, factors: Tensor
) -> None:
    def along(axis: int | None, values: Tensor = factors) -> Tensor:
        return values.reshape(-1, *[1] * (-1 - (axis or -1)))

    for op in (op for op in group.readers if op in encodings.layers):
        layer = encodings.layers[op]
        layer.input_factors = factors
        layer.weight = op.as_product.scaled(layer.weight, inputs=1 / factors)
    for op in (op for op in group.writers if op in encodings.layers):
        layer = encodings.layers[op]
        layer.output_factors = factors
        layer.weight = op.as_product.scaled(layer.weight, outputs=factors)
        layer.bias = None if layer.bias is None else layer.bias * factors
    done = Equalization(factors, {}, group.writers, group.readers)
    encodings.equalizations.append(done)
    for tensor in group.tensors:
        own = encodings.activations[tensor]
        own.factors = along(tensor.axis)
        shapes = statistics.shapes if tensor.carriers else {}
        axes = axes_of(encodings.sim, shapes, tensor) if tensor.by_writer else {}
        done.axes.update({name: axis or tensor.axis or -1 for name, axis in axes.items()})
        for name, axis in axes.items():
            readers = group.restored.get(name, [])
            gates = tuple(op for op in readers if op.type in GATES and op in encodings.plan.integer)
            others, back = [op for op in readers if op not in gates], along(axis, 1 / factors)
            encodings.restorations += [Restoration(name, back, others, None)] if others else []
            if gates:
                in_bytes = _factors_in_bytes(encodings, group)
                encodings.restorations.append(Restoration(name, back, gates, in_bytes))
                true = replace(tensor, name=name, consumers=gates, by_writer=False, carriers=())
                encodings.activations[true] = _of_a_gate(own, max(GATES[op.type] for op in gates))


def _of_a_gate(scaled: ActivationEncoding, end: float) -> ActivationEncoding:
    options = scaled.options.model_copy(update={"equalize": 0.0})
    return ActivationEncoding(options, scaled.qparams.for_range(-end, end))


def _channel_factors(
    peaks: Tensor, readers: Sequence[tuple[Product, Tensor]], strength: float
) -> Tensor:
    """What to multiply each channel by. A strength of 1 gives all channels one peak; 0.5 shares
    the unevenness between them and the readers' weights, as SmoothQuant does (Xiao et al., 2023).
    """
    loads = torch.stack([_load_by_channel(*reader) for reader in readers]).amax(0)
    peaks, loads = _relative(peaks, _QUIETEST_CHANNEL), _relative(loads, _LIGHTEST_WEIGHTS)
    return loads ** (1 - strength) / peaks**strength


def _load_by_channel(product: Product, weight: Tensor) -> Tensor:
    """How much of their outputs' ranges the weights of each input channel use."""
    matrix = product.matrix(weight).float()
    shares = (matrix / matrix.abs().amax(2, keepdim=True)).nan_to_num(0).square().mean(1)
    return shares.reshape(-1, math.prod(product.kernel)).mean(1).sqrt()


def _relative(values: Tensor, floor: float) -> Tensor:
    live = values[values > 0]
    if not len(live):
        return torch.ones_like(values)
    return torch.where(values > 0, values / live.median(), 1.0).clamp_min(floor)
