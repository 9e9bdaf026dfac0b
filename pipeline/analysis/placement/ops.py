"""An operator as a target's rules see it, and its verdict. Config checks import this file."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from pipeline.models.layer_graph import Key, Member
    from pipeline.models.quant_params import QuantParams

Shape = tuple[int, ...]
Device = Literal["accelerator", "cpu", "unsupported"]
Side = Literal["writers", "readers"]
Unfolded = Literal["quantizer", "open axis"]


class UnknownShapeError(Exception):
    """A rule needs a shape that is only known at run time."""


class Cause(StrEnum):
    LIMIT = "limit"
    CPU_OPERATOR = "cpu_operator"
    NOT_REQUESTED = "not_requested"
    NOT_INTEGRATED = "not_integrated"
    UNLISTED = "unlisted"
    BEYOND_OPSET = "beyond_opset"
    DYNAMIC_SHAPE = "dynamic_shape"
    FLOAT_LAYER = "float_layer"
    QUANTIZATION_FORM = "quantization_form"


@dataclass(frozen=True)
class Verdict:
    device: Device
    reason: str | None = None
    cause: Cause | None = None
    op: str = ""  # the operator at fault. A fused activation has its layer's
    fact: str = ""  # the fact whose rule was broken


ACCELERATED = Verdict("accelerator")


@dataclass(frozen=True)
class Operand:
    known_shape: Shape | None
    dtype: str = "float32"
    is_constant: bool = False
    values: list[Any] | None = None  # set for a small constant, such as axes or pads
    quantized: str | None = None  # the type that a quantizer converts it to
    # The remaining fields are known only when the target is a provider.
    params: QuantParams | None = None  # set if the operator reads or writes it as integers
    # What keeps the runtime from folding it into a constant, although no data flows into it.
    unfolded_by: Unfolded | None = None
    open_axes: tuple[int, ...] = ()

    @property
    def shape(self) -> Shape:
        if self.known_shape is None:
            raise UnknownShapeError
        return self.known_shape

    @property
    def precision(self) -> str:
        return self.quantized or self.dtype


@dataclass(eq=False)
class Op:
    type: str  # Conv also for a QLinearConv
    inputs: list[Operand | None]
    outputs: list[Operand]
    attributes: dict[str, Any] = field(default_factory=dict)
    writers: list[Op] = field(default_factory=list, repr=False)
    readers: list[Op] = field(default_factory=list, repr=False)
    integer_type: str | None = None  # such as QLinearConv, if the file has that form
    domain: str = ""
    opset: int = 11
    model_batch: int = 1
    members: tuple[Member, ...] = ()  # the float model's layers that it belongs to
    macs: int | None = 0
    why_uncounted: str | None = None
    is_output: bool = False
    is_quantizer: bool = False
    has_float_weights: bool = False
    has_open_axis: bool = False  # it reads a tensor whose shape depends on a dynamic axis
    goes_with: Op | None = field(default=None, repr=False)  # the operator of its QDQ group
    verdict: Verdict = Verdict("cpu")  # set after the verdicts of its readers
    partition: int | None = None

    @property
    def key(self) -> Key:
        return self.members[-1].key

    @property
    def is_accelerated(self) -> bool:
        return self.verdict == ACCELERATED

    @property
    def written_as(self) -> str:
        return self.integer_type or self.type

    @property
    def given(self) -> list[Operand]:
        return [item for item in self.inputs if item]

    @property
    def features(self) -> list[Operand]:
        """The inputs that carry data, as opposed to constants."""
        return [item for item in self.given if not item.is_constant]

    @property
    def tensors(self) -> list[Operand]:
        return [*self.features, *self.outputs]

    @property
    def result(self) -> Shape:
        return self.outputs[0].shape

    @property
    def sole_reader(self) -> Op | None:
        return self.readers[0] if len(self.readers) == 1 and not self.is_output else None

    def input(self, position: int) -> Operand | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def shape(self, position: int) -> Shape:
        operand = self.input(position)
        return operand.shape if operand else ()

    def setting(self, name: str, position: int) -> list[Any] | None:
        """A setting that older opsets give as an attribute, and newer ones as a constant input."""
        operand = self.input(position)
        return self.attributes.get(name, operand.values if operand else None)

    def after(self, *folded: str) -> Op:
        """The last operator in the chain of these types that follows this one and folds into it."""
        reader = self.sole_reader
        return reader.after(*folded) if reader and reader.type in folded else self


def bits_of(dtype: str) -> int:
    """The bit width in a numpy type name."""
    digits = re.search(r"\d+", dtype)
    return int(digits[0]) if digits else 8
