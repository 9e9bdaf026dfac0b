"""Splits newer operators into the opset 11 operators that they consist of."""

from __future__ import annotations

from dataclasses import replace

from pipeline.analysis.placement.ops import Op, Operand

_SCALAR = Operand((), is_constant=True)


def decomposed(op: Op) -> list[Op] | None:
    """The operator's parts, or None if it has no known decomposition."""
    x = op.input(0)
    if x is None:
        return None

    def like_x(op_type: str, *others: Operand) -> Op:
        return Op(op_type, [x, *others], [x])

    if op.type == "HardSwish":
        return [like_x("HardSigmoid"), like_x("Mul", x)]
    if op.type == "Swish":
        return [like_x("Sigmoid"), like_x("Mul", x)]
    if op.type == "Mish":
        return [like_x("Softplus"), like_x("Tanh"), like_x("Mul", x)]
    if op.type == "Gelu":
        is_tanh = op.attributes.get("approximate") == "tanh"
        curve = [like_x("Pow", _SCALAR), like_x("Tanh")] if is_tanh else [like_x("Erf")]
        return [*curve, like_x("Mul", _SCALAR), like_x("Add", _SCALAR), like_x("Mul", x)]
    if op.type == "GroupNormalization":
        return [like_x("InstanceNormalization"), like_x("Reshape"), like_x("Mul", _SCALAR)]
    if op.type not in ("LayerNormalization", "RMSNormalization"):
        return None
    first = op.attributes.get("axis", -1) % len(x.shape)
    mean = replace(x, known_shape=x.shape[:first] + (1,) * (len(x.shape) - first))
    axes = {"axes": list(range(first, len(x.shape))), "keepdims": 1}
    bias = op.input(2)
    return [
        Op("ReduceMean", [x], [mean], axes),
        *([like_x("Sub", mean)] if op.type == "LayerNormalization" else []),
        like_x("Pow", _SCALAR),
        Op("Add", [mean, _SCALAR], [mean]),
        Op("Sqrt", [mean], [mean]),
        like_x("Div", mean),
        like_x("Mul", op.input(1) or _SCALAR),
        *([like_x("Add", bias)] if bias else []),
    ]
