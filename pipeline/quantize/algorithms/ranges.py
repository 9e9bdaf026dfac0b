"""Chooses the range that each quantizer covers."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from pipeline.models.quant_params import QuantParams
from pipeline.models.torch_ao.quantizers import observer_qparams
from pipeline.quantize.algorithms.noise import limits_of
from pipeline.quantize.encodings import ActivationEncoding, Encodings
from pipeline.quantize.plan import QuantizedTensor
from pipeline.quantize.saturation import least_scales, within_pairs
from pipeline.quantize.statistics import Range, Statistics


def calibrate_weights(encodings: Encodings, statistics: Statistics) -> None:
    for op, layer in encodings.layers.items():
        if layer.qparams.scale is None:
            layer.qparams = layer.qparams.fit(layer.weight)
            if layer.paired and (scale := layer.qparams.scale) is not None:
                least = least_scales(op.as_product, layer.weight)
                least = least.max() if layer.qparams.axis is None else least
                layer.qparams = replace(layer.qparams, scale=scale.maximum(least))


def keep_from_overflowing(encodings: Encodings, statistics: Statistics) -> None:
    """Reduces pairs of weights that could saturate. The scales are safe for rounding to nearest,
    but GPTQ or a user's algorithm may choose other levels."""
    for op, layer in (item for item in encodings.layers.items() if item[1].paired):
        steps = layer.qparams.quantize(layer.quantized_weight())
        if not (safe := within_pairs(op.as_product, steps)).equal(steps):
            layer.rounded = layer.qparams.dequantize(safe)


def calibrate_activations(encodings: Encodings, statistics: Statistics) -> Iterator[None]:
    """Sets the activation ranges. Min-max takes one pass, and percentile and histogram a second."""
    wanted = {
        tensor: own
        for tensor, own in encodings.activations.items()
        if own.qparams.scale is None and not own.qparams.dynamic
    }
    ranges = {
        tensor: statistics.request(
            tensor.name, Range, tensor.axis if own.options.equalize else None
        )
        for tensor, own in wanted.items()
        if own.options.calibration != "gradient"
    }
    yield
    for tensor, own in wanted.items():
        if tensor not in ranges and not _fit_to_gradients(encodings, statistics, tensor):
            axis = None if own.factors is None else tensor.axis
            ranges[tensor] = statistics.request(tensor.name, Range, axis)
    statistics.gather()
    clipping: list[tuple[_Tails | _Histogram, ActivationEncoding]] = []
    for tensor, seen in ranges.items():
        own = wanted[tensor]
        options, factors = own.options, own.factors
        gain = 1 if factors is None else factors.flatten()
        own.qparams = own.qparams.for_range((seen.low * gain).min(), (seen.high * gain).max())
        if not seen.count:  # no values seen: avoid a tiny scale that would clip everything
            own.qparams = replace(own.qparams, scale=torch.ones(()))
        elif options.calibration == "percentile":
            size = math.floor(round(seen.count * (100 - options.percentile) / 100, 6)) + 1
            clipping.append((statistics.request(tensor.name, _Tails, size, factors), own))
        elif options.calibration == "histogram":
            clipping.append(
                (statistics.request(tensor.name, _Histogram, options.bits, factors), own)
            )
    yield
    for collector, own in clipping:
        own.qparams = collector.fitted(own.qparams)


def _fit_to_gradients(
    encodings: Encodings, statistics: Statistics, tensor: QuantizedTensor
) -> bool:
    """Sets the range from gradients. False if none reach the tensor, which then gets min-max."""
    own, seen = encodings.activations[tensor], statistics.gradients().histograms.get(tensor.name)
    factors = None if own.factors is None else own.factors.flatten()
    if not seen or not seen.has_gradients or (factors is not None and seen.axis != tensor.axis):
        return False
    limits = limits_of(encodings.sim, tensor.name, own.qparams)
    ends = seen.best_range(limits, factors, own.halves or (factors, factors))
    own.qparams = own.qparams.for_range(*ends)
    return True


class _Tails:
    """The `size` least and greatest values, so that a percentile is exact."""

    def __init__(self, size: int, factors: Tensor | None) -> None:
        self._size, self._factors = size, factors
        self._lowest = self._highest = torch.empty(0)

    def add(self, value: Tensor, share: float) -> None:
        values = _finite(value, self._factors)
        self._lowest = -self._greatest(-self._lowest, -values)
        self._highest = self._greatest(self._highest, values)

    def fitted(self, qparams: QuantParams) -> QuantParams:
        return qparams.for_range(self._lowest.max(), self._highest.min())

    def _greatest(self, kept: Tensor, values: Tensor) -> Tensor:
        if len(kept) == self._size:  # filtering first is quicker than topk alone
            values = values[values > kept.min()]
        pool = torch.cat([kept, values])
        return pool.topk(min(self._size, len(pool)), sorted=False).values


class _Histogram:
    """torchao's search for a narrower range that lowers the squared error."""

    def __init__(self, bits: int, factors: Tensor | None) -> None:
        from torchao.quantization.pt2e.observer import HistogramObserver  # seconds to import

        dtype = torch.uint8 if bits <= 8 else torch.uint16  # it searches for an affine range
        self._observer = HistogramObserver(dtype=dtype, quant_min=0, quant_max=2**bits - 1)
        self._factors = factors

    def add(self, value: Tensor, share: float) -> None:
        self._observer(_finite(value, self._factors))

    def fitted(self, qparams: QuantParams) -> QuantParams:
        found = observer_qparams(self._observer)
        assert found is not None
        return qparams.for_range(*found.span)


def _finite(value: Tensor, factors: Tensor | None) -> Tensor:
    values = (value if factors is None else value * factors).flatten()
    return values if math.isfinite(values.sum()) else values[values.isfinite()]
