"""The PT2E quantizer: writes a Plan into a graph as torchao annotations."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e.observer import MinMaxObserver, PerChannelMinMaxObserver
from torchao.quantization.pt2e.quantizer import (
    DerivedQuantizationSpec,
    QuantizationAnnotation,
    QuantizationSpec,
    Quantizer,
    SharedQuantizationSpec,
)

from pipeline.models.graph.operands import Operands, operands_of
from pipeline.models.quant_params import QuantParams
from pipeline.models.torch_ao.quantizers import observer_qparams
from pipeline.quantize.observers import (
    FiniteHistogramObserver,
    FiniteMinMaxObserver,
    PercentileObserver,
)
from pipeline.quantize.plan import Plan, Unit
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


class RecipeQuantizer(Quantizer):
    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self._plan = plan
        self._owners: dict[Node, Any] = {}  # where each grid's observer sits: a node or an edge

    def annotate(self, model: GraphModule) -> GraphModule:
        plan = self._plan
        for node in model.graph.nodes:  # the graph may have been quantized before
            node.meta.pop(_ANNOTATION, None)
        for unit in plan.units:
            if unit.result in plan.grids:
                _annotation(unit.result).output_qspec = _activation_spec(plan.grids[unit.result])
                self._owners[unit.result] = unit.result
        for node, origin in plan.carriers.items():
            _annotation(node).output_qspec = SharedQuantizationSpec(origin)
        for unit in plan.units:
            for tensor in unit.inputs:
                self._annotate_input(tensor, unit.node)
            if operands := operands_of(unit.node):
                self._annotate_weights(unit, operands)
        return model

    def validate(self, model: GraphModule) -> None:
        """Nothing to check: the plan only names what can be quantized."""

    def _annotate_input(self, tensor: Node, reader: Node) -> None:
        origin = self._plan.carriers.get(tensor, tensor)
        if origin in self._owners:
            spec = SharedQuantizationSpec(self._owners[origin])
        else:
            spec = _activation_spec(self._plan.grids[origin])
            self._owners[origin] = (tensor, reader)
        _annotation(reader).input_qspec_map[tensor] = spec

    def _annotate_weights(self, unit: Unit, given: Operands) -> None:
        inputs = _annotation(unit.node).input_qspec_map
        axis = given.output_axis if unit.recipe.weights.per_channel else None
        per_channel = axis is not None
        inputs[given.weight] = _weight_spec(unit.recipe.weights, axis)
        source = unit.inputs[0]
        input_bits = self._plan.grids[self._plan.carriers.get(source, source)].bits
        # onnxruntime needs an int32 bias for an integer Gemm. At 16 bits it would overflow.
        if given.bias and input_bits == 8:
            inputs[given.bias] = DerivedQuantizationSpec(
                derived_from=[(source, unit.node), (given.weight, unit.node)],
                derive_qparams_fn=_bias_parameters,
                dtype=torch.int32,
                quant_min=torch.iinfo(torch.int32).min,
                quant_max=torch.iinfo(torch.int32).max,
                qscheme=torch.per_channel_symmetric if per_channel else torch.per_tensor_symmetric,
                ch_axis=0 if per_channel else None,
            )


def _annotation(node: Node) -> Any:
    # Sharing is spelled out: implicitly, a bias used by two calls would get the first one's scale.
    fresh = QuantizationAnnotation(
        input_qspec_map={}, allow_implicit_sharing=False, _annotated=True
    )
    return node.meta.setdefault(_ANNOTATION, fresh)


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


def _bias_parameters(observers: list[Any]) -> tuple[Tensor, Tensor]:
    input_scale, weight_scale = (observer.calculate_qparams()[0] for observer in observers)
    scale = (input_scale * weight_scale).float()
    return scale, torch.zeros_like(scale, dtype=torch.int32)
