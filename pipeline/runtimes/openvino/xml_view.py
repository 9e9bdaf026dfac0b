"""Describes an OpenVINO model as an ONNX graph, which gives its layers, weights and quantizers.

The description is never run. An operator keeps its own type unless the readers of ONNX know it
by another, and has only the attributes that they read.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from pipeline.models.onnx.nodes import COVERS_KEY
from pipeline.models.onnx.ops import DEQUANTIZE, QUANTIZE
from pipeline.models.onnx.quant_params import LEVELS, store
from pipeline.models.rescaling import FACTORS
from pipeline.runtimes.openvino.xml_constants import Stored, folded, grid

_PAIRS = """
    AvgPool:AveragePool BatchNormInference:BatchNormalization Broadcast:Expand Clamp:Clip
    Convert:Cast Convolution:Conv ConvolutionBackpropData:ConvTranspose Divide:Div
    GroupConvolution:Conv GroupConvolutionBackpropData:ConvTranspose HSigmoid:HardSigmoid
    HSwish:HardSwish Interpolate:Resize Maximum:Max Minimum:Min Multiply:Mul Power:Pow
    ScaledDotProductAttention:Attention Select:Where ShapeOf:Shape SoftMax:Softmax
    StridedSlice:Slice Subtract:Sub Swish:Silu VariadicSplit:Split
