"""Reads the constants of an `.xml`, as floats or as quantized values with their scales."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pipeline.runtimes.openvino.library import openvino

_FLOAT_LEVELS = {"f8e4m3": "float8_e4m3fn", "f8e5m2": "float8_e5m2", "f4e2m1": "float4_e2m1fn"}
_NUMPYS = re.compile(r"boolean|[iu](8|16|32|64)|f(16|32|64)")
_WEIGHT_NAME = re.compile(r"(?:self\.)?([\w.]+\.(?:weight|bias))(?:_compressed|_quantized)?")


@dataclass(frozen=True)
class Stored:
    name: str
    values: np.ndarray
    # Fields of `QuantParams`, if the type could be quantized.
    levels: dict[str, Any] = field(default_factory=dict)
    scale: np.ndarray | None = None
    zero_point: np.ndarray = field(default_factory=lambda: np.zeros(()))
    index: np.ndarray | None = None  # for each value, its position in the flattened scales

    def scaled(self, scale: np.ndarray) -> Stored:
        scale, zero_point = np.broadcast_arrays(scale, self.zero_point)
        index = np.arange(scale.size, dtype=np.int32).reshape(scale.shape)
        values, index = np.broadcast_arrays(self.values, index)
        return Stored(self.name, values, self.levels, scale.ravel(), zero_point.ravel(), index)

    def moved(self, move: Callable[[np.ndarray], np.ndarray]) -> Stored:
        index = None if self.index is None else move(self.index)
        return replace(self, values=move(self.values), index=index)

    def layout(self) -> tuple[np.ndarray, dict[str, int]]:
        """The indices of the scales in DequantizeLinear's layout, and that node's attributes."""
        index: Any = self.index
        lines = [np.moveaxis(index, n, -1)[(0,) * (index.ndim - 1)] for n in range(index.ndim)]
        runs = [int((line == line[0]).sum()) for line in lines]
        varying = [n for n, run in enumerate(runs) if run < index.shape[n]]
        if not varying:
            return np.zeros((), int), {}
        if len(varying) == 1 and runs[varying[0]] == 1:
            return lines[varying[0]], {"axis": varying[0]}
        axis = max(varying, key=runs.__getitem__)
        starts = range(0, index.shape[axis], runs[axis])
        return index.take(starts, axis), {"axis": axis, "block_size": runs[axis]}


def folded(op: Any, given: list[Any]) -> list[Stored]:
    """An operator's outputs, if they do not depend on the data. `given` are its stored inputs."""
    kind, is_real = op.get_type_name(), op.output(0).element_type.is_real()
    if kind == "Constant":
        return [_constant(op)]
    if kind == "ShapeOf" and (shape := op.input(0).get_partial_shape()).is_static:
        dtype = op.output(0).element_type.to_dtype()
        return [Stored(op.friendly_name, np.array(shape.to_shape(), dtype))]
    if not (given and all(given)) or kind == "Result" or (kind == "Broadcast" and is_real):
        return []
    first, *rest = given
    if kind == "Convert" and is_real:
        return [replace(first, name=_name(op, first.name))]
    if kind == "FakeQuantize" and first.scale is None:
        low, high, *ends = (it.values.astype(np.float32) for it in rest)
        count = op.get_attributes()["levels"]
        scale, zero_point, levels = grid(ends[0], ends[1], count)
        shares = np.clip((first.values - low) / np.where(high == low, 1, high - low), 0, 1)
        values = (np.round(shares * (count - 1)) + levels["low"]).astype(np.int32)
        return [Stored(first.name, values, levels, zero_point=zero_point).scaled(scale)]
    if first.levels and first.scale is None and is_real and kind in ("Subtract", "Multiply"):
        own = rest[0].values
        return [first.scaled(own) if kind == "Multiply" else replace(first, zero_point=own)]
    if kind == "Transpose":
        return [first.moved(lambda it: it.transpose(rest[0].values.tolist() or None))]
    if kind == "Reshape":
        keeps, lengths = op.get_attributes()["special_zero"], enumerate(rest[0].values.ravel())
        shape = [first.values.shape[n] if keeps and not it else it for n, it in lengths]
        return [first.moved(lambda it: it.reshape(shape))]
    is_rounded = any(it.scale is not None or it.zero_point.any() for it in given)
    return [] if is_rounded else _evaluated(op, given)


