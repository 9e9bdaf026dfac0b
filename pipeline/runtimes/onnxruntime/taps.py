"""Keeps onnxruntime's kernels unchanged when a file's tensors are tapped.

On x86 it converts each int8 tensor that has a single reader to uint8, and then picks other kernels.
A tap is a second reader and would prevent that, so the tapped copy makes the change itself.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Mapping

import numpy as np
import onnx
from onnx import numpy_helper
from torch import Tensor

from pipeline.models.onnx.files import OnnxFile
from pipeline.models.onnx.layer_graph import TapPoint
from pipeline.models.onnx.ops import DEQUANTIZE, QUANTIZE
from pipeline.runtimes.onnxruntime.sessions import runtime_prefers_uint8
from pipeline.runtimes.taps import Load, Tapper

_OFFSET = 128


class OrtTapper(Tapper):
    def __init__(self, load: Load, file: OnnxFile, device: str) -> None:
        super().__init__(load, file, device)
        prefers_uint8 = runtime_prefers_uint8(device)
        self._unsigned = _lone_int8_pairs(file.proto.graph) if prefers_uint8 else set()

    def add_taps(
        self, graph: onnx.GraphProto, tapped: Collection[str], forced: Mapping[str, np.ndarray]
    ) -> None:
        _make_unsigned(graph, self._unsigned)
        super().add_taps(graph, tapped, forced)
        # The runtime forgets a reader when it merges a Pad into a conv or a pool, and would then
        # rename the tensor to its tap. It leaves the name of an output alone.
        padded = _padded(graph).intersection(tapped) - {value.name for value in graph.output}
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in padded)

    def as_stored(self, point: TapPoint, tensor: Tensor) -> np.ndarray | None:
        array = super().as_stored(point, tensor)
        is_unsigned = array is not None and point.qparams and point.name in self._unsigned
        return to_unsigned(np.asarray(array)) if is_unsigned else array

    def as_tensor(self, point: TapPoint, array: np.ndarray) -> Tensor:
        is_unsigned = point.name in self._unsigned
        return super().as_tensor(point, _to_signed(array) if is_unsigned else array)


def _padded(graph: onnx.GraphProto) -> set[str]:
    """The tensors that a Pad reads, perhaps through nodes that the runtime drops."""
    found: set[str] = set()
    for node in reversed(graph.node):
        passes_on = node.op_type in ("Identity", "Dropout", "Cast") and node.output[0] in found
        if node.op_type == "Pad" or passes_on:
            found.add(node.input[0])
    return found


def _lone_int8_pairs(graph: onnx.GraphProto) -> set[str]:
    """The int8 tensors that go from a QuantizeLinear through one DequantizeLinear to one reader."""
    readers: dict[str, list[onnx.NodeProto | None]] = defaultdict(list)
    for node in graph.node:
        for name in node.input:
            readers[name].append(node)
    for value in graph.output:
        readers[value.name].append(None)
    signed = {t.name for t in graph.initializer if t.data_type == t.INT8 and math.prod(t.dims) == 1}
    found = set()
    for node in graph.node:
        if node.op_type != QUANTIZE or len(node.input) < 3 or node.input[2] not in signed:
            continue
        first, *others = readers[node.output[0]] or [None]
        if first is None or others or first.op_type != DEQUANTIZE:
            continue
        if first.input[2:] == node.input[2:] and len(readers[first.output[0]]) == 1:
            found.add(node.output[0])
    return found


def _make_unsigned(graph: onnx.GraphProto, tensors: Collection[str]) -> None:
    stored = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        integers = node.output[0] if node.op_type == QUANTIZE else next(iter(node.input), "")
        if integers in tensors and node.op_type in (QUANTIZE, DEQUANTIZE):
            name = f"{node.input[2]}::uint8"
            if name not in stored:
                shifted = to_unsigned(numpy_helper.to_array(stored[node.input[2]]))
                stored[name] = numpy_helper.from_array(shifted, name)
                graph.initializer.append(stored[name])
            node.input[2] = name
    for value in graph.value_info:
        if value.name in tensors:
            value.type.tensor_type.elem_type = onnx.TensorProto.UINT8


def to_unsigned(array: np.ndarray) -> np.ndarray:
    return np.asarray(array.astype(np.int16) + _OFFSET).astype(np.uint8)


def _to_signed(array: np.ndarray) -> np.ndarray:
    return np.asarray(array.astype(np.int16) - _OFFSET).astype(np.int8)
