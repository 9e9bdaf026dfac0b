"""An operator as a target's rules see it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

Shape = tuple[int, ...]


class UnknownShapeError(Exception):
    """A rule needs a shape that is only known at run time."""


@dataclass(frozen=True)
class Operand:
    known_shape: Shape | None
    dtype: str = "float32"
    is_constant: bool = False
    values: list[Any] | None = None  # of a small constant, such as axes or pads

    @property
    def shape(self) -> Shape:
        if self.known_shape is None:
            raise UnknownShapeError
        return self.known_shape


@dataclass(eq=False)
class Op:
    type: str
    inputs: list[Operand | None]
    outputs: list[Operand]
    attributes: dict[str, Any] = field(default_factory=dict)
    writers: list[Op] = field(default_factory=list, repr=False)
    readers: list[Op] = field(default_factory=list, repr=False)

    @property
    def features(self) -> list[Operand]:
        """The inputs that carry data, as opposed to constants."""
        return [item for item in self.inputs if item and not item.is_constant]

    def input(self, position: int) -> Operand | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def shape(self, position: int) -> Shape:
        operand = self.input(position)
        return operand.shape if operand else ()

    def setting(self, name: str, position: int) -> list[Any] | None:
        """What older opsets give as an attribute, and newer ones as a constant input."""
        operand = self.input(position)
        return self.attributes.get(name, operand.values if operand else None)


def decomposed(op: Op) -> list[Op] | None:
    """The opset 11 operators behind a later one, or None."""
    x = op.inputs[0]
    if x is None:
        return None
    scalar = Operand((), is_constant=True)

    def like_x(op_type: str, *others: Operand) -> Op:
        return Op(op_type, [x, *others], [x])

    if op.type == "HardSwish":
        return [like_x("HardSigmoid"), like_x("Mul", x)]
    if op.type == "Mish":
        return [like_x("Softplus"), like_x("Tanh"), like_x("Mul", x)]
    if op.type == "Gelu":
        curve = "Tanh" if op.attributes.get("approximate") == "tanh" else "Erf"
        return [like_x("Mul", scalar), like_x(curve), like_x("Add", scalar), like_x("Mul", x)]
    if op.type == "LayerNormalization":
        first = op.attributes.get("axis", -1) % len(x.shape)
        mean = Operand(x.shape[:first] + (1,) * (len(x.shape) - first))
        axes = {"axes": list(range(first, len(x.shape))), "keepdims": 1}
        return [
            Op("ReduceMean", [x], [mean], axes),
            like_x("Sub", mean),
            like_x("Pow", scalar),
            Op("Add", [mean, scalar], [mean]),
            Op("Sqrt", [mean], [mean]),
            like_x("Div", mean),
            like_x("Mul", op.input(1) or scalar),
        ]
    return None