def grid(low: np.ndarray, high: np.ndarray, count: int) -> tuple[Any, Any, dict[str, Any]]:
    """The scale, zero point and integer range of a FakeQuantize. A symmetric range is signed."""
    low, high = np.broadcast_arrays(low.astype(float), high.astype(float))
    scale = np.where(high == low, np.finfo(np.float32).eps, (high - low) / (count - 1))
    zero_point = -low / scale
    # Tools make the zero point an integer, but a float16 range moves it by up to an eighth.
    is_whole = np.abs(zero_point - zero_point.round()) < count / 2000
    zero_point = np.where(is_whole, zero_point.round(), zero_point)
    least = -(count // 2) if (zero_point == count // 2).all() else 0
    bits = next(bits for bits in (4, 8, 16, 32) if count <= 2**bits)
    levels = {"dtype": f"{'' if least else 'u'}int{bits}", "low": least, "high": least + count - 1}
    return scale, zero_point + least, levels


def float_grid(scale: np.ndarray, shift: np.ndarray, kind: str) -> tuple[Any, Any, dict[str, Any]]:
    """The scale, zero point and type of a FakeConvert, which rounds `x * scale - shift` to a
    float."""
    scale, shift = np.broadcast_arrays(scale.astype(float), shift.astype(float))
    return 1 / scale, -shift, {"dtype": _FLOAT_LEVELS[kind], "low": None, "high": None}


def _evaluated(op: Any, given: list[Stored]) -> list[Stored]:
    ov, name = openvino(), max(given, key=lambda it: it.values.size).name
    types = [port.element_type for port in (*op.input_values(), *op.outputs())]
    if not all(_NUMPYS.fullmatch(it.to_string()) for it in types):
        return []
    inputs = [
        ov.Tensor(np.array(it.values, own.to_dtype(), order="C"))
        for it, own in zip(given, types, strict=False)
    ]
    outputs = [ov.Tensor(own, [0]) for own in types[len(given) :]]
    return [Stored(name, it.data) for it in outputs] if op.evaluate(outputs, inputs) else []


def _constant(op: Any) -> Stored:
    ov, element = openvino(), op.get_element_type()
    kind, bits, levels = element.to_string(), element.bitwidth, dict[str, Any]()
    if _NUMPYS.fullmatch(kind):
        values = op.get_data()
    else:  # packed, or of a type that numpy lacks
        wide = ov.Tensor(ov.Type.i8 if kind[0] in "iu" else ov.Type.f32, op.shape)
        ov.opset13.convert(op, wide.element_type).evaluate([wide], [op.get_tensor_view()])
        values = wide.data
    if kind[0] in "iu" and bits <= 32:
        low = -(2 ** (bits - 1)) if kind[0] == "i" else 0
        levels = {"dtype": f"{'' if low else 'u'}int{bits}", "low": low, "high": low + 2**bits - 1}
    elif kind in _FLOAT_LEVELS or kind == "nf4":
        levels = {"dtype": _FLOAT_LEVELS.get(kind, kind), "low": None, "high": None}
        levels |= {"codebook": np.unique(values).tolist()} if kind == "nf4" else {}
    name = op.friendly_name.removesuffix("_compressed").removeprefix("self.")
    return Stored(_name(op, name), values, levels)


def _name(op: Any, otherwise: str) -> str:
    """torch's name for a weight, where the converter has kept that."""
    matches = map(_WEIGHT_NAME.fullmatch, (op.friendly_name, *sorted(op.output(0).names)))
    return next((match[1] for match in matches if match), otherwise)
