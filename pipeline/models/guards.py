"""Guards are the conditions on input shapes under which an exported model is correct.

Export follows one path through `forward`, and records each test of a shape along it. A guard is
stored as Python text, such as `inputs[0].shape[1] <= 24`. It may come from a file, so it is
interpreted here and never passed to `eval`.
"""

from __future__ import annotations

import ast
import functools
import math
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from pipeline.core.errors import InputError
from pipeline.data.batch import Batch, InputSpec
from pipeline.models.binding import conform

Shapes = Sequence[Sequence[int]]

# The keys are ONNX operator names, so that a guard can be written into an ONNX file too.
_OPERATIONS: dict[str, Callable[..., Any]] = {
    "Constant": float,
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.truediv,
    "Pow": math.pow,
    "Neg": operator.neg,
    "Abs": abs,
    "Sqrt": math.sqrt,
    "Floor": math.floor,
    "Ceil": math.ceil,
    "Round": round,
    "Min": min,
    "Max": max,
    "Equal": operator.eq,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "And": operator.and_,
    "Or": operator.or_,
    "Not": operator.not_,
}
_SYNTAX = {
    "Mult": "Mul",
    "USub": "Neg",
    "Eq": "Equal",
    "Lt": "Less",
    "LtE": "LessOrEqual",
    "Gt": "Greater",
    "GtE": "GreaterOrEqual",
}


def conform_to_guards(
    batch: Batch, specs: Sequence[InputSpec], guards: Sequence[str]
) -> list[Tensor]:
    """Like `conform`, but also refuses a batch that breaks a guard, whose result would be wrong."""
    tensors = conform(batch, specs)
    shapes = [list(tensor.shape) for tensor in tensors]
    for guard in guards:
        if not holds(guard, shapes):
            read = sorted({int(n) for n in re.findall(r"inputs\[(\d+)\]", guard)})
            given = " and ".join(f"{specs[n].name} has shape {shapes[n]}" for n in read)
            raise InputError(
                f"the exported model is right only where {shown(guard, specs)}, and here {given}. "
                "Export records what the model did for one shape, and a step in `forward` "
                "depends on the shape, such as an `if` or an adaptive pool. Rewrite that step, "
                "or pad or cut the data to fit."
            )
    return tensors


def shown(guard: str, specs: Sequence[InputSpec]) -> str:
    return re.sub(r"inputs\[(\d+)\]", lambda found: specs[int(found[1])].name, guard)


def holds(guard: str, shapes: Shapes) -> bool:
    def apply(name: str, *values: Any) -> Any:
        return shapes[values[0]][values[1]] if name == "Shape" else _OPERATIONS[name](*values)

    try:
        return bool(interpret(guard, apply))
    except (ArithmeticError, ValueError) as error:
        if isinstance(error, InputError):
            raise
        return False  # such as a division by a length that has become zero


def interpret(guard: str, apply: Callable[..., Any]) -> Any:
    """Evaluates a guard by calling `apply(operator, *operands)`. `Shape` gets an input and an
    axis."""

    def visit(node: ast.AST) -> Any:
        match node:
            case ast.Constant(int(value) | float(value)):
                return apply("Constant", value)
            case ast.Subscript(
                ast.Attribute(ast.Subscript(ast.Name("inputs"), ast.Constant(position)), "shape"),
                ast.Constant(axis),
            ):
                return apply("Shape", position, axis)
            case ast.BinOp(left, ast.FloorDiv() | ast.Mod() as op, right):
                top, bottom = visit(left), visit(right)
                whole = apply("Floor", apply("Div", top, bottom))
                is_rest = isinstance(op, ast.Mod)
                return apply("Sub", top, apply("Mul", whole, bottom)) if is_rest else whole
            case ast.Compare(left, [ast.NotEq()], [right]):
                return apply("Not", apply("Equal", visit(left), visit(right)))
            case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
                return call(type(sign).__name__, left, right)
            case ast.UnaryOp(sign, operand):
                return call(type(sign).__name__, operand)
            case ast.BoolOp(sign, operands):
                return call(type(sign).__name__, *operands)
            case ast.Call(ast.Name(name) | ast.Attribute(_, name), [first, *rest], []):
                name = name.lstrip("_").removeprefix("sym_")
                if name == "float":
                    return visit(first)
                # Lengths are positive, so truncating equals rounding down.
                return call("Floor" if name in ("int", "trunc") else name.title(), first, *rest)
        raise InputError(f"cannot read the export's guard: {guard}")

    def call(name: str, *operands: ast.AST) -> Any:
        name, values = _SYNTAX.get(name, name), list(map(visit, operands))
        if name not in _OPERATIONS:
            raise InputError(f"cannot read the export's guard: {guard}")
        if len(values) == 1:
            return apply(name, *values)
        return functools.reduce(functools.partial(apply, name), values)

    return visit(_parsed(guard))


@functools.lru_cache(maxsize=1024)
def _parsed(guard: str) -> ast.AST:
    try:
        return ast.parse(guard, mode="eval").body
    except SyntaxError as error:
        raise InputError(f"cannot read the export's guard: {guard}") from error
