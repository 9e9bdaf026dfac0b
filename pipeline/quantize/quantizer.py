"""The PT2E quantizer: writes a Plan into a graph as torchao annotations."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torchao.quantization.pt2e.observer import MinMaxObserver, PerChannelMinMaxObserver
from torchao.quantization.pt2e.quantizer import (
    QuantizationSpec,
)

from pipeline.models.quant_params import QuantParams
from pipeline.models.torch_ao.quantizers import observer_qparams
from pipeline.quantize.observers import (
    FiniteHistogramObserver,
    FiniteMinMaxObserver,
    PercentileObserver,
)
from pipeline.quantize.recipe import Activations, Weights

_ANNOTATION = "quantization_annotation"
_ACTIVATION_TYPES = {
    (8, False): torch.uint8,
    (8, True): torch.int8,
    (16, False): torch.uint16,
    (16, True): torch.int16,
}
_WEIGHT_RANGES = {
    ("reduced", True): (torch.int8, -63, 63),
    ("full", True): (torch.int8, -127, 127),
    ("reduced", False): (torch.uint8, 0, 127),
    ("full", False): (torch.uint8, 0, 255),
}


def _activation_spec(options: Activations) -> Any:
    dtype = _ACTIVATION_TYPES[int(options.bits), options.symmetric]
    observer = {
        "minmax": FiniteMinMaxObserver.with_args(),
        "histogram": FiniteHistogramObserver.with_args(),
        "percentile": PercentileObserver.with_args(percentile=options.percentile),
    }[options.calibration]
    return QuantizationSpec(
        dtype=dtype,
        observer_or_fake_quant_ctr=observer,
        quant_min=torch.iinfo(dtype).min,
        quant_max=torch.iinfo(dtype).max,
        qscheme=torch.per_tensor_symmetric if options.symmetric else torch.per_tensor_affine,
    )


def _weight_spec(options: Weights, axis: int | None) -> Any:
    dtype, low, high = _WEIGHT_RANGES[options.range, options.symmetric]
    if axis is None:
        observer = MinMaxObserver
        scheme = torch.per_tensor_symmetric if options.symmetric else torch.per_tensor_affine
    else:
        observer = PerChannelMinMaxObserver
        scheme = torch.per_channel_symmetric if options.symmetric else torch.per_channel_affine
    return QuantizationSpec(
        dtype=dtype,
        observer_or_fake_quant_ctr=observer,
        quant_min=low,
        quant_max=high,
        qscheme=scheme,
        ch_axis=axis,
    )


def activation_observer(options: Activations) -> Any:
    """The observer that calibration would put on a tensor."""
    return _observer(_activation_spec(options))


def weight_qparams(weight: Tensor, options: Weights, output_axis: int) -> QuantParams:
    observer = _observer(_weight_spec(options, output_axis if options.per_channel else None))
    observer(weight)
    qparams = observer_qparams(observer)
    assert qparams is not None
    return qparams


def _observer(spec: Any) -> Any:
    options = {name: getattr(spec, name) for name in ("dtype", "quant_min", "quant_max", "qscheme")}
    axis = {} if spec.ch_axis is None else {"ch_axis": spec.ch_axis}
    return spec.observer_or_fake_quant_ctr(**options, **axis)
