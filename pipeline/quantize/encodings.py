"""What the algorithms decide: the parameters of each quantizer, and the changed weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from pipeline.models.quant_params import QuantParams
from pipeline.quantize.blocks import Blocks
from pipeline.quantize.plan import BlockLayer, Plan, QuantizedTensor
from pipeline.quantize.recipe import Activations, Weights
from pipeline.quantize.saturation import has_pairs
from pipeline.quantize.simulator.parts import Name, Op, QuantSim

_WEIGHT_LEVELS: dict[tuple[str | int, bool], tuple[str, int, int]] = {
    ("reduced", True): ("int8", -63, 63),
    ("full", True): ("int8", -127, 127),
    ("reduced", False): ("uint8", 0, 127),
    ("full", False): ("uint8", 0, 255),
    (4, True): ("int8", -7, 7),
    (4, False): ("uint8", 0, 15),
}


@dataclass
class ActivationEncoding:
    options: Activations
    qparams: QuantParams  # without a scale until its range is calibrated
    factors: Tensor | None = None  # the equalisation factors, applied before quantizing
    # The factors fitted to each half of the samples.
    halves: tuple[Tensor | None, Tensor | None] | None = None

    @classmethod
    def of(cls, options: Activations) -> ActivationEncoding:
        dtype = f"{'' if options.symmetric else 'u'}int{options.bits}"
        qparams = QuantParams.of(dtype, symmetric=options.symmetric, dynamic=options.dynamic)
        return cls(options, qparams)


@dataclass
class LayerEncoding:
    """How a layer's weights are quantized. Replace its tensors and never edit them in place, since
    the model holds them too."""

    options: Weights
    weight: Tensor  # float and equalised, like the bias
    bias: Tensor | None
    qparams: QuantParams  # without a scale until its range is calibrated
    rounded: Tensor | None = None  # the quantized weight, unless it is rounded to nearest
    bias_shift: Tensor | None = None  # added to the bias before it is rounded
    bias_qparams: QuantParams | None = None  # None: it stays float
    # The equalisation factors of the layer's input and output channels.
    input_factors: Tensor | None = None
    output_factors: Tensor | None = None
    paired: bool = False  # the weights of neighbouring channels must not overflow together

    @classmethod
    def of(cls, sim: QuantSim, op: Op, options: Weights) -> LayerEncoding:
        weight, bias = sim.constants[sim.weight_of(op)], sim.constants.get(sim.bias_of(op))
        levels, paired = options.range if op.operands else "full", False
        if levels == "auto":
            # Unsigned weights and depthwise convs have kernels that add in 32 bits.
            is_depthwise = (
                op.product and weight.shape[:2] == (op.product.groups, 1) and weight.ndim > 2
            )
            is_safe = (
                not options.symmetric or (is_depthwise and len(weight) > 1) or options.bits < 8
            )
            is_safe |= not sim.support.saturates
            paired = not is_safe and op.product is not None and has_pairs(op.product, weight)
            levels = "full" if is_safe or paired else "reduced"
        dtype, low, high = _WEIGHT_LEVELS[4 if options.bits == 4 else levels, options.symmetric]
        axis = (op.operands.output_axis if op.operands else 0) if options.per_channel else None
        qparams = QuantParams.of(dtype, low=low, high=high, axis=axis, symmetric=options.symmetric)
        return cls(options, weight, bias, qparams, paired=paired)

    def quantized_weight(self) -> Tensor:
        """The weight after quantizing and dequantizing."""
        return self.qparams.fake_quantize(self.weight) if self.rounded is None else self.rounded

    def quantized_bias(self) -> Tensor:
        assert self.bias is not None
        bias = self.bias if self.bias_shift is None else self.bias + self.bias_shift
        return self.bias_qparams.fake_quantize(bias) if self.bias_qparams else bias


class Equalization(NamedTuple):
    """One set of channel factors."""

    factors: Tensor
    axes: dict[Name, int]  # the values that are written with them, and their channel axes
    writers: Sequence[Op]
    readers: Sequence[Op]


class Restoration(NamedTuple):
    """A multiplication that undoes the channel factors, for readers that cannot absorb them."""

    name: Name
    factors: Tensor
    readers: Sequence[Op]
    qparams: QuantParams | None  # of the factors


class Encodings:
    """All of a model's quantization parameters. They start from a plan, the algorithms fill them
    in, and a writer turns them into a model."""

    def __init__(self, sim: QuantSim, plan: Plan) -> None:
        self.sim, self.plan = sim, plan
        self.equalizations: list[Equalization] = []
        self.blocks: dict[BlockLayer, Blocks] = {}
        self.restorations: list[Restoration] = []
        self.activations: dict[QuantizedTensor, ActivationEncoding] = {
            tensor: ActivationEncoding.of(options) for tensor, options in plan.activations.items()
        }
        self.layers: dict[Op, LayerEncoding] = {
            op: LayerEncoding.of(sim, op, options) for op, options in plan.weights.items()
        }

    def input_qparams(self, op: Op) -> QuantParams | None:
        """How a layer's input is quantized: as decided here, or else as it already is in the
        model."""
        if op in self._inputs:
            return self._inputs[op].qparams
        switch = self.sim.switch_before(self.sim.input_of(op))
        return switch.qparams if switch else None

    @cached_property
    def _inputs(self) -> dict[Op, ActivationEncoding]:
        return {op: own for tensor, own in self.activations.items() for op in tensor.consumers}
