"""An operator as a target's rules see it."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any, Literal

Shape = tuple[int, ...]
Unfolded = Literal["quantizer", "open axis"]


class UnknownShapeError(Exception):
    """A rule needs a shape that is only known at run time."""


def bits_of(dtype: str) -> int:
    """From numpy's name for a type."""
    digits = re.search(r"\d+", dtype)
    return int(digits[0]) if digits else 8


@dataclass(frozen=True)
class QuantParams:
    dtype: str
    scales: tuple[float, ...]
    zero_points: tuple[int, ...]


@dataclass(frozen=True)
class Operand:
    known_shape: Shape | None
    dtype: str = "float32"
    is_constant: bool = False
    values: list[Any] | None = None  # of a small constant, such as axes or pads
    quantized: str | None = None  # the type that a quantizer rounds it to
    # The rest is known for a provider only.
    params: QuantParams | None = None  # where the operator takes or gives it as integers
    # What keeps the runtime from folding it, though it does not depend on the data's values.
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
    integer_type: str | None = None  # QLinearConv, where the file has that
    domain: str = ""
    opset: int = 11
    model_batch: int = 1
    is_output: bool = False
    has_open_axis: bool = False  # it reads a tensor whose shape follows an open input axis
    goes_with: Op | None = field(default=None, repr=False)  # the operator of its QDQ group
    is_accelerated: bool = False  # set as it is judged, which is after its readers

    @property
    def written_as(self) -> str:
        return self.integer_type or self.type

    @property
    def features(self) -> list[Operand]:
        """The inputs that carry data, as opposed to constants."""
        return [item for item in self.inputs if item and not item.is_constant]

    @property
    def tensors(self) -> list[Operand]:
        return [*self.features, *self.outputs]

    @property
    def sole_reader(self) -> Op | None:
        return self.readers[0] if len(self.readers) == 1 and not self.is_output else None

    def input(self, position: int) -> Operand | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def shape(self, position: int) -> Shape:
        operand = self.input(position)
        return operand.shape if operand else ()

    def setting(self, name: str, position: int) -> list[Any] | None:
        """What older opsets give as an attribute, and newer ones as a constant input."""
        operand = self.input(position)
        return self.attributes.get(name, operand.values if operand else None)
