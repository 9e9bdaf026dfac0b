"""Keeps the kernels of a file with int8 activations when its tensors are tapped.

On x86, onnxruntime makes uint8 of each int8 tensor that has a single reader, and then picks
other kernels. A tap is a second reader, so the tapped copy makes that change itself.
"""

from __future__ import annotations

import math
import platform
from collections import defaultdict
from collections.abc import Collection

import numpy as np
import onnx
from onnx import numpy_helper

from pipeline.models.onnx.ops import DEQUANTIZE, QUANTIZE

_OFFSET = 128


def runtime_prefers_uint8(device: str) -> bool:
    return device == "cpu" and platform.machine().lower() in ("x86_64", "amd64")


def lone_int8_pairs(graph: onnx.GraphProto) -> set[str]:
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


def make_unsigned(graph: onnx.GraphProto, tensors: Collection[str]) -> None:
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


def to_signed(array: np.ndarray) -> np.ndarray:
    return np.asarray(array.astype(np.int16) - _OFFSET).astype(np.int8)
