"""Describes an OpenVINO model as an ONNX graph, which gives its layers, weights and quantizers.

The description is never run. An operator keeps its OpenVINO type unless our ONNX readers know it by
another name, and it has only the attributes that they read.
"""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from pipeline.core.errors import InputError
from pipeline.models.onnx.nodes import COVERS_KEY
from pipeline.models.onnx.notes import NOTES_OF_OTHER_TOOLS
from pipeline.models.onnx.ops import DEQUANTIZE, QUANTIZE
from pipeline.models.onnx.quant_params import LEVELS, store
from pipeline.models.rescaling import FACTORS
from pipeline.runtimes.openvino.xml_constants import Stored, float_grid, folded, grid

_PAIRS = """
    AvgPool:AveragePool BatchNormInference:BatchNormalization Broadcast:Expand Clamp:Clip
    Convert:Cast Convolution:Conv ConvolutionBackpropData:ConvTranspose Divide:Div
    GroupConvolution:Conv GroupConvolutionBackpropData:ConvTranspose HSigmoid:HardSigmoid
    HSwish:HardSwish Interpolate:Resize Maximum:Max Minimum:Min Multiply:Mul Power:Pow
    ScaledDotProductAttention:Attention Select:Where ShapeOf:Shape SoftMax:Softmax
    StridedSlice:Slice Subtract:Sub Swish:Silu VariadicSplit:Split
"""
_ONNX_OPS = dict(pair.split(":") for pair in _PAIRS.split())
_SMOOTHING = "/nncf_smooth_quant", "/awq_mul"
_AFFINE = ("Mul", "weight"), ("Add", "bias")
_BEFORE_BIAS = "/WithoutBiases"  # added to the name of an ONNX node


class Port(NamedTuple):
    """Where a tensor of the description is in the model."""

    op: int  # its position among the ordered operators
    output: int
    is_levels: bool = False  # whether it is the integers inside a FakeQuantize
    is_rescaled: bool = False  # whether that node's output range differs from its input range


def described(model: Any) -> tuple[ir.Model, dict[str, Port]]:
    view = _View(model)
    # OpenVINO's converter keeps an ONNX file's metadata, but not its layer ids.
    kept = model.get_rt_info(["framework"]).astype(dict) if model.has_rt_info("framework") else {}
    notes = {key: str(it.value) for key, it in kept.items()} | {NOTES_OF_OTHER_TOOLS[0]: "openvino"}
    return ir.Model(view.graph, ir_version=10, metadata_props=notes), view.ports