"""
_ONNX_OPS = dict(pair.split(":") for pair in _PAIRS.split())


class Port(NamedTuple):
    """Where a tensor of the description is in the model."""

    op: int  # among the ordered operators
    output: int
    is_levels: bool = False  # inside a FakeQuantize
    is_rescaled: bool = False  # that gives another range than it takes


def described(model: Any) -> tuple[ir.Model, dict[str, Port]]:
    view = _View(model)
    return ir.Model(view.graph, ir_version=10), view.ports


class _View:
    def __init__(self, model: Any) -> None:
        self.graph = ir.Graph([], [], nodes=[], opset_imports={"": 21}, name="view")
        self.ports: dict[str, Port] = {}
        self._positions = {op: n for n, op in enumerate(model.get_ordered_ops())}
        self._stored: dict[Any, Stored] = {}
        self._values: dict[Any, ir.Value] = {}
        self._factors: dict[Any, np.ndarray] = {}  # by which a tool has scaled a tensor's channels
        for op in self._positions:
            given = [self._stored.get(port) for port in op.input_values()]
            if all(given) and (stored := folded(op, given)):  # type: ignore[arg-type]
                self._stored[op.output(0)] = stored
        self.graph.inputs.extend(map(self._new_value, model.inputs))
        for op in self._positions:
            port = op.output(0)
            if not (port in self._stored or port in self._values or _kind(op) == "Result"):
                self._add(op)
        self.graph.outputs.extend(self._value(it.input_value(0)) for it in model.get_results())

    def _add(self, op: Any) -> None:
        kind, ports = _kind(op), op.input_values()
        stored = [self._stored.get(port) for port in ports]
        if kind == "FakeQuantize" and self._add_quantizer(op, stored[1:]):
            return
        if kind in ("Conv", "ConvTranspose", "MatMul") and stored[1] and not stored[0]:
            self._add_weighted(op, stored[1])
            return
        for port, own in zip(ports, stored, strict=True):
            if own and own.values.size == 1:  # a lone number is no weight
                self._stored[port] = own.moved(np.squeeze)
        inputs: list[Any] = list(map(self._value, ports[:4] if kind == "Attention" else ports))
        parts, name = [op], None
        if kind == "Clip":
            inputs += [
                self._store(f"{op.friendly_name}::{key}", np.float32(op.get_attributes()[key]))
                for key in ("min", "max")
            ]
        elif kind == "MVN":
            for reader, role in (("Mul", "weight"), ("Add", "bias")):
                vector = self._taken_vector(parts, reader, -1)
                inputs[1:] = [
                    *inputs[1 : 1 + (role == "bias")],
                    vector and self._emit(replace(vector, name=f"{op.friendly_name}::norm.{role}")),
                ]
            kind = "LayerNormalization"
        elif kind == "Mul" and stored[1] and _is_smoothing(op):
            # The weights that read it hold the inverse, so it is no layer.
            self._factors[op.output(0)] = stored[1].values.ravel()
            kind, inputs, name = "Identity", inputs[:1], op.friendly_name.replace("/", "|")
        self._node(kind, inputs, parts, name)

    def _add_quantizer(self, op: Any, ranges: Sequence[Any]) -> bool:
        shape = np.broadcast_shapes(*(it.values.shape for it in ranges if it))
        axes = [n - len(shape) for n, length in enumerate(shape) if length > 1]
        if not all(ranges) or len(axes) > 1:
            return False
        value, rank = self._value(op.input_value(0)), op.output(0).partial_shape.rank
        axis = sum(axes) % rank.get_length() if axes and rank.is_static else sum(axes)
        for kind, (low, high) in ((QUANTIZE, ranges[:2]), (DEQUANTIZE, ranges[2:])):
            scale, zero_point, levels = grid(low.values, high.values, op.get_attributes()["levels"])
            name = f"{op.friendly_name}::{kind}"
            inputs = [value, *self._parameters(name, scale.ravel(), zero_point.ravel())]
            attributes = {"axis": axis, LEVELS: json.dumps(levels)}
            if kind == QUANTIZE:
                value = self._inner(kind, name, inputs, attributes)
                is_same = all(np.allclose(ranges[n].values, ranges[n + 2].values) for n in (0, 1))
                self.ports[name] = Port(self._positions[op], 0, True, not is_same)
        self._node(DEQUANTIZE, inputs, [op], **attributes)
        if op.input_value(0) in self._factors:
            self._factors[op.output(0)] = self._factors[op.input_value(0)]
        return True

    def _add_weighted(self, op: Any, weight: Stored) -> None:
        """With its bias, which is an Add of its own."""
        kind, own, parts = _kind(op), op.get_attributes(), [op]
        source, attributes = op.input_value(0), dict[str, Any]()
        factors = self._factors.get(source)
        if op.get_type_name().startswith("Group"):
            attributes["group"] = len(weight.values)
            value = self._emit(weight.moved(lambda it: it.reshape(-1, *it.shape[2:])))
        else:
            value = self._value(op.input_value(1))
        shape = value.shape.numpy()  # type: ignore[union-attr]
        if kind == "MatMul" and len(shape) == 2 and not own["transpose_a"]:
            kind, attributes["transB"] = "Gemm", int(own["transpose_b"])
        elif kind != "MatMul":
            attributes |= {key: own[key] for key in ("strides", "dilations")}
        if factors is not None and kind != "MatMul":
            if kind == "Conv" or attributes.get("transB"):
                groups = factors.reshape(attributes.get("group", 1), -1)
                factors = groups.repeat(shape[0] // len(groups), 0)
            factors = factors.reshape(factors.shape + (1,) * (len(shape) - factors.ndim))
            attributes[FACTORS] = ir.tensor(factors.astype(np.float32))
        bias = kind != "MatMul" and self._taken_vector(parts, "Add", 1 - len(shape))
        self._node(
            kind,
            [self._value(source), value, *map(self._emit, filter(None, [bias]))],
            parts,
            **attributes,
        )

    def _taken_vector(self, parts: list[Any], kind: str, axis: int) -> Stored | None:
        """If the only reader of the last part applies a vector along an axis, it joins them."""
        readers = (it.get_node() for it in parts[-1].output(0).get_target_inputs())
        reader, *others = [it for it in readers if _kind(it) != "Shape"] or [parts[-1]]
        found = [self._stored[port] for port in reader.input_values() if port in self._stored]
        if others or _kind(reader) != kind or not found or _is_smoothing(reader):
            return None
        values, shape = found[0].values, parts[-1].output(0).partial_shape
        lengths = values.shape or (1,)
        if values.size != (lengths[axis] if len(lengths) >= -axis else 1):
            return None
        if shape.rank.is_static and not shape[axis].compatible(type(shape[axis])(values.size)):
            return None
        parts.append(reader)
        return found[0].moved(np.ravel)

    def _node(
        self,
        kind: str,
        inputs: Sequence[Any],
        parts: Sequence[Any],
        name: str | None = None,
        **attributes: Any,
    ) -> None:
        """It has the name of its last part, as a fused operator has."""
        first, last = parts[0], parts[-1]
        if last.friendly_name in last.output(0).names:  # the converter renames an output's writer
            name = name or first.friendly_name.removesuffix("/WithoutBiases")
        outputs = [self._new_value(port) for port in last.outputs()]
        self._values |= {part.output(0): outputs[0] for part in parts}
        notes = {COVERS_KEY: json.dumps([part.friendly_name for part in parts])}
        self.graph.append(
            ir.node(
                kind,
                inputs,
                attributes,
                outputs=outputs,
                name=name or last.friendly_name,
                metadata_props=notes,
            )
        )

    def _new_value(self, port: Any) -> ir.Value:
        """Of its several names it takes the one that goes with its writer's."""
        op, shape = port.get_node(), port.partial_shape
        own, number = op.friendly_name, port.get_index()
        names = sorted(
            port.names, key=lambda it: (not (it.startswith(own) or own.endswith(it)), it)
        )
        name = next(
            (
                it
                for it in (*names, own)
                if it not in self.ports and it not in self.graph.initializers
            ),
            f"{own}:{self._positions[op]}:{number}",
        )
        self.ports[name] = Port(self._positions[op], number)
        self._values[port] = value = ir.val(name)
        if port.element_type.is_static():
            value.dtype = (
                ir.DataType.BFLOAT16
                if port.element_type.to_string() == "bf16"
                else ir.DataType.from_numpy(port.element_type.to_dtype())
            )
        if shape.rank.is_static:
            value.shape = ir.Shape([it.get_length() if it.is_static else None for it in shape])
        return value

    def _value(self, port: Any) -> ir.Value:
        if port not in self._values:
            self._values[port] = self._emit(self._stored[port], port.element_type.is_real())
        return self._values[port]

    def _emit(self, stored: Stored, is_real: bool = True) -> ir.Value:
        value = self._store(stored.name, stored.values)
        inputs, attributes = [value, None], {LEVELS: json.dumps(stored.levels)}
        if stored.scale is not None:
            index, layout = stored.layout()
            inputs[1:] = self._parameters(
                str(value.name), stored.scale[index], stored.zero_point[index]
            )
            attributes |= layout  # type: ignore[arg-type]
        elif not (
            is_real and stored.values.ndim > 1 and stored.values.dtype in (np.int8, np.uint8)
        ):
            return value  # otherwise they are levels, whose product is scaled further on
        result = self._inner(DEQUANTIZE, f"{value.name}::dequantized", inputs, attributes)
        result.dtype, result.shape = ir.DataType.FLOAT, value.shape
        return result

    def _parameters(self, name: str, scale: np.ndarray, zero_point: np.ndarray) -> list[ir.Value]:
        zero_point = np.asarray(zero_point, np.float32 if (zero_point % 1).any() else np.int32)
        return [
            self._store(f"{name}::scale", np.asarray(scale, np.float32)),
            self._store(f"{name}::zero_point", zero_point),
        ]

    def _store(self, name: str, values: Any) -> ir.Value:
        return store(self.graph, name + "_" * (name in self.ports), np.asarray(values))

    def _inner(self, kind: str, name: str, inputs: Sequence[Any], attributes: Any) -> ir.Value:
        self.graph.append(
            node := ir.node(kind, inputs, attributes, outputs=[ir.val(name)], name=name)
        )
        return node.outputs[0]


def _kind(op: Any) -> str:
    return _ONNX_OPS.get(op.get_type_name(), op.get_type_name())


def _is_smoothing(op: Any) -> bool:
    """NNCF's SmoothQuant and AWQ, or our own factors for the channels."""
    ours = (f"{name}_Mul" for name in op.input_value(0).names)
    return op.friendly_name.endswith(("/nncf_smooth_quant", "/awq_mul", *ours))
