"""What a simulator is made of."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pipeline.data.batch import Batch
from pipeline.models.layer_graph import ACTIVATIONS, Key, Kind, Member, Tap
from pipeline.models.quant_params import QuantParams
from pipeline.runtimes.onnxruntime.support import SUPPORT
from pipeline.runtimes.support import Support

Name = Hashable
# The float tensor that a stored one was made from, by its name among the model's weights.
FloatWeights = Callable[[str], Tensor | None]


@dataclass(frozen=True)
class Operands:
    """The positions of a conv's or a linear's input, weight and bias among the values that it
    reads."""

    input: int
    weight: int
    bias: int | None
    output_axis: int | None  # of the weight; a grouped transposed conv has none
    # The model's names for the weight and any bias. None for one that is computed from other
    # tensors.
    names: tuple[str | None, ...]


@dataclass(frozen=True)
class Product:
    """A conv or a linear as a matrix product, whatever its weight's layout."""

    kernel: tuple[int, ...] = ()  # a linear has none
    stride: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    padding: tuple[tuple[int, int], ...] = ()
    groups: int = 1
    inputs_first: bool = False  # the weight is stored as (inputs, outputs)

    @property
    def channel_axis(self) -> int:
        """The channel axis of its input and output, counted from the end since a batch axis is
        optional."""
        return -1 - len(self.kernel)

    @property
    def output_axis(self) -> int:
        return int(self.inputs_first)

    def matrix(self, weight: Tensor) -> Tensor:
        """The weight as (groups, outputs of a group, values of a patch)."""
        rows = weight.T if self.inputs_first else weight
        return rows.reshape(self.groups, len(rows) // self.groups, -1)

    def like(self, matrix: Tensor, weight: Tensor) -> Tensor:
        """The reverse of `matrix`."""
        values = matrix[0].T if self.inputs_first else matrix.reshape(weight.shape)
        return torch.empty_like(weight).copy_(values)

    def scaled(
        self, weight: Tensor, inputs: Tensor | None = None, outputs: Tensor | None = None
    ) -> Tensor:
        """The weight, times a factor for each input channel and for each output channel."""
        matrix = self.matrix(weight)
        if inputs is not None:
            matrix = matrix * self.by_patch(inputs)[:, None]
        if outputs is not None:
            matrix = matrix * outputs.reshape(self.groups, -1, 1)
        return self.like(matrix, weight)

    def by_patch(self, per_channel: Tensor) -> Tensor:
        """A value for each input channel, as (groups, values of a patch)."""
        taps = per_channel.reshape(self.groups, -1, *[1] * len(self.kernel))
        return taps.expand(-1, -1, *self.kernel).flatten(1)

    def windows(self, x: Tensor) -> Tensor:
        """A view of what each output position reads: (samples, *positions, channels, *kernel)."""
        rank = len(self.kernel)
        if not rank:
            return x.reshape(-1, x.shape[-1])
        x = x.reshape(-1, *x.shape[self.channel_axis :])
        x = functional.pad(x, [side for pair in reversed(self.padding) for side in pair])
        for axis in range(rank):
            span = self.dilation[axis] * (self.kernel[axis] - 1) + 1
            x = x.unfold(2 + axis, span, self.stride[axis])[..., :: self.dilation[axis]]
        return x.movedim(1, 1 + rank)


@dataclass(eq=False)
class Op:
    """`call` takes the values of `reads`, returns those of `writes`, and changes none of them."""

    reads: tuple[Name, ...]
    writes: tuple[Name, ...]
    call: Callable[..., Sequence[Any]]
    members: tuple[Member, ...] = ()  # the layer that it belongs to, if any
    kind: Kind = Kind.OTHER
    operands: Operands | None = None
    product: Product | None = None  # None for a transposed conv
    is_float32: bool = False
    keeps_scale: bool = False  # it only picks or rearranges the values of its first operand
    type: str = ""  # the ONNX name, for an operator that `operators` lists
    table: int | None = None  # for an embedding, the position of its table in `reads`
    reads_shape_only: bool = False
    node_name: str | None = None  # in an ONNX file

    @property
    def key(self) -> Key | None:
        return self.members[-1].key if self.members else None

    @property
    def covers(self) -> list[str]:
        return [member.layer for member in self.members]

    @property
    def as_product(self) -> Product:
        assert self.product is not None
        return self.product

    def with_input(self, name: Name, change: Callable[[Any], Any]) -> Op:
        """A copy that passes one of the values that it reads through `change` first."""
        at = self.reads.index(name)
        return replace(self, call=lambda *v: self.call(*v[:at], change(v[at]), *v[at + 1 :]))


# What takes the place of a constant, or of the operation that writes a value.
Changes = Mapping[Name, Tensor | Op]


@dataclass(frozen=True, eq=False)
class ActivationSwitch:
    """A quantizer of activations, for the readers of the value `name`."""

    name: Name
    source: Name
    members: tuple[Member, ...]  # the layer that it counts for
    on: Op
    off: Op
    qparams: QuantParams | None  # None unless it has one fixed scale and an integer type
    by_writer: bool  # otherwise each layer that reads the tensor has a switch of its own


@dataclass(frozen=True, eq=False)
class WeightSwitch:
    """The quantizer of one stored tensor, for one operation. The simulator holds the float tensor,
    and `on` is the quantized one."""

    name: Name
    reader: Op
    on: Tensor
    qparams: QuantParams | None  # None for a bias that was corrected but not quantized
    has_float: bool  # false if only the quantized tensor is available

    @property
    def members(self) -> tuple[Member, ...]:
        return self.reader.members


Switch = ActivationSwitch | WeightSwitch


@dataclass
class QuantSim:
    """The quantization simulator: a list of ops, with a switch for each quantizer. With no changes
    applied, it computes the float model."""

    source: Any  # the graph that it was made from. Its values are the names here
    inputs: list[Name]
    feed: Callable[[Batch], Sequence[Tensor]]
    fixed_batch_size: int | None
    constants: dict[Name, Any]
    ops: list[Op]
    outputs: dict[str, Name]
    taps: dict[Name, Tap]
    activations: list[ActivationSwitch] = field(default_factory=list)
    weights: list[WeightSwitch] = field(default_factory=list)
    differentiable: bool = False  # otherwise an operation may lack its derivative
    may_lack_clips: bool = False  # other tools drop a ReLU or a clip in front of a quantizer
    sample_axes: dict[Name, int] = field(default_factory=dict)  # where known
    # Makes a layer run on the runtime's own integer kernel, with the quantizers around it.
    real_kernel: Callable[[Key], Changes] | None = None
    support: Support = SUPPORT  # what the runtime that it plans for supports

    @cached_property
    def readers(self) -> dict[Name, list[Op]]:
        found: dict[Name, list[Op]] = defaultdict(list)
        for op in self.ops:
            for name in dict.fromkeys(op.reads):
                found[name].append(op)
        return found

    @cached_property
    def writers(self) -> dict[Name, Op]:
        return {name: op for op in self.ops for name in op.writes}

    @cached_property
    def positions(self) -> dict[Op, int]:
        return {op: position for position, op in enumerate(self.ops)}

    @cached_property
    def products(self) -> list[Op]:
        return [op for op in self.ops if op.product]

    @cached_property
    def forks(self) -> set[Name]:
        """The values that several operations read, such as the input of a residual block."""
        return {name for name in self.writers if len(self.readers[name]) > 1}

    @property
    def quantized(self) -> dict[Name, Tensor | Op]:
        """The changes that make it the quantized model."""
        return switched_on([*self.activations, *self.weights])

    def consumers(self, name: Name) -> Iterator[Op]:
        """The operations that compute with a value, past those that only rearrange it."""
        for op in self.readers[name]:
            if op.keeps_scale and op.reads[0] == name:
                yield from self.consumers(op.writes[0])
            elif not op.reads_shape_only:
                yield op

    def sole_reader(self, name: Name) -> Op | None:
        """The only operation that reads a value, unless the model returns it too."""
        readers = [op for op in self.readers[name] if not op.reads_shape_only]
        return readers[0] if len(readers) == 1 and name not in self.outputs.values() else None

    def switch_before(self, name: Name) -> ActivationSwitch | None:
        """The quantizer whose levels a value has when all quantizers are on, if any."""
        while name in self.writers and self.writers[name].keeps_scale:
            name = self.writers[name].reads[0]
        return self._switches.get(name)

    def writes_integers(self, op: Op) -> bool:
        """Whether the op's integer kernel must quantize its output. Other outputs are quantized
        only where a reader needs integers."""
        if self.support.float_results and op.kind is Kind.LINEAR:
            last = self.readers[bias][0] if (bias := self.bias_of(op)) else op
            return last.writes[0] not in self.outputs.values()
        reader = self.sole_reader(self.result_of(op)) if op.kind is Kind.CONV else None
        if reader and reader.type == "MaxPool":
            # Quantizing before the pool gives the same result, and the pool runs on bytes.
            return True
        return (op.type != "MatMul" or bool(op.operands)) and self.rounds_output_of(op.kind)

    def result_of(self, op: Op) -> Name:
        """The op's output, after its bias and any fused activation."""
        bias = self.bias_of(op) if op.operands else None
        name = (self.readers[bias][0] if bias else op).writes[0]
        reader = self.sole_reader(name)
        return reader.writes[0] if reader and reader.kind in ACTIVATIONS else name

    def rounds_output_of(self, kind: Kind) -> bool:
        return kind not in self.support.float_outputs

    def reads_integers(self, op: Op) -> bool:
        """Whether the op is a conv or a linear with a quantized input."""
        return bool(op.operands and self.switch_before(self.input_of(op)))

    def input_of(self, op: Op) -> Name:
        assert op.operands is not None
        return op.reads[op.operands.input]

    def weight_of(self, op: Op) -> Name:
        """The constant that is a layer's weight or table. No other operation reads it."""
        return op.reads[op.operands.weight if op.operands else op.table or 0]

    def bias_of(self, op: Op) -> Name | None:
        """The constant that is a layer's bias. For a MatMul, ONNX adds it in a separate node."""
        if op.operands is None:
            return None
        if op.operands.bias is not None:
            return op.reads[op.operands.bias]
        add = self.sole_reader(op.writes[0])
        if add and add.writes[0] in self._switches:
            add = self.sole_reader(add.writes[0])
        if not (add and add.kind is Kind.ADD and add.key == op.key and len(op.operands.names) > 1):
            return None
        shape = (self.constants[self.weight_of(op)].shape[op.operands.output_axis],)
        return next(
            (n for n in add.reads if n in self.constants and self.constants[n].shape == shape), None
        )

    def has_own_weights(self, op: Op) -> bool:
        """Whether the op's weights are stored as they are used, and no other call shares them."""
        return bool(op.operands and all(n and self._weight_uses[n] == 1 for n in op.operands.names))

    @cached_property
    def _switches(self) -> dict[Name, ActivationSwitch]:
        return {switch.name: switch for switch in self.activations}

    @cached_property
    def _weight_uses(self) -> Counter[str | None]:
        return Counter(name for op in self.ops if op.operands for name in op.operands.names)


def is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def switched_on(switches: Sequence[Switch]) -> dict[Name, Tensor | Op]:
    return {switch.name: switch.on for switch in switches}