class _View:
    def __init__(self, model: Any) -> None:
        self.graph = ir.Graph([], [], nodes=[], opset_imports={"": 21}, name="view")
        self.ports: dict[str, Port] = {}
        self._positions = {op: n for n, op in enumerate(model.get_ordered_ops())}
        self._stored: dict[Any, Stored] = {}
        self._values: dict[Any, ir.Value] = {}
        # The factors by which a tool scaled a tensor's channels.
        self._factors: dict[Any, np.ndarray] = {}
        for op in self._positions:
            given = [self._stored.get(port) for port in op.input_values()]
            self._stored |= zip(op.outputs(), folded(op, given), strict=False)
        self.graph.inputs.extend(map(self._new_value, model.inputs))
        for op in self._positions:
            port = op.output(0)
            if not (port in self._stored or port in self._values or _kind(op) == "Result"):
                self._add(op)
        for port in (result.input_value(0) for result in model.get_results()):
            self.graph.outputs.append(value := self._value(port))  # it may be a constant
            self.ports[str(value.name)] = Port(self._positions[port.get_node()], port.get_index())

    def _add(self, op: Any) -> None:
        kind, ports, name = _kind(op), op.input_values(), op.friendly_name
        stored: list[Any] = [self._stored.get(port) for port in ports]
        if kind in ("FakeQuantize", "FakeConvert") and all(stored[1:]):
            self._add_quantizer(op, np.broadcast_arrays(*(it.values for it in stored[1:])))
        elif kind in ("Conv", "ConvTranspose", "MatMul") and stored[1] and not stored[0]:
            self._add_weighted(op, stored[1])
        elif kind == "MVN":
            parts = [op]
            gain, shift = (
                self._vector(parts, it, -1, f"{name}::norm.{own}") for it, own in _AFFINE
            )
            self._node("LayerNormalization", [self._value(ports[0]), gain, shift], parts)
        elif kind == "Mul" and stored[1] and _is_smoothing(op):
            # The next layer's weights hold the inverse factors, so this is not a layer.
            if name.endswith(_SMOOTHING):  # our own factors are recorded in the provenance
                self._factors[op.output(0)] = stored[1].values.ravel()
            self._node("Identity", [self._value(ports[0])], [op], name.replace("/", "|"))
        else:
            for port, own in zip(ports, stored, strict=True):
                if own and own.values.size == 1:  # a scalar is not a weight
                    self._stored[port] = own.moved(np.squeeze)
            is_table = kind == "Gather" and stored[0] and not stored[1]
            if is_table and not stored[0].name.endswith(".weight"):
                # NNCF drops a table's name, so name it after its layer.
                owner = it[1] if (it := re.match(r"__module\.(.+?)/", name)) else f"{name}::table"
                self._stored[ports[0]] = replace(stored[0], name=f"{owner}.weight")
            inputs = list(map(self._value, ports[:4] if kind == "Attention" else ports))
            own = op.get_attributes() if kind in ("Clip", "BatchNormalization") else {}
            inputs += [self._store(f"{name}::{it}", own[it]) for it in ("min", "max") if it in own]
            self._node(kind, inputs, [op], epsilon=own.get("epsilon"))

    def _add_quantizer(self, op: Any, ranges: Sequence[np.ndarray]) -> None:
        own, rank = op.get_attributes(), op.output(0).partial_shape.rank
        axes = [n - ranges[0].ndim for n, length in enumerate(ranges[0].shape) if length > 1]
        if len(axes) > 1:
            raise InputError(
                f"'{op.friendly_name}' has scales along several axes, which cannot be read"
            )
        axis = sum(axes) % rank.get_length() if axes and rank.is_static else sum(axes)
        source, name = op.input_value(0), f"{op.friendly_name}::levels"
        ends = [it.ravel() for it in ranges]
        if is_integer := "levels" in own:
            grids = [grid(ends[n], ends[n + 1], own["levels"]) for n in (0, 2)]
        else:
            grids = 2 * [float_grid(ends[0], [*ends, np.zeros(1)][1], own["destination_type"])]
        into, back = (
            (self._parameters(name, *it[:2]), {"axis": axis, LEVELS: json.dumps(it[2])})
            for it in grids
        )
        levels = self._inner(QUANTIZE, name, [self._value(source), *into[0]], into[1])
        self._node(DEQUANTIZE, [levels, *back[0]], [op], "", **back[1])
        is_rescaled = is_integer and not np.allclose(ends[:2], ends[2:])
        self.ports[name] = Port(self._positions[op], 0, is_integer, is_rescaled)
        if source in self._factors:
            self._factors[op.output(0)] = self._factors[source]

    def _add_weighted(self, op: Any, weight: Stored) -> None:
        """Add a conv or a matrix product together with its bias, which OpenVINO stores as a
        separate Add."""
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
        if kind == "Gemm" and op.friendly_name.endswith(_BEFORE_BIAS):
            self._vector(parts, "Mul", -1)  # a Gemm's alpha
        bias = None if kind == "MatMul" else self._vector(parts, "Add", 1 - len(shape))
        self._node(kind, [self._value(source), value, bias], parts, **attributes)

    def _vector(self, parts: list[Any], kind: str, axis: int, name: str = "") -> ir.Value | None:
        """If the last part's only reader applies a vector along an axis, add that reader to `parts`
        and return the vector."""
        reader, *others = [it for it in _readers(parts[-1]) if _kind(it) != "Shape"] or parts[-1:]
        found = [self._stored[port] for port in reader.input_values() if port in self._stored]
        if others or _kind(reader) != kind or not found or _is_smoothing(reader):
            return None
        values, shape = found[0].values, parts[-1].output(0).partial_shape
        is_along = values.size == ((1,) * -axis + values.shape)[axis]
        if not (is_along and shape.compatible(reader.output(0).partial_shape)):
            return None
        parts.append(reader)
        return self._emit(replace(found[0].moved(np.ravel), name=name or found[0].name))

    def _node(self, kind: str, inputs: Any, parts: list[Any], name: str = "", **own: Any) -> None:
        """Add a node named after its last part, unless the converter renamed that part after an
        output."""
        first, last = parts[0], parts[-1]
        if last.friendly_name in last.output(0).names and "Result" in map(_kind, _readers(last)):
            name = name or first.friendly_name.removesuffix(_BEFORE_BIAS)
        outputs = [self._new_value(port) for port in last.outputs()]
        self._values |= {part.output(0): outputs[0] for part in parts}
        node = ir.node(kind, inputs, own, outputs=outputs, name=name or last.friendly_name)
        node.metadata_props[COVERS_KEY] = json.dumps([part.friendly_name for part in parts])
        self.graph.append(node)

    def _new_value(self, port: Any) -> ir.Value:
        """A value for the port. Of the port's names, it takes the one that matches its writer's
        name."""
        op, shape = port.get_node(), port.partial_shape
        own, number = op.friendly_name, port.get_index()
        names = sorted(
            port.names, key=lambda it: (not (it.startswith(own) or own.endswith(it)), it)
        )
        taken = self.ports, self.graph.initializers
        free = (it for it in (*names, own) if not any(it in where for where in taken))
        name = next(free, f"{own}:{self._positions[op]}:{number}")
        self.ports[name] = Port(self._positions[op], number)
        self._values[port] = value = ir.val(name)
        if port.element_type.is_static():
            is_bf16, dtype = port.element_type.to_string() == "bf16", port.element_type.to_dtype()
            value.dtype = ir.DataType.BFLOAT16 if is_bf16 else ir.DataType.from_numpy(dtype)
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
            return value  # otherwise they are quantized weights whose product is scaled later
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
        node = ir.node(kind, inputs, attributes, outputs=[ir.val(name)], name=name)
        self.graph.append(node)
        return node.outputs[0]


def _kind(op: Any) -> str:
    return _ONNX_OPS.get(op.get_type_name(), op.get_type_name())


def _readers(op: Any) -> list[Any]:
    return [it.get_node() for it in op.output(0).get_target_inputs()]


def _is_smoothing(op: Any) -> bool:
    """Whether the operator is a channel scaling from NNCF's SmoothQuant or AWQ, or from our own."""
    ours = (f"{name}_Mul" for name in op.input_value(0).names)
    return op.friendly_name.endswith((*_SMOOTHING, *ours))
